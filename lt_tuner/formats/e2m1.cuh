// FP4's codes, as e2m1.py has them.
#pragma once

// Pair i is nibbles i and i + 4, times `factor` and over what a code lacks in HALF's fields: 2^14 or 2^126.
// A code's sign goes to the top, and its magnitude to the foot of the exponent. Two codes that are APART
// bits from each other do that in one shift without colliding.
__device__ inline Vector from_e2m1(u32 word, u32 factor) {
    constexpr int APART = IS_BF16 ? 4 : 8;
    Vector pairs;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
        const int up = 12 - 4 * pair, late = up & APART;
        const int early = up - late, down = 13 - FRACTION_BITS - early;
        const u32 sizes = down > 0 ? word >> down : word << -down;
        const u32 spread = lop3<FIRST_WHERE_THIRD>(word << early, sizes, SIGNS | SIGNS >> APART);
        pairs.at[pair] = fma_x2<HALF>(spread << late & (SIGNS | (7 << FRACTION_BITS - 1) * BOTH), factor);
    }
    return pairs;
}
