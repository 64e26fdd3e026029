// 16-bit weights on tensor cores, stored as (n, k) or, with K_MAJOR 0, as (k, n).
//
// The weights are mma's 16-row operand and the tokens its 8 columns. Any order along K is free if both share
// it, so a lane's 16 bytes go straight from global memory into two instructions, with no shared memory.
#include "gemv.cuh"
#include "mma.cuh"

struct Part : Block<BLOCK_ROWS, BLOCK_TOKENS> {
    using Block::Block;
    static constexpr int DEPTH = 32, LANE_ROWS = ROWS / 8, TOKEN_TILES = TOKENS / 8;
    using Loaded = Step<LANE_ROWS, TOKEN_TILES>;
    const int group = lane / 4, member = lane % 4;
#if K_MAJOR
    const AlongK<LANE_ROWS> weights_at{all_weights, n, k, weights_stride, first_row + group, 8, 8 * member};
#else
    static_assert(ROWS == 64, "eight lanes span 128 bytes of n");
    const AlongN weights_at{all_weights, n, k, weights_stride, first_row + 8 * group, 8 * member};
#endif
    const AlongK<TOKEN_TILES> x_at{all_x, m, k, x_stride, group, 8, 8 * member};
    float acc[LANE_ROWS / 2][TOKEN_TILES][4] = {};
    float gram[TOKEN_TILES][4] = {};  // of a tile's tokens, whose diagonal is their sums of squares

    __device__ int row(int index) const { return K_MAJOR ? 8 * index + group : 8 * group + index; }

    __device__ Loaded load(u32 at, int ahead) const {
        return Loaded::load(weights_at, x_at, at, ahead, arguments.norm + 16 * member);
    }

    // Eight values along K of `row(index)`. From (k, n), that is a column of the lane's 8x8 square.
    __device__ static Vector along_row(const Loaded& loaded, int index) {
        Vector values = loaded.weights[index];
#pragma unroll
        for (int pair = 0; !K_MAJOR && pair < 4; ++pair) {
            const Vector &even = loaded.weights[2 * pair], &odd = loaded.weights[2 * pair + 1];
            values.at[pair] = permute(even.at[index / 2], odd.at[index / 2], index % 2 ? 0x7632 : 0x5410);
        }
        return values;
    }

    // x times the norm's weights. Without the norm's gain that needs more range than fp16 has.
    __device__ auto weighted(const Vector& x, Vector norm) const {
        if constexpr (!NORM) {
            return x;
        } else if constexpr (SAME<IN, bf16>) {
            const auto wide = widen_all<IN>(norm);
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                norm.at[at] = pair_of<IN>(wide.at[2 * at] + norm_offset, wide.at[2 * at + 1] + norm_offset);
                norm.at[at] = fma_x2<IN>(x.at[at], norm.at[at]);
            }
            return norm;
        } else {
            auto wide = widen_all<IN>(x);
#pragma unroll
            for (int at = 0; at < ELEMENTS; ++at)
                wide.at[at] = to_tf32(wide.at[at] * (widen_all<IN>(norm).at[at] + norm_offset));
            return wide;
        }
    }

    __device__ void add(const Loaded& loaded) {
#pragma unroll
        for (int tile = 0; NORM && tile < TOKEN_TILES; ++tile)
            mma_sync<IN>(gram[tile], loaded.x[tile], loaded.x[tile], loaded.x[tile]);
#pragma unroll
        for (int pair = 0; pair < LANE_ROWS / 2; ++pair) {
            const Vector upper = along_row(loaded, 2 * pair), lower = along_row(loaded, 2 * pair + 1);
#pragma unroll
            for (int tile = 0; tile < TOKEN_TILES; ++tile)
                mma_sync<IN>(acc[pair][tile], upper, lower, weighted(loaded.x[tile], loaded.norm));
        }
    }

    __device__ void spill(float (&to)[TOKENS][ROWS]) const {
#pragma unroll
        for (int own = 0; own < 2 * TOKEN_TILES; ++own) {
            const int token = own / 2 * 8 + 2 * member + own % 2;
            if (token >= tokens()) continue;
#pragma unroll
            for (int index = 0; index < LANE_ROWS; ++index)
                to[token][row(index)] = acc[index / 2][own / 2][index % 2 * 2 + own % 2];
        }
    }

    __device__ void spill_squares(float (&to)[TOKENS]) const {
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; ++tile)
            if (member == group / 2) to[8 * tile + group] = group % 2 ? gram[tile][1] : gram[tile][0];
    }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32) gemv_mma(const __grid_constant__ Arguments given) {
    skinny_product<Part>(given);
}
