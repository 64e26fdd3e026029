// IQ4_XS's decoder. A lane has an int8 scale, and all share d.
#pragma once
#include "iq4.cuh"

struct Iq4Xs : NonLinear<unsigned char, true> {
    using NonLinear::NonLinear;

    __device__ static u32 prepared(LaneScales scales) {
        return twice(UNIT * low_fp16(scales.shared) * (signed char)scales.own);
    }
};
