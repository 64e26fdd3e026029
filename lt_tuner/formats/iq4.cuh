// GGML's IQ4 types, whose four bits choose one of 16 values. A register's nibbles are in order.
#pragma once
#include "narrow.cuh"

template <class Own, bool SHARED> struct NonLinear : Narrow<4, Own, 4, SHARED> {
    using Base = Narrow<4, Own, 4, SHARED>;
    using Base::Base;

    // The first eight values are negative, and the rest positive. prmt looks four sizes up in a table of
    // eight, and gives their sign, which is zero, for the codes of the other table. A size has seven bits, so
    // even bf16's fraction holds it.
    __device__ static Vector decode(const typename Base::Packed& packed, int word, u32 scales) {
        constexpr u32 BASE = TWO_TO_THE<FRACTION_BITS>;
        const u32 codes = packed.at(word), flipped = codes ^ 0x88888888;
        u32 below[2], above[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            below[half] = permute(0x4153687f, 0x0a162331, codes >> 16 * half);
            above[half] = permute(0x26190d01, 0x71594535, flipped >> 16 * half);
        }
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const auto raised = [&](const u32(&sizes)[2]) {
                return permute(sizes[pair / 2], BASE, pair % 2 ? 0x5352 : 0x5150);
            };
            pairs.at[pair] =
                fma_x2<HALF>(fma_x2<HALF>(raised(below), SIGNS | TWO_TO_THE<0>, raised(above)), scales);
        }
        return pairs;
    }
};
