// Q3_K's decoder. A lane has an int8 scale for each 16 values, and all share d.
#pragma once
#include "narrow.cuh"

struct Q3K : Narrow<3, unsigned short, 4, true> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) {
        const float d = low_fp16(scales.shared);
        return {each_twice(pair_of<HALF>(d * (signed char)scales.own, d * (signed char)(scales.own >> 8))),
                {SIGNS, SIGNS}};
    }
};
