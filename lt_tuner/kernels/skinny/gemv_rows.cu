// Weights stored as (n, k), on plain cores: a warp reads 512 bytes of each of its rows at a time.
#include "gemv.cuh"

struct Part : Block<BLOCK_ROWS, BLOCK_TOKENS> {
    using Block::Block;
    static constexpr int DEPTH = 32 * ELEMENTS;
    using Loaded = Step<ROWS, TOKENS>;
    const AlongK<ROWS> weights_at{all_weights, n, k, weights_stride, first_row, 1, lane * ELEMENTS};
    const AlongK<TOKENS> x_at{all_x, m, k, x_stride, 0, 1, lane * ELEMENTS};
    float acc[TOKENS * ROWS] = {}, squares[TOKENS] = {};

    __device__ Loaded load(u32 at, int ahead) const {
        return Loaded::load(weights_at, x_at, at, ahead, arguments.norm + 16 * lane);
    }

    __device__ void add(const Loaded& loaded) {
#pragma unroll
        for (int token = 0; token < TOKENS; ++token) {
            auto x = widen_all<IN>(loaded.x[token]);
#pragma unroll
            for (int at = 0; NORM && at < ELEMENTS; ++at) {
                squares[token] += x.at[at] * x.at[at];
                x.at[at] *= widen_all<IN>(loaded.norm).at[at] + norm_offset;
            }
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const auto weights = unpack<IN>(loaded.weights[row]);
#pragma unroll
                for (int at = 0; at < ELEMENTS; ++at)
                    acc[token * ROWS + row] +=
                        (NORM ? x.at[at] : widen(unpack<IN>(loaded.x[token]).at[at])) * widen(weights.at[at]);
            }
        }
    }

    __device__ void spill(float (&to)[TOKENS][ROWS]) {
        lane_sums<32>(acc, [&](int index, float total) { to[index / ROWS][index % ROWS] = total; });
    }

    __device__ void spill_squares(float (&to)[TOKENS]) {
        lane_sums<32>(squares, [&](int token, float total) { to[token] = total; });
    }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32) gemv_rows(const __grid_constant__ Arguments given) {
    skinny_product<Part>(given);
}
