// GGML's IQ4 types, whose four bits choose one of 16 values. A register's nibbles are in order.
#pragma once
#include "narrow.cuh"

template <class Own, bool SHARED> struct NonLinear : Narrow<4, Own, 4, SHARED> {
    using Base = Narrow<4, Own, 4, SHARED>;
    using Base::Base;

    // bf16's values of a byte are subnormal, and no factor is large enough to make whole numbers of them.
    static constexpr float UNIT = IS_BF16 ? 128 : 1;

    // The first eight values are negative, and the rest positive. prmt looks four sizes up in a table of
    // eight, and gives their sign, which is zero, for the codes of the other table. `scales` count in UNITs.
    __device__ static Vector decode(const typename Base::Packed& packed, int word, u32 scales) {
        // Together these take 128 from a byte.
        constexpr u32 BASE = IS_BF16 ? 0 : TWO_TO_THE<10>, FACTOR = TWO_TO_THE < IS_BF16 ? 126 : 0 > ;
        constexpr u32 LESS = SIGNS | (IS_BF16 ? TWO_TO_THE<0> : BASE + 128 * BOTH);
        const u32 codes = packed.at(word), flipped = codes ^ 0x88888888;
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const u32 bytes = 0x80808080 + permute(0x26190d01, 0x71594535, flipped >> pair / 2 * 16) -
                              permute(0x4153687f, 0x0a162331, codes >> pair / 2 * 16);
            const u32 raised = permute(bytes, BASE, pair % 2 ? 0x5352 : 0x5150);
            pairs.at[pair] = fma_x2<HALF>(fma_x2<HALF>(raised, FACTOR, LESS), scales);
        }
        return pairs;
    }
};
