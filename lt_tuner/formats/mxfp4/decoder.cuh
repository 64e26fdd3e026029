// MXFP4's decoder. A lane has a byte of exponent, and the matrix's largest is bf16's.
#pragma once
#include "e2m1.cuh"
#include "narrow.cuh"

struct Mxfp4 : Narrow<4, unsigned char> {
    using Narrow::Narrow;

    __device__ static u32 prepared(LaneScales scales) {
        return IS_BF16 ? scales.own * (BOTH << 7) : twice(__uint_as_float(scales.own << 23) * 0x1p-112f);
    }

    __device__ static Vector decode(const Packed& packed, int word, u32 factor) {
        return from_e2m1(packed.at(word), factor);
    }
};

template <> constexpr float GAIN<Mxfp4> = 256;
