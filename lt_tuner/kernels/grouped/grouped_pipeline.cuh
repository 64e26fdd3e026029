// Brings a tile's steps through STAGES of shared memory. It follows grouped_operands.cuh, or its like.
//
// For each tile, the threads that multiply call `start`. For each step they call `acquire`, and then
// `release_last` once they have finished with the step before. `last_stage` is then theirs to write, each
// warpgroup in its own weights, until `finish`.
#pragma once
#include "mbarrier.cuh"

constexpr u32 CONSUMERS = 128 * GROUPS;

#if TMA
// One more warpgroup is the producer. It runs ahead into the next tile while the others store their results.
constexpr u32 THREADS = CONSUMERS + 128;

struct Pipeline {
    u32 place = 0, phase = 0;

    __device__ static u32 full_barrier(u32 at) {
        return shared_address(stages) + STAGES * STAGE_BYTES + 8 * at;
    }
    __device__ static u32 empty_barrier(u32 at) { return full_barrier(STAGES + at); }
    __device__ static u32 before(u32 at) { return (at ? at : STAGES) - 1; }

    __device__ static void set_up(const Arguments& given) {
        if (threadIdx.x < STAGES) {
            mbarrier_init<128 + 1>(full_barrier(threadIdx.x));
            mbarrier_init<(ROUNDED ? CONSUMERS : CONSUMERS / 32)>(empty_barrier(threadIdx.x));
            fence_proxy_async();
        }
        if (threadIdx.x == CONSUMERS) prefetch_tensor_map(given.weights_map);
        __syncthreads();
    }

    __device__ char* advance() {
        char* const stage = stages + place * STAGE_BYTES;
        if (++place == STAGES) place = 0, phase ^= 1;
        return stage;
    }

    __device__ void produce(const Arguments& given) {
        Scheduler scheduler = scheduler_of(given);
        TokenCopier<128> copier;
        for (Tile tile; scheduler.next(tile);) {
            copier.start(given, tile);
            const u64 policy = l2_policy(tile.has_whole_group);
#pragma unroll 1
            for (u32 step = first_step_of(given); step < first_step_of(given) + steps_of(given); ++step) {
                const u32 full = full_barrier(place);
                mbarrier_wait(empty_barrier(place), phase ^ 1);
                char* const stage = advance();
                if (threadIdx.x == CONSUMERS) {
                    mbarrier_arrive_expect_tx(full, WEIGHTS_BYTES);
#pragma unroll
                    for (u32 index = 0; index < GROUPS * TILES; ++index) {
                        const u32 row = first_row_of(given, tile, index);
                        tma_load(shared_address(stage) + index * TILE_BYTES, given.weights_map,
                                 K_MAJOR ? step * LINE : 2 * row, K_MAJOR ? row : step * DEPTH, tile.group,
                                 full, policy);
                    }
                }
                copier.copy(given, stage, step);
                cp_async_mbarrier_arrive(full);
            }
        }
        cp_async_wait_all();
    }

    __device__ void start(const Arguments&, const Tile&) const {}

    __device__ char* acquire(const Arguments&, u32) {
        mbarrier_wait(full_barrier(place), phase);
        if (!TokenCopier<128>::USES_TMA) fence_proxy_async();
        __syncwarp();
        return advance();
    }

    __device__ static void release(u32 at) {
        __syncwarp();
        if (ROUNDED || threadIdx.x % 32 == 0)
            mbarrier_arrive(empty_barrier(at));  // each lane has read scales
        __syncwarp();
    }

    __device__ void release_last(u32 step) const {
        if (step) release(before(before(place)));
    }

    __device__ char* last_stage() const { return stages + before(place) * STAGE_BYTES; }

    __device__ void finish() const {
        fence_proxy_async();  // TMA overwrites what the results went through
        release(before(place));
    }
};
#else
// For other cards, and for rows that TMA cannot address. All threads copy, and the barrier that shows one
// step to have arrived also frees the stage of the one before.
constexpr u32 THREADS = CONSUMERS;

struct Pipeline {
    TokenCopier<THREADS> copier;
    Tile tile;

    __device__ static void set_up(const Arguments&) {}

    __device__ void copy_weights(const Arguments& given, char* stage, u32 step) const {
        const u32 all_rows = u32(given.n) << bool(GATE), k = given.k, vector = threadIdx.x % 8;
        const u32 lines = K_MAJOR ? all_rows : k, pitch = (K_MAJOR ? k : all_rows) * W_SIZE;
        const char* const matrix = given.weights + u64(tile.group) * lines * pitch;
#pragma unroll(W_ACCESS == 16 ? 8 : 2)
        for (u32 first = 0; first < GROUPS * TILES * TILE_ROWS; first += THREADS / 8) {
            const u32 own = first + threadIdx.x / 8, row = first_row_of(given, tile, first / TILE_ROWS);
            const u32 line = (K_MAJOR ? row : step * DEPTH) + own % TILE_ROWS;
            const u32 at = (K_MAJOR ? step * LINE : 2 * row) + 16 * vector;
            copy_vector<W_ACCESS>(stage + swizzled(own, vector), matrix + u64(line) * pitch + at,
                                  line < lines ? pitch - at : 0);
        }
    }

    __device__ void fill(const Arguments& given, u32 step) const {
        if (step < steps_of(given)) {
            char* const stage = stages + step % STAGES * STAGE_BYTES;
            copy_weights(given, stage, step);
            copier.copy(given, stage, step);
        }
        cp_async_commit();
    }

    __device__ void start(const Arguments& given, const Tile& next) {
        tile = next;
        copier.start(given, tile);
#pragma unroll 1
        for (u32 step = 0; step < STAGES - 1; ++step) fill(given, step);
    }

    __device__ char* acquire(const Arguments& given, u32 step) const {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        fill(given, step + STAGES - 1);
        return stages + step % STAGES * STAGE_BYTES;
    }

    __device__ void release_last(u32) const {}
    __device__ char* last_stage() const { return stages; }
    __device__ void finish() const { __syncthreads(); }
};
#endif
