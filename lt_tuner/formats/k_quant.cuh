// GGML's K types, as formats/ repacks them. Each step has all rows together, and a word of scales for each
// lane. The two halves of a register hold the even and the odd values.
#pragma once

// A row's step has COUNT vectors. Those after each lane's first are shared out as its Step's `rest`.
template <class Step, u32 COUNT> struct KQuant {
    using Packed = Step;
    using Scales = u32;
    static constexpr u32 ROW_VECTORS = COUNT;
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

    __device__ static u64 codes_after(const Matrix&, u32 vectors, u32) { return 16 * vectors; }
    __device__ static u64 scales_below(const Matrix&, u32, u32 count) { return 16 * count; }

    __device__ Packed load(u32 at) const {
        const u64 before = u64(at / 8) * rows;
        const char* const own = codes + ROW_VECTORS * before;
        Packed packed{{::load<16, true>(own, at < k)}};
        if constexpr (COUNT > 4) {
            using Rest = decltype(packed.rest);
            constexpr u32 BACK = 16 - sizeof(Rest);
            if (at < k) packed.rest = *reinterpret_cast<const Rest*>(own + 64 - threadIdx.x % 4 * BACK);
        }
        packed.scales = at < k ? *reinterpret_cast<const u32*>(scales + before) : 0;
        return packed;
    }

    template <class Codes, class Own>
    __device__ static Packed from_stage(Codes codes, Own scales, u32 member) {
        Packed packed;
#pragma unroll  // without a loop, ptxas schedules tall blocks differently
        for (int vector = 0; vector < 1; ++vector) packed.codes[vector] = codes(4 * vector + member);
        if constexpr (COUNT > 4) packed.rest = reinterpret_cast<decltype(packed.rest)*>(&codes(4))[member];
        packed.scales = scales();
        return packed;
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        for (u32 ahead = prefetcher() / 32 * STEP; threadIdx.x % 32 == 0 && ahead < length;
             ahead += prefetchers() / 32 * STEP) {
            ::prefetch(codes_at(matrix, first_row, at + ahead), count * 16 * ROW_VECTORS);
            ::prefetch(scales_at(matrix, first_row, at + ahead, 0), count * 16);
        }
    }

    __device__ static Vector arranged(const Vector& x) { return x; }
};
