// FP8's decoders, as decoders.cuh describes one.
#pragma once

// As checkpoints store it, with rows that are aligned to ACCESS bytes. Codes decode exactly and scales would
// not, so the main loops apply those to the fp32 sums: of each step if BLOCKWISE.
template <int EXPONENT_BITS> struct Fp8 {
    using Packed = PackedStep<2>;
    using Scales = u32;
    static constexpr u32 ROW_VECTORS = 8;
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

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors, u32) {
        return u64(matrix.k) * (vectors / ROW_VECTORS);
    }

    __device__ Packed load(u32 at) const {
        const int valid = length - int(at);
        return {{::load<ACCESS, true>(codes + at, valid), ::load<ACCESS, true>(codes + at + 64, valid - 64)},
                BLOCKWISE && at < k ? grid.bits_at(scales + grid.offset(0, at / STEP)) : 0};
    }

    template <class Codes, class Own> __device__ static Packed from_stage(Codes codes, Own, u32 member) {
        Packed packed;
#pragma unroll
        for (int vector = 0; vector < 2; ++vector) packed.codes[vector] = codes(4 * vector + member);
        packed.scales = 0;
        return packed;
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        prefetch_rows(codes_at(matrix, first_row, at), matrix.k, count, length);
        if (prefetcher() < count) {
            const char* const scale = matrix.scales + matrix.grid.offset(first_row + prefetcher(), at / STEP);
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

    __device__ static Vector pairs_at(const Matrix& x, u32 token, u32 at) {
        const u64 first = u64(token) * x.k + at;
        const Vector codes = ::load<(ACCESS < 8 ? ACCESS : 8)>(x.codes + first, min(x.k - at, 8));
        return decode({codes.at[0], codes.at[1]});
    }
};
using fp8_e4m3 = Fp8<4>;
using fp8_e5m2 = Fp8<5>;
template <int EXPONENT_BITS> constexpr bool SCALES_SUMS<Fp8<EXPONENT_BITS>> = true;
