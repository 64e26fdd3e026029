// GGML's K types, as formats/ repacks them. Each step has all rows together, and a word of scales for each
// lane. The two halves of a register hold the even and the odd values.
#pragma once

template <u32 COUNT> struct KQuant {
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

    __device__ static u64 codes_after(const Matrix&, u32 vectors) { return 16 * vectors; }
    __device__ static u64 scales_below(const Matrix&, u32, u32 count) { return 16 * count; }

    // The lane's own, in the step at K = at.
    __device__ const char* own_codes(u32 at) const { return codes + ROW_VECTORS * (u64(at / 8) * rows); }
    __device__ u32 load_scales(u32 at) const {
        return at < k ? *reinterpret_cast<const u32*>(scales + u64(at / 8) * rows) : 0;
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
