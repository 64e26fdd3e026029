// Q2_K's decoder. A lane has a nibble of scale and one of min for each 16 values, and all share d and dmin.
#pragma once
#include "narrow.cuh"

struct Q2K : Narrow<2, unsigned short, 4, true> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) {
        // Left in place, a nibble is a subnormal fp16, which converts several times as fast as an integer.
        const u32 both = permute(scales.own, 0, 0x4140), lows = both & 15 * BOTH, highs = both & 0xf0 * BOTH;
        const float d = low_fp16(scales.shared) * 0x1p24f, dmin = high_fp16(scales.shared) * -0x1p20f;
        const float first = d * low_fp16(lows), second = d * high_fp16(lows);
        return {each_twice(pair_of<HALF>(first, second)),
                each_twice(pair_of<HALF>(MIDDLE * first + dmin * low_fp16(highs),
                                         MIDDLE * second + dmin * high_fp16(highs)))};
    }
};
