// Brings a warp's weights through shared memory of its own, so that many loads are in flight at no cost in
// registers. Tiles of 16 rows arrive in the order in which they were asked for. A row's codes end with a
// whole vector, and its Scales with a whole pair.
#pragma once
#include "cp_async.cuh"
#include "decoders.cuh"

// Where a lane's share of one step starts, and how many vectors, rows or tokens there are from there on.
struct Share {
    const char* first;
    int count;

    __device__ Share(const char* address, int lines, bool within_k)
        : first(pinned(address)), count(within_k ? lines : 0) {}
};

// The smallest copy is 4 bytes, so an FP8 scale comes in the aligned word that holds it.
__device__ inline void ask_for_scale(u32* to, const Matrix& matrix, u32 row, u32 at) {
    const u64 offset = matrix.grid.offset(row, at / STEP);
    const bool present = row < matrix.rows && at < matrix.k;
    cp_async_word(to, matrix.scales + (offset & ~3), present ? offset % 4 + matrix.grid.bytes() : 0);
}

// One step of COUNT tiles. WITH_GRID says whether the scales of a ScaleGrid come too.
template <class Format, int COUNT, bool WITH_GRID = SCALES_SUMS<Format>> struct WeightStage {
    using Scales = typename Format::Scales;
    using Packed = typename Format::Packed;
    static constexpr u32 ROW_LANES = Format::ROW_VECTORS;
    static constexpr int VECTORS = VECTORS_OF<Format>, SIDE = SCALES_SUMS<Format> ? 0 : SIDE_WORDS<Format>;
    Vector codes[COUNT][16 * ROW_LANES];
    Scales scales[COUNT][!SIDE ? 32 : SIDE < 0 ? 64 : (SIDE + 1) / 2 * 32];  // whole lines of 128 bytes

    struct Request {
        const Matrix& matrix;
        const u32 first_row, at, lane = threadIdx.x % 32, codes_to;
        const Share codes, scales;

        __device__ Request(WeightStage& stage, const Matrix& from, u32 row, u32 start)
            : matrix(from),
              first_row(row),
              at(start),
              codes_to(EVICT_FIRST ? opaque_address(&stage.vector_of_codes(0, 0, lane)) : 0),
              codes(Format::codes_at(matrix, first_row + lane / ROW_LANES, at) + lane % ROW_LANES * 16,
                    min(matrix.rows - first_row, 16 * COUNT) * ROW_LANES - lane,
                    at + lane % ROW_LANES * (STEP / ROW_LANES) < matrix.k),
              scales(share_of_scales(first_row + lane / 2)) {}

        __device__ Share share_of_scales(u32 row) const {
            if constexpr (!SIDE)
                return {matrix.scales, 0, false};
            else if constexpr (SIDE > 0)
                return {Format::side_at(matrix, first_row, at) + 16 * lane,
                        int((min(matrix.rows - first_row, 16 * COUNT) + 3) / 4 * SIDE - lane), at < matrix.k};
            else  // for the sake of 4-byte copies, each lane takes the scales of two
                return {Format::scales_at(matrix, row, at, lane % 2 * 2), int(matrix.rows - row),
                        at + lane % 2 * 64 < matrix.k};
        }
    };

    // It spreads a word of the lanes that read together over all banks. Each 128 bytes stay together, since a
    // copy that scatters them asks L2 for each vector by itself, and takes several times as long.
    __device__ Vector& vector_of_codes(int tile, u32 first, u32 index) {
        return codes[tile][first + (index ^ index / ROW_LANES % (VECTORS > 1 ? 2 : 1) * 4)];
    }

    __device__ void ask_for(int tile, const Request& from) {
        const Matrix& matrix = from.matrix;
        const u32 lane = from.lane, first_row = from.first_row;
#pragma unroll
        for (int first = 0; first < 16 * ROW_LANES; first += 32) {
            const int before = 16 * ROW_LANES * tile + first;
            const char* const source = from.codes.first + Format::codes_after(matrix, before, from.at);
            if constexpr (EVICT_FIRST)
                cp_async_evict_first(from.codes_to + 16 * before, source, before < from.codes.count);
            else
                cp_async_zfill<16>(&vector_of_codes(tile, first, lane), source, before < from.codes.count);
        }
        if constexpr (WITH_GRID) {
#pragma unroll
            for (int pair = 0; tile == 0 && pair < (COUNT + 1) / 2; ++pair)
                ask_for_scale(&scales[pair][lane], matrix, first_row + 32 * pair + lane, from.at);
        } else if constexpr (SIDE > 0) {
            static_assert(SIDE <= 8, "a tile's side words are one copy of the warp's");
            if (lane < 4 * SIDE)
                cp_async_zfill<16>(&scales[tile][4 * lane], from.scales.first + 64 * SIDE * tile,
                                   4 * SIDE * tile < from.scales.count);
        } else if constexpr (SIDE < 0) {
            cp_async_zfill<2 * sizeof(Scales)>(
                &scales[tile][2 * lane],
                from.scales.first + Format::scales_below(matrix, first_row + lane / 2, 16 * tile),
                16 * tile < from.scales.count);
        }
    }

    __device__ Packed weights(int tile, int half) {
        const u32 lane = threadIdx.x % 32, first = 8 * half * ROW_LANES, row = lane / 4 * ROW_LANES;
        const auto vector = [&](u32 index) -> Vector& { return vector_of_codes(tile, first, row + index); };
        const auto own = [&]() -> const Scales& {
            return scales[tile][SIDE < 0 ? 32 * half + lane : (8 * half + lane / 4) * SIDE];
        };
        return Format::from_stage(vector, own, lane % 4);
    }
};

// Among the siblings' formats, the one whose stage takes the most memory.
template <class A, class B, bool = (sizeof(WeightStage<A, 1>) >= sizeof(WeightStage<B, 1>))> struct Larger {
    using Format = A;
};
template <class A, class B> struct Larger<A, B, false> : Larger<B, A> {};
using Largest = Larger<Larger<FORMAT, FORMAT1>::Format, Larger<FORMAT2, FORMAT3>::Format>::Format;
