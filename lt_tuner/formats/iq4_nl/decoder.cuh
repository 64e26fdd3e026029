// IQ4_NL's decoder. A lane has d.
#pragma once
#include "iq4.cuh"

struct Iq4Nl : NonLinear<unsigned short, false> {
    using NonLinear::NonLinear;

    __device__ static u32 prepared(LaneScales scales) { return twice(UNIT * low_fp16(scales.own)); }
};
