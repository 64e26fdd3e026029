// Hopper's barriers: mbarrier, at an address in shared memory, and a cluster's own.
#pragma once
#include "common.cuh"

#if __CUDA_ARCH__ >= 900
template <int ARRIVALS> __device__ void mbarrier_init(u32 barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "n"(ARRIVALS) : "memory");
}

__device__ inline void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

__device__ inline void mbarrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

__device__ inline void cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__device__ inline void cluster_sync() {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// Reads the same place in the shared memory of the cluster's block `rank`, or with no CLUSTER its own. The
// result is undefined unless it is `wanted`.
template <bool CLUSTER> __device__ Pack<float, 4> load_in_cluster(const float* slot, u32 rank, bool wanted) {
    Pack<float, 4> four;
    u32 address = shared_address(slot);
#define LOAD_FOUR(SPACE)                                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld." SPACE ".v4.f32 {%0, %1, %2, %3}, [%4]; }" \
                 : "=f"(four.at[0]), "=f"(four.at[1]), "=f"(four.at[2]), "=f"(four.at[3])                 \
                 : "r"(address), "r"(u32(wanted)))
    if constexpr (CLUSTER) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
        LOAD_FOUR("shared::cluster");
    } else {
        LOAD_FOUR("shared");
    }
    return four;
}

// The sum of that place in the cluster's BLOCKS, in the order of their ranks.
template <u32 BLOCKS> __device__ Pack<float, 4> sum_in_cluster(const float* slot, bool wanted) {
    Pack<float, 4> total;
#pragma unroll
    for (u32 rank = 0; rank < BLOCKS; ++rank) {
        const Pack<float, 4> part = load_in_cluster<(BLOCKS > 1)>(slot, rank, wanted);
#pragma unroll
        for (int at = 0; at < 4; ++at) total.at[at] = rank ? total.at[at] + part.at[at] : part.at[at];
    }
    return total;
}

// Writes to the same place in the shared memory of the cluster's block `rank`.
template <int WIDTH>
__device__ void store_in_cluster(void* slot, u32 rank, const Pack<float, WIDTH>& values) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(slot)), "r"(rank));
    if constexpr (WIDTH == 4)
        asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(remote), "f"(values.at[0]),
                     "f"(values.at[1]), "f"(values.at[2]), "f"(values.at[3])
                     : "memory");
    else
        asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(remote), "f"(values.at[0]) : "memory");
}
#endif
