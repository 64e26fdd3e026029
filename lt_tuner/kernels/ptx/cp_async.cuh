// Asynchronous copies between global and shared memory: cp.async, and from Hopper on, TMA's cp.async.bulk.
#pragma once
#include "common.cuh"

__device__ inline void cp_async(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

// Zeros arrive in place of what is not `present`, whose address is not read.
template <int BYTES> __device__ void cp_async_zfill(void* to, const char* from, bool present) {
#define CP_ASYNC(LEVEL)                                                                                    \
    asm volatile(                                                                                          \
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"                                                \
        "  cp.async." LEVEL ".shared.global.L2::128B [%0], [%1], %3, absent; }" ::"r"(shared_address(to)), \
        "l"(__cvta_generic_to_global(from)), "r"(u32(present)), "n"(BYTES)                                 \
        : "memory")
    if constexpr (BYTES == 16)
        CP_ASYNC("cg");
    else
        CP_ASYNC("ca");
}

// ptxas 12.8 to 13.5 emit an illegal instruction if they can split a warp-uniform term off the address of a
// copy that has a cache hint. They cannot see through a shuffle, in which the whole warp must take part.
__device__ inline u32 opaque_address(const void* shared) {
    return __shfl_sync(WHOLE_WARP, shared_address(shared), threadIdx.x);
}

// `cp_async_zfill<16>` for what is read only once. `to` must be an `opaque_address` plus a constant.
__device__ inline void cp_async_evict_first(u32 to, const char* from, bool present) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(to),
        "l"(__cvta_generic_to_global(from)), "r"(u32(present)), "l"(l2_policy(true))
        : "memory");
}

// The first `bytes` of an aligned word, with zeros after them.
__device__ inline void cp_async_word(void* to, const char* from, u32 bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
template <int PENDING> __device__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A CUtensorMap, as cuda/tensor_map.py makes it.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

#if __CUDA_ARCH__ >= 900
// Counts as one arrival, once this thread's earlier cp.async have landed.
__device__ inline void cp_async_mbarrier_arrive(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One box of a map with three dimensions, the innermost first. Zeros arrive for what lies outside.
__device__ inline void tma_load(u32 to, const TensorMap& map, u32 x, u32 y, u32 z, u32 barrier, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(policy)
        : "memory");
}

// Ordinary writes to shared memory need it before TMA or wgmma reads them.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void cp_async_bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];" ::"r"(to),
        "l"(__cvta_generic_to_global(from)), "r"(barrier), "r"(bytes)
        : "memory");
}

// Returns when the source has been read.
template <int BYTES> __device__ void cp_async_bulk_store(void* to, u32 from) {
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to),
        "r"(from), "n"(BYTES)
        : "memory");
}
#endif
