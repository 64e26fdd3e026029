// mma.sync on decoded words, with the weights as its 16 rows and eight tokens as its columns.
#pragma once
#include "four_bit.cuh"

// Lane 4g + t gives rows g (`upper`) and g + 8 (`lower`) and token g. It gets tokens 2t and 2t + 1 of the
// upper row, and then of the lower.
__device__ inline void warp_mma(float* sums, const Vector& upper, const Vector& lower, const Vector& x) {
#define WARP_MMA(TYPES)                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col." TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                         \
        : "r"(upper.at[at]), "r"(lower.at[at]), "r"(upper.at[at + 1]), "r"(lower.at[at + 1]), "r"(x.at[at]), \
          "r"(x.at[at + 1]))
#pragma unroll
    for (int at = 0; at < 4; at += 2) {
        if constexpr (BRAIN)
            WARP_MMA("f32.bf16.bf16.f32");
        else
            WARP_MMA("f32.f16.f16.f32");
    }
}
