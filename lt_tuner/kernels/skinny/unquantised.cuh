// 16-bit weights as a format with nothing to decode. In the queues of warp_queue.cuh they need no registers
// while they are in flight, so that a block can be tall enough to read many tokens' x seldom.
#pragma once

struct Unquantised {
    using Packed = PackedStep<4>;
    using Scales = u32;
    static constexpr u32 ROW_VECTORS = 16;
    static constexpr int SIDE_WORDS = 0;

    __device__ static const char* codes_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.codes + 2 * (at + u64(row) * matrix.k);
    }

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors, u32) {
        return u64(matrix.k) * (vectors / ROW_VECTORS * 2);
    }

    template <class Codes, class Own> __device__ static Packed from_stage(Codes codes, Own, u32 member) {
        return {{codes(member), codes(4 + member), codes(8 + member), codes(12 + member)}};
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        prefetch_rows(codes_at(matrix, first_row, at), 2 * u64(matrix.k), count, 2 * length);
    }

    __device__ static Factors prepared(u32) { return {}; }
    __device__ static Vector decode(const Vector& word, int, const Factors&) { return word; }
    __device__ static Vector arranged(const Vector& x) { return x; }
};
