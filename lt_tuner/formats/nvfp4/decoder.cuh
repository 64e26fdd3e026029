// NVFP4's decoder, as decoders.cuh describes one.
#pragma once
#include "e2m1.cuh"

// As checkpoints store it. TILED says how the scales lie. ACCESS is 16, or 8 if K is an odd multiple of 16.
struct Nvfp4 {
    using Packed = PackedStep<1>;
    using Scales = unsigned short;
    static constexpr u32 ROW_VECTORS = 4;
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

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors, u32) {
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

    template <class Codes, class Own>
    __device__ static Packed from_stage(Codes codes, Own scales, u32 member) {
        Packed packed;
#pragma unroll  // without a loop, ptxas schedules tall blocks differently
        for (int vector = 0; vector < 1; ++vector) packed.codes[vector] = codes(4 * vector + member);
        packed.scales = scales();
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

    __device__ static Vector decode(u32 word, int index, const Factors& factors) {
        return from_e2m1(word, index < 2 ? factors.first : factors.second);
    }

    // Pair i is values i and i + 4.
    __device__ static Vector arranged(const Vector& x) {
        return {permute(x.at[0], x.at[2], 0x5410), permute(x.at[0], x.at[2], 0x7632),
                permute(x.at[1], x.at[3], 0x5410), permute(x.at[1], x.at[3], 0x7632)};
    }

    __device__ static Vector pairs_at(const Matrix& x, u32 token, u32 at) {
        const u64 first = u64(token) * x.k + at;
        const unsigned char scale = *scales_at(x, token, at, 0);
        return decode(*reinterpret_cast<const u32*>(x.codes + first / 2), 0, prepared(scale));
    }
};

// With more of it in the scales, the largest would overflow. Every decoded weight is still exact.
template <> constexpr float GAIN<Nvfp4> = 128;
