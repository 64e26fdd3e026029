// The two halves of quantised_tiled's main loop: with TMA and wgmma on Hopper, and with cp.async and mma.sync
// elsewhere. quantised_wide has its own ring, and shares the rest.
//
// A Ring brings a block's staged steps of x through STAGES slots of shared memory. For each step in turn,
// every thread calls `acquire`, then `release_last` once it has finished with the step before, and then
// `refill`.
//
// `multiply` takes one word of each of a warp's TILES of 16 rows, from `decoded(2 * tile)` and
// `decoded(2 * tile + 1)`, and as many of a slot's tokens as `acc` has room for. When it returns, the word
// before is finished with. `acc` may be read after `wait_for_products`.
#pragma once
#include "cp_async.cuh"
#include "decoders.cuh"
#include "mbarrier.cuh"
#include "mma.cuh"
#include "routing.cuh"
#include "wgmma.cuh"

// mma.sync is the faster for the few tokens that most experts have.
#define NO_WGMMA (__CUDA_ARCH__ != 900 || (TOP && BLOCK_TOKENS == 16))

constexpr int ACC_COUNT = BLOCK_TOKENS / 2;
constexpr u32 THREADS = 128 * GROUPS, PLANE_BYTES = BLOCK_TOKENS * 128, SLOT_BYTES = 2 * PLANE_BYTES;

// The swizzle is a function of the address, and repeats each 1,024 bytes.
extern __shared__ __align__(1024) char slots[];

// Which tile of tokens and of columns a block has. Blocks that run together share a band of a few tiles of
// tokens, which then stays in L2.
struct TilePlace {
    static constexpr u32 BAND = 8;
    u32 tokens, column;

    __device__ TilePlace(u32 index, u32 down, u32 across) {
        const u32 above = index / across / BAND * BAND;
        const u32 in_band = index - above * across, height = min(down - above, u32(BAND));
        tokens = above + in_band % height, column = in_band / height;
    }
};

// A block's staged x. A step is one range of memory, except that experts' tiles share their planes.
struct Staged {
    const char* first;
    u32 plane_pitch = PLANE_BYTES, plane_bytes = PLANE_BYTES;

    __device__ const char* plane(u32 step, u32 index) const {
        return first + (u64(step) * 2 + index) * plane_pitch;
    }
};

#if __CUDA_ARCH__ == 900
// TMA fills the slots. A warp set aside to drive it would cost the others a third of their
// registers.
struct Ring {
    const Staged source;
    const u32 steps, first_slot = shared_address(slots);

    __device__ u32 full_barrier(u32 step) const {
        return first_slot + STAGES * SLOT_BYTES + step % STAGES * 8;
    }
    __device__ u32 empty_barrier(u32 step) const { return full_barrier(step) + STAGES * 8; }
    __device__ u32 slot(u32 step) const { return first_slot + step % STAGES * SLOT_BYTES; }

    __device__ Ring(const Staged& x, u32 count) : source(x), steps(count) {
        if (threadIdx.x < STAGES) {
            mbarrier_init<1>(full_barrier(threadIdx.x));
            mbarrier_init<NO_WGMMA ? THREADS : THREADS / 32>(empty_barrier(threadIdx.x));
            fence_proxy_async();
        }
        __syncthreads();
    }

    __device__ void fill(u32 step) const {
        mbarrier_arrive_expect_tx(full_barrier(step), 2 * source.plane_bytes);
        cp_async_bulk_load(slot(step), source.plane(step, 0), source.plane_bytes * (TOP ? 1 : 2),
                           full_barrier(step));
        if (TOP)
            cp_async_bulk_load(slot(step) + PLANE_BYTES, source.plane(step, 1), source.plane_bytes,
                               full_barrier(step));
    }

    __device__ void start() const {
        for (u32 step = 0; threadIdx.x == 0 && step < min(steps, STAGES); ++step) fill(step);
    }

    __device__ u32 acquire(u32 step) const {
        mbarrier_wait(full_barrier(step), step / STAGES % 2);
        __syncwarp();
        return slot(step);
    }

    __device__ void release_last(u32 step) const {
        if (step && (NO_WGMMA || threadIdx.x % 32 == 0)) mbarrier_arrive(empty_barrier(step - 1));
        __syncwarp();
    }

    __device__ void refill(u32 step) const {
        if (step && step - 1 + STAGES < steps && threadIdx.x == 0) {
            mbarrier_wait(empty_barrier(step - 1), (step - 1) / STAGES % 2);
            fill(step - 1 + STAGES);
        }
        __syncwarp();
    }
};
#else
// All threads copy, and the barrier that shows one step to have arrived also frees the slot of the one
// before.
struct Ring {
    const Staged source;
    const u32 steps, first_slot = shared_address(slots);

    __device__ Ring(const Staged& x, u32 count) : source(x), steps(count) {}

    __device__ u32 slot(u32 step) const { return first_slot + step % STAGES * SLOT_BYTES; }

    __device__ void fill(u32 step) const {
#pragma unroll
        for (u32 turn = 0; turn < SLOT_BYTES; turn += 16 * THREADS)
            if (const u32 at = turn + 16 * threadIdx.x; step < steps && at < SLOT_BYTES) {
                const u32 plane = TOP && at >= PLANE_BYTES, within = at - plane * PLANE_BYTES;
                if (!TOP || within < source.plane_bytes)
                    cp_async(slot(step) + at, source.plane(step, plane) + within);
            }
        cp_async_commit();
    }

    __device__ void start() const {
        for (u32 step = 0; step < STAGES - 1; ++step) fill(step);
    }

    __device__ u32 acquire(u32 step) const {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        fill(step + STAGES - 1);
        return slot(step);
    }

    __device__ void release_last(u32) const {}
    __device__ void refill(u32) const {}
};
#endif

#if !NO_WGMMA
__device__ inline u32 word_offset(int word) { return word / 2 * PLANE_BYTES + word % 2 * 64; }

template <int COUNT, class Decoded>
__device__ void multiply_at(float (&acc)[TILES][COUNT], Decoded decoded, u64 descriptor) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        Vector upper = decoded(2 * tile), lower = decoded(2 * tile + 1);
        fence_registers(upper), fence_registers(lower), fence_registers(acc[tile]);
        wgmma_fence();
        wgmma<HALF>(acc[tile], upper.at[0], lower.at[0], upper.at[1], lower.at[1], descriptor);
        wgmma<HALF>(acc[tile], upper.at[2], lower.at[2], upper.at[3], lower.at[3], descriptor + 2);
        wgmma_commit();
        wgmma_wait<1>();  // this pair runs while the next is decoded
    }
}

template <int COUNT, class Decoded>
__device__ void multiply(float (&acc)[TILES][COUNT], Decoded decoded, u32 slot, int word) {
    multiply_at(acc, decoded, wgmma_descriptor(slot, word_offset(word)));
}

template <int COUNT> __device__ void wait_for_products(float (&acc)[TILES][COUNT]) {
    wgmma_wait<0>();
#pragma unroll
    for (auto& tile : acc) fence_registers(tile);
}
#else
template <int COUNT, class Decoded>
__device__ void multiply(float (&acc)[TILES][COUNT], Decoded decoded, u32 slot, int word) {
    Vector rows[2 * TILES];
#pragma unroll
    for (int index = 0; index < 2 * TILES; ++index) rows[index] = decoded(index);
    const u32 token = threadIdx.x % 8, vector = word % 2 * 4 + threadIdx.x / 8 % 4;
    const u32 first = slot + word / 2 * PLANE_BYTES + token * 128 + (vector ^ token) * 16;
#pragma unroll
    for (int eight = 0; eight < COUNT / 4; ++eight) {
        const Vector x = ldmatrix_x4(first + 1024 * eight);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
            mma_sync<HALF>(&acc[tile][4 * eight], rows[2 * tile], rows[2 * tile + 1], x);
    }
}

template <int COUNT> __device__ void wait_for_products(float (&)[TILES][COUNT]) {}
#endif
