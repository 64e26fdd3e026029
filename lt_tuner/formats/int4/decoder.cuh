// Grouped int4's decoders. A weight is (code - zero) * scale.
#pragma once
#include "narrow.cuh"

// Each of a step's COUNT groups has an fp32 scale, whose last four bits are its zero.
template <int COUNT> struct Int4 : Narrow<4, u32, COUNT> {
    using Base = Narrow<4, u32, COUNT>;
    using Base::Base;

    __device__ static Factors prepared(LaneScales scales) {
        return {twice(__uint_as_float(scales.own & ~15)), (scales.own & 15) * BOTH};
    }

    __device__ static Vector decode(const typename Base::Packed& packed, int word, const Factors& factors) {
        return Base::decode(packed, word, Base::symmetric(factors.first), factors.second);
    }
};
using Int4G128 = Int4<1>;
using Int4G64 = Int4<2>;
using Int4G32 = Int4<4>;

// Groups of 32 have an fp16 scale, and a zero of 8.
struct Int4Half : Narrow<4, unsigned short> {
    using Narrow::Narrow;

    __device__ static Affine prepared(LaneScales scales) { return symmetric(low_twice(scales.own)); }
};
