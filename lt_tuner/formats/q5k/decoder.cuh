// Q5_K's decoder. A lane has a byte of scale and one of min, and all share d and dmin.
#pragma once
#include "narrow.cuh"

struct Q5K : Narrow<5, unsigned short, 4, true> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) {
        return centred(low_fp16(scales.shared) * (unsigned char)scales.own,
                       -high_fp16(scales.shared) * (unsigned char)(scales.own >> 8));
    }
};
