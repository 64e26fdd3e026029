// Weights stored as (k, n), on plain cores: eight lanes span 128 bytes of n, and four such groups share K.
#include "gemv.cuh"

struct Part : Block<8 * ELEMENTS, BLOCK_TOKENS> {
    using Block::Block;
    static constexpr int DEPTH = 4 * ELEMENTS;
    using Loaded = Step<ELEMENTS, TOKENS>;
    const int row = lane / 4 * ELEMENTS, offset = lane % 4 * ELEMENTS;
    const AlongN weights_at{all_weights, n, k, weights_stride, first_row + row, offset};
    const AlongK<TOKENS> x_at{all_x, m, k, x_stride, 0, 1, offset};
    float acc[TOKENS * ELEMENTS] = {};

    __device__ Loaded load(u32 at, int ahead) const { return Loaded::load(weights_at, x_at, at, ahead); }

    __device__ void add(const Loaded& loaded) {
#pragma unroll
        for (int token = 0; token < TOKENS; ++token) {
            const auto x = unpack<IN>(loaded.x[token]);
#pragma unroll
            for (int step = 0; step < ELEMENTS; ++step) {
                const auto weights = unpack<IN>(loaded.weights[step]);
#pragma unroll
                for (int at = 0; at < ELEMENTS; ++at)
                    acc[token * ELEMENTS + at] += widen(x.at[step]) * widen(weights.at[at]);
            }
        }
    }

    __device__ void spill(float (&to)[TOKENS][ROWS]) {
        lane_sums<4>(acc,
                     [&](int index, float total) { to[index / ELEMENTS][row + index % ELEMENTS] = total; });
    }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    gemv_columns(const __grid_constant__ Arguments given) {
    skinny_product<Part>(given);
}
