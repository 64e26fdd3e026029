// Splits fp32 values into PLANES of HALF, whose sum is the value times a power of two.
//
// Three planes of bf16 hold a value exactly. Its power makes every plane of a subnormal normal, so all that
// they cannot hold is large, and shows as inf or NaN in a sum. Two planes of fp16 hold 22 bits, and need a
// power for each row.
#pragma once
#include "common.cuh"

constexpr bool SCALED = SAME<HALF, fp16>;
constexpr int PLANES = SCALED ? 2 : 3, BF16_POWER = 23;
constexpr u32 DEPTH = 32;  // of a step along K, in which a lane has the eight values from 8 * (lane % 4)
constexpr u32 PLANE_LINE = 2 * DEPTH, PLANE_BYTES = BLOCK_COLUMNS * PLANE_LINE,
              SLOT_BYTES = PLANES * PLANE_BYTES;

// In elements, for a batch of matrices whose rows run along K.
struct Strides {
    i64 batch, row, k;
};

__device__ inline Pack<u32, PLANES> split(float low, float high, float factor) {
    Pack<u32, PLANES> pairs;
    low *= factor, high *= factor;
#pragma unroll
    for (u32& pair : pairs.at) {
        pair = pair_of<HALF>(low, high);
        low -= widen(HALF{static_cast<unsigned short>(pair)});
        high -=
            SCALED ? widen(HALF{static_cast<unsigned short>(pair >> 16)}) : __uint_as_float(pair & ~0xffff);
    }
    return pairs;
}
