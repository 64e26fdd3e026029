// Brings a block's staged steps of x through STAGES slots of shared memory. For each step in turn, every
// thread calls `acquire`, then `release_last` once it has finished with the step before, and then `refill`.
#pragma once
#include "four_bit.cuh"

constexpr u32 THREADS = 128 * GROUPS, PLANE_BYTES = BLOCK_TOKENS * 128, SLOT_BYTES = 2 * PLANE_BYTES;

// The swizzle is a function of the address, and repeats each 1,024 bytes.
extern __shared__ __align__(1024) char slots[];

#if __CUDA_ARCH__ == 900
// The copy engine fills the slots. A warp set aside to drive it would cost the others a third of their
// registers.
struct Ring {
    const char* const source;
    const u32 steps, first_slot = __cvta_generic_to_shared(slots);

    __device__ u32 filled(u32 step) const { return first_slot + STAGES * SLOT_BYTES + step % STAGES * 8; }
    __device__ u32 emptied(u32 step) const { return filled(step) + STAGES * 8; }
    __device__ u32 slot(u32 step) const { return first_slot + step % STAGES * SLOT_BYTES; }

    __device__ Ring(const char* first_step, u32 count) : source(first_step), steps(count) {
        if (threadIdx.x < STAGES) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(filled(threadIdx.x)) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(emptied(threadIdx.x)),
                         "n"(THREADS / 32)
                         : "memory");
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
        __syncthreads();
    }

    __device__ static void await(u32 barrier, u32 step) {
        asm volatile(
            "{ .reg .pred done;\n"
            "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
            "  @!done bra again; }" ::"r"(barrier),
            "r"(step / STAGES % 2)
            : "memory");
    }

    __device__ void fill(u32 step) const {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];" ::"r"(
                slot(step)),
            "l"(__cvta_generic_to_global(source + u64(step) * SLOT_BYTES)), "r"(filled(step)), "n"(SLOT_BYTES)
            : "memory");
    }

    __device__ void start() const {
        for (u32 step = 0; threadIdx.x == 0 && step < min(steps, STAGES); ++step) fill(step);
    }

    __device__ u32 acquire(u32 step) const {
        await(filled(step), step);
        __syncwarp();
        return slot(step);
    }

    __device__ void release_last(u32 step) const {
        if (step && threadIdx.x % 32 == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(emptied(step - 1)) : "memory");
        __syncwarp();
    }

    __device__ void refill(u32 step) const {
        if (step && step - 1 + STAGES < steps && threadIdx.x == 0) {
            await(emptied(step - 1), step - 1);
            fill(step - 1 + STAGES);
        }
        __syncwarp();
    }
};
#else
// All threads copy, and the barrier that shows one step to have arrived also frees the slot of the one
// before.
struct Ring {
    const char* const source;
    const u32 steps, first_slot = __cvta_generic_to_shared(slots);

    __device__ Ring(const char* first_step, u32 count) : source(first_step), steps(count) {}

    __device__ u32 slot(u32 step) const { return first_slot + step % STAGES * SLOT_BYTES; }

    __device__ void fill(u32 step) const {
        const u64 from = __cvta_generic_to_global(source + u64(step) * SLOT_BYTES);
#pragma unroll
        for (u32 turn = 0; turn < SLOT_BYTES; turn += 16 * THREADS)
            if (const u32 at = turn + 16 * threadIdx.x; step < steps && at < SLOT_BYTES)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(slot(step) + at),
                             "l"(from + at)
                             : "memory");
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    __device__ void start() const {
        for (u32 step = 0; step < STAGES - 1; ++step) fill(step);
    }

    __device__ u32 acquire(u32 step) const {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fill(step + STAGES - 1);
        return slot(step);
    }

    __device__ void release_last(u32) const {}
    __device__ void refill(u32) const {}
};
#endif
