// Q5_1's decoder. A lane has d and m, and a weight is code * d + m.
#pragma once
#include "narrow.cuh"

struct Q5_1 : Narrow<5, u32> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) {
        return centred(low_fp16(scales.own), high_fp16(scales.own));
    }
};
