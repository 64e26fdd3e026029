// Q8_0's decoder, as decoders.cuh describes one.
#pragma once

// A weight is (code - 128) * d. A row's codes lie together, and the scales of a step's rows do.
struct Q8 {
    using Packed = PackedStep<2>;
    using Scales = unsigned short;
    using FourScales = Pack<u32, 2>;
    static constexpr u32 ROW_VECTORS = 8;
    const char *codes, *scales;
    u32 rows, k;
    int length;

    Q8() = default;
    __device__ Q8(const Matrix& matrix, u32 row, u32 member)
        : codes(pinned(codes_at(matrix, row, 0) + 16 * member)),
          scales(pinned(scales_at(matrix, row, 0, member / 2))),
          rows(matrix.rows),
          k(matrix.k),
          length(matrix.k - 16 * member) {}

    __device__ static const char* codes_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.codes + at + u64(row) * matrix.k;
    }

    __device__ static const char* scales_at(const Matrix& matrix, u32 row, u32 at, u32 index) {
        return matrix.scales + (u64(at / STEP) * matrix.rows + row) * sizeof(FourScales) + 2 * index;
    }

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors, u32) {
        return u64(matrix.k) * (vectors / ROW_VECTORS);
    }

    __device__ static u64 scales_below(const Matrix&, u32, u32 count) { return sizeof(FourScales) * count; }

    // A lane's two vectors lie in blocks member / 2 and 2 + member / 2 of the step.
    __device__ Packed load(u32 at) const {
        const int valid = length - int(at);
        const auto* own =
            reinterpret_cast<const Scales*>(scales + u64(at / STEP) * rows * sizeof(FourScales));
        return {{::load<16, true>(codes + at, valid), ::load<16, true>(codes + at + 64, valid - 64)},
                at < k ? own[0] | u32(own[2]) << 16 : 0};
    }

    template <class Codes, class Own>
    __device__ static Packed from_stage(Codes codes, Own scales, u32 member) {
        const FourScales four = *reinterpret_cast<const FourScales*>(&scales() - member);
        return {{codes(member), codes(4 + member)},
                permute(four.at[0], four.at[1], member < 2 ? 0x5410 : 0x7632)};
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        prefetch_rows(codes_at(matrix, first_row, at), matrix.k, count, length);
        for (u32 ahead = prefetcher() / 32 * STEP; threadIdx.x % 32 == 31 && ahead < length;
             ahead += prefetchers() / 32 * STEP)
            ::prefetch(scales_at(matrix, first_row, at + ahead, 0), count * sizeof(FourScales));
    }

    __device__ static Factors prepared(u32 pair) { return each_twice(IS_BF16 ? from_fp16(pair, 1) : pair); }

    // Bytes 0 and 2 of a register are one pair, and bytes 1 and 3 the next. In the fraction of a number whose
    // last bit is worth one, a code needs no conversion. bf16's holds only seven bits, so the eighth chooses
    // whether 128 or 256 is taken away.
    __device__ static u32 centred(u32 four, bool odd) {
        constexpr u32 BASE = TWO_TO_THE<FRACTION_BITS>;
        if constexpr (!IS_BF16)
            return fma_x2<HALF>(permute(four, BASE, odd ? 0x5351 : 0x5250), TWO_TO_THE<0>,
                                SIGNS | BASE | 128 * BOTH);
        constexpr int AND_THEN_XOR = 0xf0 & 0xcc ^ 0xaa;
        const u32 two = four >> 8 * odd;
        return fma_x2<HALF>(lop3<AND_THEN_OR>(two, 127 * BOTH, BASE), TWO_TO_THE<0>,
                            lop3<AND_THEN_XOR>(two, 128 * BOTH, SIGNS | TWO_TO_THE<8>));
    }

    __device__ static Vector decode(const Pack<u32, 2>& word, int index, const Factors& factors) {
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
            pairs.at[pair] = fma_x2<HALF>(centred(word.at[pair / 2], pair % 2),
                                          index < 2 ? factors.first : factors.second);
        return pairs;
    }

    __device__ static Vector arranged(const Vector& x) { return x; }
};
