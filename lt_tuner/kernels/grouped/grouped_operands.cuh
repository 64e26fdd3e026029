// grouped_tiled's arguments, and how a stage of shared memory holds one step of them.
//
// A block has GROUPS warpgroups that multiply, each with TILES of 64 rows of weights. With a GATE it has one
// of each matrix. A stage is those tiles and then PLANES of the tokens, all as lines of 128 bytes with the
// tensor cores' swizzle. A tile's lines run along K, or with K_MAJOR 0 along N.
//
// HALF is the type of x and of the result. FP8 weights have a FORMAT, as in decoders.cuh. X_ACCESS and
// W_ACCESS are the bytes to which rows of x and of the weights are aligned. With ROUNDED, x is FP8 too and
// nothing is decoded. It then has a scale for each step of each row, and a stage's follow the barriers.
#pragma once
#include "cp_async.cuh"
#include "epilogue.cuh"
#include "scale_grid.cuh"
#include "tile_scheduler.cuh"

struct Arguments {
    TensorMap weights_map;  // bytes of a line, lines, groups
    HALF* out;
    const char *x, *weights, *scales;
    const float* x_scales;
    const HALF* bias;
    const i32* offsets;
    const u32* rows_of_x;  // for each token, with GATHER
    i64 m, n, k, groups;   // n is the result's, and so with a gate half of the weights' rows
    i64 stride_scales;     // in bytes, from group to group
    ScaleGrid grid;
    i64 x_rows;
    Swiglu swiglu;
    const char* padding[4];  // to the map's alignment
};

#ifdef FORMAT
constexpr bool DECODES = true;
#else
constexpr bool DECODES = false;
#endif
constexpr u32 LINE = 128, TILE_ROWS = 64, TILE_BYTES = TILE_ROWS * LINE, PLANE_BYTES = BLOCK_TOKENS * LINE;
constexpr u32 W_SIZE = DECODES || ROUNDED ? 1 : 2, X_SIZE = ROUNDED ? 1 : 2, DEPTH = LINE / W_SIZE,
              PLANES = X_SIZE / W_SIZE;
constexpr u32 WEIGHTS_BYTES = GROUPS * TILES * TILE_BYTES, STAGE_BYTES = WEIGHTS_BYTES + PLANES * PLANE_BYTES;
constexpr u32 RESULTS = GATE ? 1 : TILES, COLUMNS = GROUPS * RESULTS * TILE_ROWS;  // of a warpgroup; a block
static_assert(K_MAJOR || !DECODES);
static_assert(TILES == 2 || !GATE);
static_assert(SPLIT == 1 || (TMA && WHOLE && W_SIZE == 2 && BIASED < 2 && !GATE && !ZERO_REST));

using Scheduler = TileScheduler<COLUMNS>;

// The swizzle is a function of the address, and repeats each 1,024 bytes.
extern __shared__ __align__(1024) char stages[];

__device__ inline float* token_scales_of(const char* stage) {
    return reinterpret_cast<float*>(stages + STAGES * (STAGE_BYTES + 16)) +
           u32(stage - stages) / STAGE_BYTES * BLOCK_TOKENS;
}

__device__ inline u32 swizzled(u32 line, u32 vector) { return line * LINE + (vector ^ line % 8) * 16; }

__device__ inline Scheduler scheduler_of(const Arguments& given) {
    return {given.offsets, u32(given.groups), u32(given.m), (u32(given.n) + COLUMNS - 1) / COLUMNS,
            blockIdx.x / SPLIT};
}

// The SPLIT blocks of a cluster share the steps of one tile, and then end.
__device__ inline u32 first_step_of(const Arguments& given, u32 rank = blockIdx.x % SPLIT) {
    return (u32(given.k) + DEPTH - 1) / DEPTH * rank / SPLIT;
}

__device__ inline u32 steps_of(const Arguments& given) {
    return first_step_of(given, blockIdx.x % SPLIT + 1) - first_step_of(given);
}

// In its group's weights, for the block's tile `index`. Rows past the result's end are never stored.
__device__ inline u32 first_row_of(const Arguments& given, const Tile& tile, u32 index) {
    return tile.first_column + (GATE ? index / 2 * TILE_ROWS + index % 2 * u32(given.n) : index * TILE_ROWS);
}

// Bytes from `valid` on arrive as zeros.
template <int PIECE> __device__ void copy_vector(char* to, const char* from, int valid) {
    if constexpr (PIECE == 16)
        cp_async_zfill<16>(to, from, valid > 0);
    else
        *reinterpret_cast<Vector*>(to) = load<PIECE>(from, valid);
}

// A thread's share of a tile's tokens, among COPIERS. Hopper's TMA cannot gather rows.
template <u32 COPIERS> struct TokenCopier {
    static constexpr bool USES_TMA = false;
    static constexpr u32 PASS = COPIERS / 8, PASSES = (BLOCK_TOKENS + PASS - 1) / PASS;
    u32 rows[PASSES], tokens;

    __device__ static u32 own() { return threadIdx.x % COPIERS / 8; }

    __device__ void start(const Arguments& given, const Tile& tile) {
        tokens = tile.tokens;
#pragma unroll
        for (u32 pass = 0; pass < PASSES; ++pass) {
            const u32 token = tile.first_token + min(own() + pass * PASS, tokens - 1);
            rows[pass] = GATHER ? given.rows_of_x[token] : token;
        }
    }

    // Lines past the last token keep whatever they held, and their sums are never stored.
    __device__ void copy(const Arguments& given, char* stage, u32 step) const {
        const u32 pitch = X_SIZE * u32(given.k), at = step * PLANES * LINE + threadIdx.x % 8 * 16;
        char* const first = stage + WEIGHTS_BYTES + swizzled(own(), threadIdx.x % 8);
#pragma unroll
        for (u32 pass = 0; pass < PASSES; ++pass)
#pragma unroll
            for (u32 plane = 0; plane < PLANES; ++plane)
                if (own() + pass * PASS < tokens)
                    copy_vector<X_ACCESS>(first + plane * PLANE_BYTES + pass * PASS * LINE,
                                          given.x + at + u64(rows[pass]) * pitch + plane * LINE,
                                          pitch - at - plane * LINE);
#pragma unroll
        for (u32 pass = 0; ROUNDED && pass < PASSES; ++pass)
            if (threadIdx.x % 8 == pass % 8 && own() + pass * PASS < tokens)
                cp_async_word(
                    token_scales_of(stage) + own() + pass * PASS,
                    reinterpret_cast<const char*>(given.x_scales + step * given.x_rows + rows[pass]), 4);
    }
};
