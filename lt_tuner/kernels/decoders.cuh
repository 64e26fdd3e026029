// Decoders of quantised weights into pairs of HALF, which is fp16 or bf16. FORMAT names the one in use.
//
// In a step of 128 along K, lane 4g + t holds vector t of each 64 bytes of a row: 32 values, as four words of
// eight. Any order along K is free if both operands share it, so each word stays in its lane, and x is
// arranged to suit.
//
// A decoder is one lane's view of one row. It has:
//   load(at) -> Packed, for the step at K = at; zero weights past the end of K
//   prepared(Packed::scales) -> Factors, and decode(word, index of the word, Factors) -> four pairs
//   arranged(eight neighbouring values of x) -> the four pairs that go with them
//   ROW_VECTORS of codes in a step, and codes_at(matrix, row, at)
//   codes_after(matrix, vectors), in bytes, to so many vectors further down a step's rows
//   scales_at(matrix, row, at, t) and scales_below(matrix, row, count) for a lane's Scales, unless it is FP8
//   prefetch(matrix, first row, rows, at, length), shared out among the block's threads
//   GAIN, by which decoded weights are too small
#pragma once
#include "scale_grid.cuh"

// One batch's weights.
struct Matrix {
    const char *codes, *scales;
    u32 rows, k;
    ScaleGrid grid;  // for FP8
};

template <int VECTORS> struct PackedStep {
    Vector codes[VECTORS];
    u32 scales;

    __device__ auto word(int index) const {
        if constexpr (VECTORS == 1)
            return codes[0].at[index];
        else
            return Pack<u32, 2>{codes[index / 2].at[index % 2 * 2], codes[index / 2].at[index % 2 * 2 + 1]};
    }
};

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

// The power of two that brings a positive float with these bits to the top of fp16's range, as an exponent.
__device__ inline int fp16_headroom(u32 bits) { return min(14 + 127 - int(bits >> 23), 126); }
__device__ inline float two_to_the(int power) { return __int_as_float(power + 127 << 23); }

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

// GGML's K types, as formats/ repacks them. Each step has all rows together, and a word of scales for each
// lane. The two halves of a register hold the even and the odd values.
template <class Step> struct KQuant {
    using Packed = Step;
    using Scales = u32;
    static constexpr u32 ROW_VECTORS = SAME<Step, SixBitStep> ? 6 : 4;
    static constexpr float GAIN = 1;
    const char *codes, *scales;
    u32 rows, k;

    KQuant() = default;
    __device__ KQuant(const Matrix& matrix, u32 row, u32 member)
        : codes(pinned(codes_at(matrix, row, 0) + 16 * member)),
          scales(pinned(scales_at(matrix, row, 0, member))),
          rows(matrix.rows),
          k(matrix.k) {}

    __device__ static const char* codes_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.codes + (u64(at / STEP) * matrix.rows + row) * (16 * ROW_VECTORS);
    }

    __device__ static const char* scales_at(const Matrix& matrix, u32 row, u32 at, u32 member) {
        return matrix.scales + (u64(at / STEP) * matrix.rows + row) * 16 + 4 * member;
    }

    __device__ static u64 codes_after(const Matrix&, u32 vectors) { return 16 * vectors; }
    __device__ static u64 scales_below(const Matrix&, u32, u32 count) { return 16 * count; }

    __device__ Packed load(u32 at) const {
        const u64 before = u64(at / 8) * rows;
        const char* const own = codes + ROW_VECTORS * before;
        Packed packed{{::load<16, true>(own, at < k)}};
        if constexpr (SAME<Step, SixBitStep>)
            if (at < k) packed.rest = *reinterpret_cast<const Pack<u32, 2>*>(own + 64 - threadIdx.x % 4 * 8);
        packed.scales = at < k ? *reinterpret_cast<const u32*>(scales + before) : 0;
        return packed;
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        for (u32 ahead = threadIdx.x / 32 * STEP; threadIdx.x % 32 == 0 && ahead < length;
             ahead += blockDim.x / 32 * STEP) {
            ::prefetch(codes_at(matrix, first_row, at + ahead), count * 16 * ROW_VECTORS);
            ::prefetch(scales_at(matrix, first_row, at + ahead, 0), count * 16);
        }
    }

    __device__ static Vector arranged(const Vector& x) { return x; }
};

// A weight is (code - 8) * scale + middle.
struct Q4K : KQuant<PackedStep<1>> {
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

// A weight is (code - 32) * scale * d. A lane's word of scales has an int8 scale for each 16 values, and d.
struct Q6K : KQuant<SixBitStep> {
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

// For a format that keeps each row together.
__device__ inline void prefetch_rows(const char* first, u64 pitch, u32 count, u32 bytes) {
    const u32 warps = blockDim.x / 32;
    for (u32 row = threadIdx.x % 32 * warps + threadIdx.x / 32; row < count; row += blockDim.x)
        prefetch(first + row * pitch, bytes);
}

// As checkpoints store it. TILED says how the scales lie. ACCESS is 16, or 8 if K is an odd multiple of 16.
struct Nvfp4 {
    using Packed = PackedStep<1>;
    using Scales = unsigned short;
    static constexpr u32 ROW_VECTORS = 4;
    // With more of it in the scales, the largest would overflow. Every decoded weight is still exact.
    static constexpr float GAIN = 128;
    const char *codes, *scales;
    int length;

    Nvfp4() = default;
    __device__ Nvfp4(const Matrix& matrix, u32 row, u32 member)
        : codes(pinned(codes_at(matrix, row, 0) + 16 * member)),
          scales(pinned(scales_at(matrix, row, 0, member))),
          length(matrix.k - 32 * member) {}

    __device__ static const char* codes_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.codes + at / 2 + u64(row) * (matrix.k / 2);
    }

    __device__ static const char* scales_at(const Matrix& matrix, u32 row, u32 at, u32 member) {
        const u32 column = at / 16 + 2 * member;
        if (!TILED) return matrix.scales + column + u64(row) * (matrix.k / 16);
        const u64 tile = u64(row / 128) * ((matrix.k + 63) / 64) + column / 4;
        return matrix.scales + tile * 512 + (row % 32 * 16 + row / 32 % 4 * 4 + column % 4);
    }

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors) {
        return u64(matrix.k / 2) * (vectors / ROW_VECTORS);
    }

    __device__ static i64 scales_below(const Matrix& matrix, u32 row, u32 count) {
        if (!TILED) return u64(matrix.k / 16) * count;
        return scales_at(matrix, row + count, 0, 0) - scales_at(matrix, row, 0, 0);
    }

    __device__ Packed load(u32 at) const {
        const int valid = length - int(at) >> 1;
        const auto* two = reinterpret_cast<const unsigned char*>(scales + (TILED ? u64(at) * 8 : at / 16));
        Packed packed{{::load<ACCESS, true>(codes + at / 2, valid)}};
        if constexpr (ACCESS == 16)
            packed.scales = valid > 0 ? *reinterpret_cast<const unsigned short*>(two) : 0;
        else
            packed.scales = (valid > 0 ? two[0] : 0) | (valid > 8 ? two[1] << 8 : 0);
        return packed;
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        prefetch_rows(codes_at(matrix, first_row, at), matrix.k / 2, count, length / 2);
    }

    // Two e4m3, raised by what a code lacks in HALF's fields: 2^14 or 2^126, less GAIN.
    __device__ static Factors prepared(u32 two) {
        const u32 pair = from_e4m3(two);
        if constexpr (IS_BF16) return each_twice(from_fp16(pair, 0x1p119f * (1 << E4M3_LACKS)));
        return each_twice(fma_x2<HALF>(pair, TWO_TO_THE<7 + E4M3_LACKS>));
    }

    // A code's sign goes to the top, and its magnitude to the foot of the exponent. Two codes that are APART
    // bits from each other do that in one shift without colliding.
    __device__ static Vector decode(u32 word, int index, const Factors& factors) {
        constexpr int APART = IS_BF16 ? 4 : 8;
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const int up = 12 - 4 * pair, late = up & APART;
            const int early = up - late, down = 13 - FRACTION_BITS - early;
            const u32 sizes = down > 0 ? word >> down : word << -down;
            const u32 spread = lop3<FIRST_WHERE_THIRD>(word << early, sizes, SIGNS | SIGNS >> APART);
            pairs.at[pair] = fma_x2<HALF>(spread << late & (SIGNS | (7 << FRACTION_BITS - 1) * BOTH),
                                          index < 2 ? factors.first : factors.second);
        }
        return pairs;
    }

    // Pair i is values i and i + 4.
    __device__ static Vector arranged(const Vector& x) {
        return {permute(x.at[0], x.at[2], 0x5410), permute(x.at[0], x.at[2], 0x7632),
                permute(x.at[1], x.at[3], 0x5410), permute(x.at[1], x.at[3], 0x7632)};
    }
};

// As checkpoints store it, with rows that are aligned to ACCESS bytes. Codes decode exactly and scales would
// not, so the main loops apply those to the fp32 sums: of each step if BLOCKWISE.
template <int EXPONENT_BITS> struct Fp8 {
    using Packed = PackedStep<2>;
    using Scales = u32;
    static constexpr u32 ROW_VECTORS = 8;
    static constexpr float GAIN = 1;
    const char *codes, *scales;
    ScaleGrid grid;
    u32 k;
    int length;

    Fp8() = default;
    __device__ Fp8(const Matrix& matrix, u32 row, u32 member)
        : codes(pinned(codes_at(matrix, row, 0) + 16 * member)),
          scales(pinned(matrix.scales + matrix.grid.offset(row, 0))),
          grid(matrix.grid),
          k(matrix.k),
          length(matrix.k - 16 * member) {}

    __device__ static const char* codes_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.codes + at + u64(row) * matrix.k;
    }

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors) {
        return u64(matrix.k) * (vectors / ROW_VECTORS);
    }

    __device__ Packed load(u32 at) const {
        const int valid = length - int(at);
        return {{::load<ACCESS, true>(codes + at, valid), ::load<ACCESS, true>(codes + at + 64, valid - 64)},
                BLOCKWISE && at < k ? grid.bits_at(scales + grid.offset(0, at / STEP)) : 0};
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        prefetch_rows(codes_at(matrix, first_row, at), matrix.k, count, length);
        if (threadIdx.x < count) {
            const char* const scale = matrix.scales + matrix.grid.offset(first_row + threadIdx.x, at / STEP);
            asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(scale)));
        }
    }

    __device__ static Factors prepared(u32) { return {}; }

    __device__ static u32 decode_pair(unsigned short two) {
        static_assert(EXPONENT_BITS == 4 || !IS_BF16);
        if constexpr (EXPONENT_BITS == 5) return permute(two, 0, 0x1404);
        u32 pair = from_e4m3(two);
        if constexpr (E4M3_LACKS > 0) pair = fma_x2<fp16>(pair, (E4M3_LACKS + 15 << 10) * BOTH);
        if constexpr (!IS_BF16) return pair;
        // No instruction turns fp16 pairs into bf16. Times zero, one leaves its sign, or else a NaN of both.
        const u32 moved = lop3<AND_THEN_OR>(pair >> 3, 0x0ff0 * BOTH, fma_x2<fp16>(pair, 0));
        return fma_x2<bf16>(moved, (127 - 15 + 127 << 7) * BOTH);
    }

    __device__ static Vector decode(const Pack<u32, 2>& word, int = 0, const Factors& = {}) {
        unsigned short twos[4];  // split so, the conversion reads either half for nothing
        asm("mov.b64 {%0, %1, %2, %3}, %4;"
            : "=h"(twos[0]), "=h"(twos[1]), "=h"(twos[2]), "=h"(twos[3])
            : "l"(u64(word.at[1]) << 32 | word.at[0]));
        return {decode_pair(twos[0]), decode_pair(twos[1]), decode_pair(twos[2]), decode_pair(twos[3])};
    }

    __device__ static Vector arranged(const Vector& x) { return x; }
};
using fp8_e4m3 = Fp8<4>;
using fp8_e5m2 = Fp8<5>;
template <class T> constexpr bool IS_FP8 = SAME<T, fp8_e4m3> || SAME<T, fp8_e5m2>;

using Decoder = FORMAT;
using Packed = Decoder::Packed;
constexpr int VECTORS = sizeof(Packed::codes) / sizeof(Vector);

// Which eight values of a step a lane's word holds.
__device__ inline u32 eighth_of(u32 member, u32 word) {
    constexpr u32 WORDS = 4 / VECTORS;  // in a vector
    return (word / WORDS * 4 + member) * WORDS + word % WORDS;
}
