// Multiplies each stage's x by the norm's weights, in place. The norm's gain needs all of x, so it is left
// for the sums. Each lane takes the vectors that it copied: half a warp has a token.
#pragma once
#include "fusion.cuh"
#include "reduce.cuh"
#include "warp_queue.cuh"

// Without the gain, x needs more range than fp16 has. Each token's step then gets a power of two of its own.
constexpr bool RESCALED = NORM && !IS_BF16;

struct RmsNorm {
    static constexpr int PAIRS = BLOCK_TOKENS / 2;
    const float offset;
    float squares[PAIRS] = {};

    // If RESCALED, `scales` gets what undoes those powers.
    __device__ void apply(Stage& stage, StepScales& scales) {
        const u32 lane = threadIdx.x % 32;
        const auto weights = widen_all<HALF>(stage.vector_of_norm(lane % 16));
        float inverses[EIGHTS] = {};
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
            Vector& x = stage.vector_of_x(2 * pair + lane / 16, lane % 16);
            auto wide = widen_all<HALF>(x);
            float largest = 0;
#pragma unroll
            for (int at = 0; at < 8; ++at) {
                squares[pair] += wide.at[at] * wide.at[at];
                wide.at[at] *= weights.at[at] + offset;
                largest = fmaxf(largest, fabsf(wide.at[at]));
            }
            const int power = RESCALED ? fp16_headroom(half_warp_max(__float_as_uint(largest))) : 0;
            if (pair % 4 == lane % 4) inverses[pair / 4] = two_to_the(-power);
#pragma unroll
            for (int at = 0; at < 8; at += 2)
                x.at[at / 2] =
                    pair_of<HALF>(wide.at[at] * two_to_the(power), wide.at[at + 1] * two_to_the(power));
        }
#pragma unroll
        for (int own = 0; RESCALED && own < 2 * EIGHTS; ++own)
            scales.of_tokens[own / 2][own % 2] =
                __shfl_sync(WHOLE_WARP, inverses[own / 2], own % 2 * 16 + lane % 4);
        __syncwarp();
    }

    __device__ void spill(float (&to)[BLOCK_TOKENS]) const {
        lane_sums<16>(squares, [&](int pair, float total) { to[2 * pair + threadIdx.x / 16 % 2] = total; });
    }
};
