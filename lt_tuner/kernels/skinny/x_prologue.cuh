// What a warp does to each stage's x, in place, before it multiplies: the norm's weights, and the change from
// IN to HALF. The norm's gain needs all of x, so it is left for the sums.
// Each lane takes the vectors that it copied, so that half a warp has a token.
#pragma once
#include "fusion.cuh"
#include "reduce.cuh"
#include "warp_queue.cuh"

// bf16 has more range than fp16, and so has x without the norm's gain. Each token's step then gets a power of
// two of its own.
constexpr bool RESCALED = !IS_BF16 && (NORM || SAME<IN, bf16>);

template <class X> struct Prologue {
    static constexpr int PAIRS = BLOCK_TOKENS / 2;
    const float offset;
    float squares[PAIRS] = {};

    // If RESCALED, `scales` gets what undoes those powers.
    template <class Format> __device__ void apply(Stage<Format>& stage, StepScales& scales) {
        if constexpr (NORM || RESCALED) {
            const u32 lane = threadIdx.x % 32;
            const auto weights = widen_all<X>(NORM ? stage.vector_of_norm(lane % 16) : Vector{});
            float inverses[EIGHTS] = {};
#pragma unroll
            for (int pair = 0; pair < PAIRS; ++pair) {
                Vector& x = stage.vector_of_x(2 * pair + lane / 16, lane % 16);
                auto wide = widen_all<X>(x);
                float largest = 0;
#pragma unroll
                for (int at = 0; at < 8; ++at) {
                    if (NORM)
                        squares[pair] += wide.at[at] * wide.at[at], wide.at[at] *= weights.at[at] + offset;
                    largest = fmaxf(largest, fabsf(wide.at[at]));
                }
                const int power = RESCALED ? fp16_headroom(half_warp_max(__float_as_uint(largest))) : 0;
                if (pair % 4 == lane % 4) inverses[pair / 4] = two_to_the(-power);
                const float factor = two_to_the(power);
#pragma unroll
                for (int at = 0; at < 8; at += 2)
                    x.at[at / 2] = pair_of<HALF>(wide.at[at] * factor, wide.at[at + 1] * factor);
            }
#pragma unroll
            for (int own = 0; RESCALED && own < 2 * EIGHTS; ++own)
                scales.of_tokens[own / 2][own % 2] =
                    __shfl_sync(WHOLE_WARP, inverses[own / 2], own % 2 * 16 + lane % 4);
            __syncwarp();
        }
    }

    __device__ void spill_squares(float (&to)[BLOCK_TOKENS]) const {
        lane_sums<16>(squares, [&](int pair, float total) { to[2 * pair + threadIdx.x / 16 % 2] = total; });
    }
};
