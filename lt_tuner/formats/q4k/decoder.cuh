// Q4_K's decoder, as decoders.cuh describes one. A weight is (code - 8) * scale + middle.
#pragma once
#include "k_quant.cuh"

struct Q4K : KQuant<PackedStep<1>, 4> {
    using KQuant::KQuant;

    __device__ static Factors prepared(u32 pair) { return each_twice(IS_BF16 ? from_fp16(pair, 1) : pair); }

    // In the fraction of a number whose bit there is worth one, a code needs no conversion. fp16's fraction
    // is wide enough to take two codes from each shift.
    template <int PAIR> __device__ static u32 centred(u32 word) {
        constexpr int PLACE = IS_BF16 ? 0 : PAIR % 2 * 4;
        constexpr u32 BASE = TWO_TO_THE<FRACTION_BITS - PLACE>;
        const u32 raised = lop3<AND_THEN_OR>(word >> 4 * PAIR - PLACE, (15 << PLACE) * BOTH, BASE);
        return fma_x2<HALF>(raised, TWO_TO_THE<0>, SIGNS | BASE | (8 << PLACE) * BOTH);
    }

    __device__ static Vector decode(u32 word, int, const Factors& factors) {
        Vector pairs{centred<0>(word), centred<1>(word), centred<2>(word), centred<3>(word)};
#pragma unroll
        for (u32& pair : pairs.at) pair = fma_x2<HALF>(pair, factors.first, factors.second);
        return pairs;
    }
};
