// planes_tiled's arguments, tiles and stages, under the names that grouped_pipeline.cuh uses.
//
// One operand gives the tensor cores' rows. TMA brings it as it is, and it is split in registers. The other
// gives their columns, and planes_stage has split it. With SWAPPED, the rows are b's columns. A batch of
// SIBLINGS shares its rows, and has columns and biases at separate addresses.
#pragma once
#include "cp_async.cuh"
#include "planes.cuh"

struct Arguments {
    TensorMap weights_map;  // of the rows
    const char* slots;
    const int *row_powers, *column_powers;
    float* out;
    const float *rows, *columns[4], *bias[4], *residual;  // as they were given
    Strides row_strides, column_strides;
    i64 m, n, k, batch;  // m counts rows, and n columns
    i64 out_pitch, out_batch;
    i64 padding[6];  // to the map's alignment
};

constexpr bool K_MAJOR = true, ROUNDED = false;
constexpr u32 GROUPS = 2, TILES = 1, LINE = 4 * DEPTH, TILE_ROWS = 64, BLOCK_ROWS = GROUPS * TILE_ROWS;
constexpr u32 TILE_BYTES = TILE_ROWS * LINE, WEIGHTS_BYTES = GROUPS * TILE_BYTES,
              STAGE_BYTES = WEIGHTS_BYTES + SLOT_BYTES;

extern __shared__ __align__(1024) char stages[];

struct Tile {
    u32 matrix, group;  // of the batch, and of the rows
    u32 first_row, first_column;
    u32 among_columns;     // of all matrices
    bool has_whole_group;  // so that no other tile reads its rows

    __device__ u32 sibling() const { return SIBLINGS ? matrix : 0; }
};

// Tiles go through bands of rows, so that a wave's operands stay in L2.
struct Scheduler {
    static constexpr u32 BAND = 16;
    const u32 batch, down, across;
    u32 index = blockIdx.x;

    __device__ bool next(Tile& tile) {
        const u32 matrix = index / (down * across), own = index % (down * across);
        const u32 above = own / (BAND * across) * BAND, height = min(down - above, BAND),
                  in_band = own - above * across;
        tile = {matrix,
                SIBLINGS ? 0 : matrix,
                (above + in_band % height) * BLOCK_ROWS,
                in_band / height * BLOCK_COLUMNS,
                matrix * across + in_band / height,
                across == 1 && !SIBLINGS};
        index += gridDim.x;
        return matrix < batch;
    }
};

__device__ inline Scheduler scheduler_of(const Arguments& given) {
    return {u32(given.batch), (u32(given.m) + BLOCK_ROWS - 1) / BLOCK_ROWS,
            (u32(given.n) + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS};
}

__device__ inline u32 first_step_of(const Arguments&) { return 0; }
__device__ inline u32 steps_of(const Arguments& given) { return (u32(given.k) + DEPTH - 1) / DEPTH; }

__device__ inline u32 first_row_of(const Arguments&, const Tile& tile, u32 index) {
    return tile.first_row + index * TILE_ROWS;
}

template <u32 COPIERS> struct TokenCopier {
    static constexpr bool USES_TMA = true;
    const char* slots;

    __device__ void start(const Arguments& given, const Tile& tile) {
        slots = given.slots + u64(tile.among_columns) * steps_of(given) * SLOT_BYTES;
    }

    // The thread's own arrival at the stage's barrier follows this.
    __device__ void copy(const Arguments&, char* stage, u32 step) const {
        if (threadIdx.x % COPIERS != 32) return;
        const u32 full =
            shared_address(stages) + STAGES * STAGE_BYTES + u32(stage - stages) / STAGE_BYTES * 8;
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(full), "n"(SLOT_BYTES) : "memory");
        cp_async_bulk_load(shared_address(stage) + WEIGHTS_BYTES, slots + u64(step) * SLOT_BYTES, SLOT_BYTES,
                           full);
    }
};
