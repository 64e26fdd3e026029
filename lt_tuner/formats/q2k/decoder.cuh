// Q2_K's decoder. A lane has a nibble of scale and one of min for each 16 values, and all share d and dmin.
#pragma once
#include "narrow.cuh"

struct Q2K : Narrow<2, unsigned short, 4, true> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) {
        // The mins stay in their nibbles, and so are 16 times too large.
        const u32 lows = scales.own & 0x0f0f, highs = scales.own & 0xf0f0;
        const float d = low_fp16(scales.shared), dmin = high_fp16(scales.shared) * -0.0625f;
        const float first = d * (unsigned char)lows, second = d * (unsigned char)(lows >> 8);
        return {each_twice(pair_of<HALF>(first, second)),
                each_twice(pair_of<HALF>(MIDDLE * first + dmin * (unsigned char)highs,
                                         MIDDLE * second + dmin * (unsigned char)(highs >> 8)))};
    }
};
