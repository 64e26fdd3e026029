// What all decoders of quantised weights share. A decoder turns codes into pairs of HALF (fp16 or bf16).
// FORMAT is the one in use, and DECODER names its header, formats/<name>/decoder.cuh, included below.
// Siblings of different formats have FORMAT1 to FORMAT3 and their headers too.
//
// In a step of 128 along K, lane 4g + t (`member` t) holds vector t of each 64 bytes of a row: 32 values, as
// four words of eight. Any order along K is free if both operands share it, so each word stays in its lane,
// and x is arranged to suit.
//
// A decoder is one lane's view of one row, made by Decoder(matrix, row, member). All main loops use:
//   Packed, a lane's share of one step: `codes` (an array of vectors), `scales`, and word(index)
//   prepared(Packed::scales) -> factors, and decode(word, index of the word, factors) -> four pairs
//   arranged(eight neighbouring values of x) -> the four pairs that go with them
// The tiled kernel loads weights straight into registers:
//   load(at) -> Packed, for the step at K = at; zero weights past the end of K
// The skinny and the wide kernel copy them into a stage of shared memory first:
//   ROW_VECTORS of codes in a row's step, which start at codes_at(matrix, row, at)
//   codes_after(matrix, vectors, at), in bytes, to so many vectors further down a step's rows
//   either SIDE_WORDS beside the codes of a row's step, which lie together for all rows from
//     side_at(matrix, row, at) on, and are padded to four rows
//   or Scales, of which a row's step has four. Two at a time are copied from scales_at(matrix, row, at, 0 or
//     2), and scales_below(matrix, row, count) is the bytes to those of `count` rows further down
//   from_stage(codes, scales, member) -> Packed, where codes(i) is vector i of the row's step, and scales()
//     refers to the first of its side words, or to number `member` of its four Scales
//   prefetch(matrix, first row, rows, at, length), shared out among the `prefetchers`
// A decoder may specialise GAIN and SCALES_SUMS. If x can have its format too, it has:
//   pairs_at(x, token, at) -> the four pairs of the eight values at K = at
#pragma once
#include "scale_grid.cuh"

// One batch's weights.
struct Matrix {
    const char *codes, *scales;
    u32 rows, k;
    ScaleGrid grid;  // with SCALES_SUMS
};

template <int VECTORS> struct PackedStep {
    Vector codes[VECTORS];
    u32 scales;

    __device__ auto word(int index) const {
        if constexpr (VECTORS == 1)
            return codes[0].at[index];
        else if constexpr (VECTORS == 4)
            return codes[index];
        else
            return Pack<u32, 2>{codes[index / 2].at[index % 2 * 2], codes[index / 2].at[index % 2 * 2 + 1]};
    }
};

struct Factors {
    u32 first, second;
};

constexpr bool IS_BF16 = SAME<HALF, bf16>;
constexpr int FRACTION_BITS = IS_BF16 ? 7 : 10, EXPONENT_BIAS = IS_BF16 ? 127 : 15;
constexpr u32 BOTH = 0x00010001, SIGNS = 0x8000 * BOTH;
template <int POWER> constexpr u32 TWO_TO_THE = (POWER + EXPONENT_BIAS << FRACTION_BITS) * BOTH;

// One instruction, where the compiler would spend one on each constant.
template <int TABLE> __device__ u32 lop3(u32 first, u32 second, u32 third) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(bits) : "r"(first), "r"(second), "r"(third), "n"(TABLE));
    return bits;
}
constexpr int AND_THEN_OR = 0xf0 & 0xcc | 0xaa, FIRST_WHERE_THIRD = 0xf0 & 0xaa | 0xcc & 0x55;

// Each half of a pair in both halves of a register. Written so, it costs no instruction of its own.
__device__ inline Factors each_twice(u32 pair) {
    Factors factors;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
        : "=r"(factors.first), "=r"(factors.second)
        : "r"(pair));
    return factors;
}

__device__ inline u32 from_fp16(u32 pair, float factor) {
    return pair_of<HALF>(widen(fp16{(unsigned short)pair}) * factor,
                         widen(fp16{(unsigned short)(pair >> 16)}) * factor);
}

// Two e4m3 as two fp16, which are too small by 2^E4M3_LACKS on cards that have no instruction for it.
constexpr int E4M3_LACKS = __CUDA_ARCH__ >= 890 ? 0 : 8;
__device__ inline u32 from_e4m3(unsigned short two) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two));
    return pair;
#else
    // In fp16's fields, NaN needs its own top bit.
    const u32 spread = permute(two, 0, 0x4140), size = spread & 0x7f * BOTH;
    return (spread ^ size) << 8 | (size | size + BOTH & 0x80 * BOTH) << 7;
#endif
}

// The threads that share out a prefetch: a whole block, unless only each PREFETCHERS have the same matrix.
#ifdef PREFETCHERS
__device__ inline u32 prefetchers() { return PREFETCHERS; }
__device__ inline u32 prefetcher() { return threadIdx.x % PREFETCHERS; }
#else
__device__ inline u32 prefetchers() { return blockDim.x; }
__device__ inline u32 prefetcher() { return threadIdx.x; }
#endif

// For a format that keeps each row together.
__device__ inline void prefetch_rows(const char* first, u64 pitch, u32 count, u32 bytes) {
    const u32 warps = prefetchers() / 32;
    for (u32 row = threadIdx.x % 32 * warps + prefetcher() / 32; row < count; row += prefetchers())
        prefetch(first + row * pitch, bytes);
}

// The factor by which decoded values are too small.
template <class T> constexpr float GAIN = 1;

// Whether the scales are a ScaleGrid, which the main loops apply to the fp32 sums.
template <class T> constexpr bool SCALES_SUMS = false;

// Negative for a decoder that has Scales.
template <class T, class = void> constexpr int SIDE_WORDS = -1;
template <class T> constexpr int SIDE_WORDS<T, decltype(void(T::SIDE_WORDS))> = T::SIDE_WORDS;

#include DECODER

using Decoder = FORMAT;
template <class Format> constexpr int VECTORS_OF = sizeof(Format::Packed::codes) / sizeof(Vector);

// `WITH_DECODER_OF(sibling) { ... };` runs its block with a `decoder` of that sibling's format.
#ifdef FORMAT1
#include DECODER1
#include DECODER2
#include DECODER3
#define WITH_DECODER_OF(sibling) Formats{sibling} << [&](auto decoder)

struct Formats {
    u32 sibling;

    template <class T> __device__ bool is() const {
        return (SAME<T, FORMAT> | SAME<T, FORMAT1> << 1 | SAME<T, FORMAT2> << 2 | SAME<T, FORMAT3> << 3) >>
                   sibling &
               1;
    }

    // Each format's code is there once.
    template <class Work> __device__ void operator<<(Work work) const {
        if constexpr (!SAME<FORMAT1, FORMAT>)
            if (is<FORMAT1>()) return work(FORMAT1());
        if constexpr (!SAME<FORMAT2, FORMAT> && !SAME<FORMAT2, FORMAT1>)
            if (is<FORMAT2>()) return work(FORMAT2());
        if constexpr (!SAME<FORMAT3, FORMAT> && !SAME<FORMAT3, FORMAT1> && !SAME<FORMAT3, FORMAT2>)
            if (is<FORMAT3>()) return work(FORMAT3());
        work(FORMAT());
    }
};
#else
#define FORMAT1 FORMAT
#define FORMAT2 FORMAT
#define FORMAT3 FORMAT
// Even an inlined lambda would change the machine code, on which records that promise bits rely.
#define WITH_DECODER_OF(sibling) if ([[maybe_unused]] Decoder decoder; true)
#endif

// Which eight values of a step a lane's word holds.
template <class Format> __device__ u32 eighth_of(u32 member, u32 word) {
    constexpr u32 WORDS = 4 / VECTORS_OF<Format>;  // in a vector
    return (word / WORDS * 4 + member) * WORDS + word % WORDS;
}
