// Q5_0's decoder. A lane has d, and a weight is (code - 16) * d.
#pragma once
#include "narrow.cuh"

struct Q5_0 : Narrow<5, unsigned short> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) { return symmetric(low_twice(scales.own)); }
};
