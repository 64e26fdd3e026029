// out = activation(x @ weights + bias), where each group of x's rows has weights of its own. With a GATE, the
// weights are two matrices, one above the other, and out = gate(x @ first) * (x @ second).
//
// The weights are the tensor cores' rows and the tokens their columns, so a tile can be as narrow as its
// group. With ZERO_REST, rows past the last group are zeroed. WHOLE says that n is a multiple of 8. BIASED is
// 1 for one bias, and 2 for one in each group.
#include "grouped_mma.cuh"
#include "grouped_pipeline.cuh"

// A row of weights that exists, for one that may not.
__device__ inline u32 within(const Arguments& given, u32 row) {
    return min(row, (u32(given.n) << bool(GATE)) - 1);
}

__device__ inline float scale_of(const Arguments& given, const Tile& tile, u32 row, u32 step) {
    return given.grid.load(given.scales + tile.group * given.stride_scales, within(given, row), step);
}

// wgmma's width is part of the instruction, so there is a loop for each.
template <int WIDTH>
__device__ void main_loop(Sums& acc, Pipeline& pipeline, const Arguments& given, const Tile& tile,
                          u32 warpgroup) {
    // Long loops come in fewer widths, or ptxas would run out of registers for them.
    constexpr int NARROWER = TMA && !DECODES ? WIDTH - 16 : WIDTH / 32 * 16;
    if constexpr (NARROWER > 0)
        if (tile.tokens <= NARROWER) return main_loop<NARROWER>(acc, pipeline, given, tile, warpgroup);
    const auto scale_at = [&](int at, u32 step) {  // a tile lies within one block of them
        return BLOCKWISE ? scale_of(given, tile, first_row_of(given, tile, warpgroup * TILES + at), step) : 1;
    };
    float scales[TILES];
#pragma unroll
    for (int at = 0; ROUNDED && at < TILES; ++at) scales[at] = scale_at(at, 0);
#pragma unroll 1
    for (u32 step = 0; step < steps_of(given); ++step) {
        const char* const stage = pipeline.acquire(given, step);
        if (BLOCKWISE || ROUNDED) pipeline.release_last(step);
#if ROUNDED
        multiply_rounded<WIDTH>(acc, stage + warpgroup * TILES * TILE_BYTES, stage + WEIGHTS_BYTES,
                                token_scales_of(stage), scales,
                                [&](int at) { return scale_at(at, min(step + 1, steps_of(given) - 1)); });
        continue;
#endif
        Sums of_step = {};
#pragma unroll
        for (int at = 0; at < TILES; ++at) scales[at] = scale_at(at, step);
        multiply<WIDTH>(BLOCKWISE ? of_step : acc, stage + warpgroup * TILES * TILE_BYTES,
                        stage + WEIGHTS_BYTES);
        if constexpr (BLOCKWISE) {
            wait_for_products<WIDTH>(of_step);
#pragma unroll
            for (int at = 0; at < TILES; ++at)
#pragma unroll
                for (int own = 0; own < WIDTH / 2; ++own) acc[at][own] += of_step[at][own] * scales[at];
        } else {
            pipeline.release_last(step);
        }
    }
    wait_for_products<WIDTH>(acc);
}

__device__ inline void warpgroup_sync(u32 warpgroup) {
    if (TMA)
        asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
    else
        __syncthreads();
}

// From RESULTS tiles whose lines are tokens. A warp writes neighbouring bytes however a row is aligned.
__device__ inline void write_out(const Arguments& given, const char* tiles, u32 first_token, u32 tokens,
                                 u32 first_column) {
    constexpr u32 WIDTH = WHOLE ? 8 : 1, LANES = RESULTS * TILE_ROWS / WIDTH;
    using Piece = Pack<HALF, WIDTH>;
    const u32 column = threadIdx.x % LANES * WIDTH, n = given.n;
    if (first_column + column >= n) return;
    const char* const from = tiles + column / TILE_ROWS * TILE_BYTES + column % 8 * 2;
    HALF* const to = given.out + u64(first_token) * n + first_column + column;
#pragma unroll(WHOLE ? 2 : 8)
    for (u32 token = threadIdx.x % 128 / LANES; token < tokens; token += 128 / LANES)
        *reinterpret_cast<Piece*>(to + u64(token) * n) =
            *reinterpret_cast<const Piece*>(from + swizzled(token, column % TILE_ROWS / 8));
}

// A lane has few columns of many tokens, so the results are turned in shared memory, 64 tokens at a time.
__device__ inline void store(const Sums& acc, const Arguments& given, const Tile& tile, u32 warpgroup,
                             char* tiles) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    float scales[TILES][2], biases[TILES][2];
#pragma unroll
    for (int at = 0; at < 2 * TILES; ++at) {
        const u32 row =
            first_row_of(given, tile, warpgroup * TILES + at / 2) + 16 * warp + at % 2 * 8 + lane / 4;
        scales[at / 2][at % 2] = (DECODES || ROUNDED) && !BLOCKWISE ? scale_of(given, tile, row, 0) : 1;
        biases[at / 2][at % 2] =
            BIASED
                ? widen(given.bias[(BIASED > 1) * (tile.group * given.n << bool(GATE)) + within(given, row)])
                : -0.0f;
    }
#pragma unroll
    for (u32 first = 0; first < BLOCK_TOKENS; first += TILE_ROWS) {
        if (first >= tile.tokens) break;
        warpgroup_sync(warpgroup);
#pragma unroll
        for (u32 own = first / 2; own < min(first + TILE_ROWS, BLOCK_TOKENS) / 2; ++own) {
            if (own % 8 == 0 && 2 * own >= tile.tokens) break;
            const u32 half = own / 2 % 2;
            char* const to = tiles + (own / 4 * 8 - first) * LINE +
                             swizzled(lane % 4 * 2 + own % 2, 2 * warp + half) + lane / 4 * 2;
            const auto product = [&](int at) { return acc[at][own] * scales[at][half] + biases[at][half]; };
#pragma unroll
            for (int at = 0; at < RESULTS; ++at)
                *reinterpret_cast<HALF*>(to + at * TILE_BYTES) =
                    narrow<HALF>(GATE ? gated(Gate(GATE), product(0), product(TILES - 1), given.swiglu)
                                      : activate(product(at), Activation(ACTIVATION)));
        }
        warpgroup_sync(warpgroup);
        write_out(given, tiles, tile.first_token + first, min(tile.tokens - first, TILE_ROWS),
                  tile.first_column + warpgroup * RESULTS * TILE_ROWS);
    }
}

#if SPLIT > 1
// Each block of the cluster adds up the sums of some of the tokens, in a fixed order.
__device__ inline void reduce_and_store(const Sums& acc, const Arguments& given, const Tile& tile) {
    // The padding keeps the tokens that a warp writes at once in different banks.
    auto& sums = reinterpret_cast<float (&)[BLOCK_TOKENS][COLUMNS + 4]>(stages);
    static_assert(sizeof(sums) <= STAGES * STAGE_BYTES);
    asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory");
#pragma unroll
    for (int own = 0; own < TILES * ACC_COUNT; ++own) {
        const u32 at = own % ACC_COUNT, first = (threadIdx.x / 128 * TILES + own / ACC_COUNT) * TILE_ROWS;
        sums[at / 4 * 8 + at % 2 + threadIdx.x % 4 * 2][first + threadIdx.x / 32 % 4 * 16 + at / 2 % 2 * 8 +
                                                        threadIdx.x % 32 / 4] = acc[own / ACC_COUNT][at];
    }
    cluster_arrive();
    using Four = Pack<HALF, 4>;
    constexpr u32 FOURS = COLUMNS / 4, APART = CONSUMERS / FOURS * SPLIT;
    const u32 own_column = threadIdx.x % FOURS * 4, column = tile.first_column + own_column;
    const Four biases =
        BIASED && column < given.n ? *reinterpret_cast<const Four*>(given.bias + column) : Four{};
    cluster_wait();
#pragma unroll
    for (u32 first = 0; first < BLOCK_TOKENS; first += APART) {
        const u32 token = first + threadIdx.x / FOURS * SPLIT + blockIdx.x % SPLIT;
        const bool exists = token < tile.tokens && column < given.n;
        const Pack<float, 4> total = sum_in_cluster<SPLIT>(&sums[token][own_column], exists);
        Four results;
#pragma unroll
        for (int at = 0; at < 4; ++at)
            results.at[at] =
                narrow<HALF>(activate(total.at[at] + widen(biases.at[at]), Activation(ACTIVATION)));
        if (exists)
            *reinterpret_cast<Four*>(given.out + (tile.first_token + token) * given.n + column) = results;
    }
    // A block's shared memory lasts only as long as the block.
    cluster_arrive_relaxed(), cluster_wait();
}
#endif

__device__ inline void consume(const Arguments& given, u32 warpgroup) {
    Pipeline pipeline;
    Scheduler scheduler = scheduler_of(given);
    for (Tile tile; scheduler.next(tile);) {
        Sums acc = {};
        pipeline.start(given, tile);
        main_loop<BLOCK_TOKENS>(acc, pipeline, given, tile, warpgroup);
#if SPLIT > 1
        return reduce_and_store(acc, given, tile);
#endif
        store(acc, given, tile, warpgroup, pipeline.last_stage() + warpgroup * TILES * TILE_BYTES);
        pipeline.finish();
    }
    using Piece = Pack<HALF, WHOLE ? 8 : 1>;
    const u64 pieces = given.n * sizeof(HALF) / sizeof(Piece);
    for (u64 at = scheduler.first_token * pieces + blockIdx.x * CONSUMERS + threadIdx.x;
         ZERO_REST && at < given.m * pieces; at += gridDim.x * CONSUMERS)
        reinterpret_cast<Piece*>(given.out)[at] = {};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    grouped_tiled(const __grid_constant__ Arguments given) {
    const u32 warpgroup =
        __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);  // which the compiler knows to be uniform
    Pipeline::set_up(given);
    pdl_wait(), pdl_launch_dependents();
#if TMA
    // Three warpgroups start with 168 registers a thread, too few for the largest tiles.
    constexpr bool TRADES = GROUPS == 2 && (DECODES || ROUNDED || TILES * ACC_COUNT > 112);
    if (warpgroup == GROUPS) {
        if constexpr (TRADES) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        Pipeline().produce(given);
    } else {
        if constexpr (TRADES) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        consume(given, warpgroup);
    }
#else
    consume(given, warpgroup);
#endif
}
