// Brings a warp's weights and x through shared memory of its own, so that many loads are in flight at no cost
// in registers. A stage is one step: TILES of 16 rows, and the x that goes with them, whose type is IN. Tiles
// arrive in the order in which they were asked for, and x with the first. A row's codes end with a whole
// vector, and its Scales with a whole pair. x has 16 bits, or is FP8.
#pragma once
#include "cp_async.cuh"
#include "decoders.cuh"

constexpr int TILES = BLOCK_ROWS / 16, TILE_PAIRS = (TILES + 1) / 2, EIGHTS = (BLOCK_TOKENS + 7) / 8;
constexpr bool X_IS_FP8 = SCALES_SUMS<IN>;
constexpr u32 X_BYTES = X_IS_FP8 ? 1 : 2;

// Returns when all but the newest PENDING tiles have arrived.
template <int PENDING> __device__ void await_tiles() {
    cp_async_wait<PENDING>();
    __syncwarp();
}

// What a block multiplies.
struct Inputs {
    Matrix matrix, x;
    u32 first_row;
    const char* norm;  // its weights, with NORM
};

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

__device__ inline float scale_in(u32 word, const Matrix& matrix, u32 row, u32 at) {
    return matrix.grid.value(word >> u32(matrix.grid.offset(row, at / STEP)) % 4 * 8);
}

// What multiplies one step's sums. FP8's scales arrive with its first tile. Lane i converts that of row i of
// each 32 and of token i, and hands it to the lanes that have their sums.
struct StepScales {
    float of_rows[TILE_PAIRS], of_tokens[EIGHTS][2];

    __device__ float of_row(int tile, int half) const {
        if (!SCALES_SUMS<Decoder>) return 1;
        return __shfl_sync(WHOLE_WARP, of_rows[tile / 2], tile % 2 * 16 + 8 * half + threadIdx.x % 32 / 4);
    }
};

template <class Format, class X = IN> struct Stage {
    using Scales = typename Format::Scales;
    using Packed = typename Format::Packed;
    static constexpr u32 ROW_LANES = Format::ROW_VECTORS;
    static constexpr int VECTORS = VECTORS_OF<Format>, SIDE = SIDE_WORDS<Format>;
    Vector codes[TILES][16 * ROW_LANES];
    // Whole lines of 128 bytes.
    Scales scales[TILES][SCALES_SUMS<Format> || !SIDE ? 32 : SIDE < 0 ? 64 : (SIDE + 1) / 2 * 32];
    Vector x[BLOCK_TOKENS + NORM][16];  // FP8 fills half of a token's, and its scale lies in the other

    struct Request {
        const Inputs& block;
        const u32 at, lane = threadIdx.x % 32, codes_to;
        const Share codes, scales, x;

        __device__ Request(Stage& stage, const Inputs& inputs, u32 start)
            : block(inputs),
              at(start),
              codes_to(EVICT_FIRST ? opaque_address(&stage.vector_of_codes(0, 0, lane)) : 0),
              codes(Format::codes_at(block.matrix, block.first_row + lane / ROW_LANES, at) +
                        lane % ROW_LANES * 16,
                    min(block.matrix.rows - block.first_row, BLOCK_ROWS) * ROW_LANES - lane,
                    at + lane % ROW_LANES * (STEP / ROW_LANES) < block.matrix.k),
              scales(share_of_scales(block.first_row + lane / 2)),
              x(block.x.codes + (u64(lane / 16) * block.x.k + at) * X_BYTES + lane % 16 * 16,
                block.x.rows - lane / 16, at + lane % 16 * (16 / X_BYTES) < block.x.k) {}

        __device__ Share share_of_scales(u32 row) const {
            if constexpr (SCALES_SUMS<Format> || !SIDE)
                return {block.matrix.scales, 0, false};
            else if constexpr (SIDE > 0)
                return {Format::side_at(block.matrix, block.first_row, at) + 16 * lane,
                        int((min(block.matrix.rows - block.first_row, BLOCK_ROWS) + 3) / 4 * SIDE - lane),
                        at < block.matrix.k};
            else  // for the sake of 4-byte copies, each lane takes the scales of two
                return {Format::scales_at(block.matrix, row, at, lane % 2 * 2), int(block.matrix.rows - row),
                        at + lane % 2 * 64 < block.matrix.k};
        }
    };

    // These two spread a word of the lanes that read together over all banks. Each 128 bytes stay together,
    // since a copy that scatters them asks L2 for each vector by itself, and takes several times as long.
    __device__ Vector& vector_of_x(u32 token, u32 index) {
        return x[token][index ^ index / 8 ^ token % 2 * (X_IS_FP8 || VECTORS == 4 ? 4 : 2 / VECTORS)];
    }
    __device__ Vector& vector_of_codes(int tile, u32 first, u32 index) {
        return codes[tile][first + (index ^ index / ROW_LANES % (VECTORS > 1 ? 2 : 1) * 4)];
    }

    __device__ Vector& vector_of_norm(u32 index) { return x[BLOCK_TOKENS + NORM - 1][index]; }
    __device__ u32& scale_of_x(u32 token) { return x[token][8 + token % 8].at[0]; }

    __device__ void ask_for(int tile, const Request& from) {
        const Matrix& matrix = from.block.matrix;
        const u32 lane = from.lane, first_row = from.block.first_row;
#pragma unroll
        for (int token = 0; tile == 0 && token < BLOCK_TOKENS; token += 2)
            if (lane % 16 < 8 * X_BYTES)
                cp_async_zfill<16>(&vector_of_x(token + lane / 16, lane % 16),
                                   from.x.first + u64(matrix.k) * (X_BYTES * token), token < from.x.count);
        if (NORM && tile == 0 && lane < 16)
            cp_async_zfill<16>(&vector_of_norm(lane), from.block.norm + 2 * u64(from.at) + 16 * lane,
                               from.x.count > 0);
        if (X_IS_FP8 && tile == 0 && lane < BLOCK_TOKENS)
            ask_for_scale(&scale_of_x(lane), from.block.x, lane, from.at);
#pragma unroll
        for (int first = 0; first < 16 * ROW_LANES; first += 32) {
            const int before = 16 * ROW_LANES * tile + first;
            const char* const source = from.codes.first + Format::codes_after(matrix, before, from.at);
            if constexpr (EVICT_FIRST)
                cp_async_evict_first(from.codes_to + 16 * before, source, before < from.codes.count);
            else
                cp_async_zfill<16>(&vector_of_codes(tile, first, lane), source, before < from.codes.count);
        }
        if constexpr (SCALES_SUMS<Format>) {
#pragma unroll
            for (int pair = 0; tile == 0 && pair < TILE_PAIRS; ++pair)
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
        cp_async_commit();
    }

    __device__ Packed weights(int tile, int half) {
        const u32 lane = threadIdx.x % 32, first = 8 * half * ROW_LANES, row = lane / 4 * ROW_LANES;
        const auto vector = [&](u32 index) -> Vector& { return vector_of_codes(tile, first, row + index); };
        const auto own = [&]() -> const Scales& {
            return scales[tile][SIDE < 0 ? 32 * half + lane : (8 * half + lane / 4) * SIDE];
        };
        return Format::from_stage(vector, own, lane % 4);
    }

    __device__ StepScales step_scales(const Inputs& block, u32 at) {
        const u32 lane = threadIdx.x % 32, token = lane % BLOCK_TOKENS;
        StepScales found;
#pragma unroll
        for (int pair = 0; pair < TILE_PAIRS; ++pair)
            found.of_rows[pair] =
                scale_in(scales[pair][lane], block.matrix, block.first_row + 32 * pair + lane, at);
        const float own = X_IS_FP8 ? scale_in(scale_of_x(token), block.x, token, at) : 1;
#pragma unroll
        for (int index = 0; index < 2 * EIGHTS; ++index)
            found.of_tokens[index / 2][index % 2] =
                X_IS_FP8 ? __shfl_sync(WHOLE_WARP, own, index / 2 * 8 + lane % 4 * 2 + index % 2) : 1;
        return found;
    }

    __device__ Vector tokens(int eight, int word) {
        const u32 token = 8 * eight + threadIdx.x / 4 % min(BLOCK_TOKENS, 8), member = threadIdx.x % 4;
        if constexpr (SCALES_SUMS<X>)
            return X::decode(Packed{{vector_of_x(token, member), vector_of_x(token, 4 + member)}}.word(word));
        else
            return Format::arranged(vector_of_x(token, eighth_of<Format>(member, word)));
    }
};
