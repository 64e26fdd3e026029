// Q6_K's decoder, as decoders.cuh describes one.
#pragma once
#include "k_quant.cuh"

// Two neighbouring words of 6-bit codes share three registers. A row has every lane's vector before the rest.
struct SixBitStep {
    Vector codes[1];
    Pack<u32, 2> rest;
    u32 scales;

    struct Triple {
        u32 first, second, third;
    };
    __device__ Triple word(int index) const {
        return {codes[0].at[index & 2], codes[0].at[index | 1], rest.at[index / 2]};
    }
};

// A weight is (code - 32) * scale * d. A lane's word of scales has an int8 scale for each 16 values, and d.
struct Q6K : KQuant<SixBitStep, 6> {
    using KQuant::KQuant;

    __device__ static Factors prepared(u32 word) {
        const float d = widen(fp16{(unsigned short)(word >> 16)});
        return each_twice(pair_of<HALF>(d * (signed char)word, d * (signed char)(word >> 8)));
    }

    // Half a register has two codes and four bits of a third, whose other two bits top the last register.
    __device__ static Vector decode(const SixBitStep::Triple& word, int index, const Factors& factors) {
        constexpr u32 BASE = TWO_TO_THE<FRACTION_BITS>;
        const bool odd = index % 2;
        const u32 own = odd ? word.second : word.first;
        const u32 joined = lop3<FIRST_WHERE_THIRD>(own >> 12, word.third >> (odd ? 10 : 8), 15 * BOTH);
        Vector pairs{own, own >> 6, word.third >> 6 * odd, joined};
#pragma unroll
        for (u32& pair : pairs.at) {
            pair = lop3<AND_THEN_OR>(pair, 63 * BOTH, BASE);
            pair = fma_x2<HALF>(pair, TWO_TO_THE<0>, SIGNS | BASE | 32 * BOTH);
            pair = fma_x2<HALF>(pair, index < 2 ? factors.first : factors.second);
        }
        return pairs;
    }
};
