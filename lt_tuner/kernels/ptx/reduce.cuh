// Reductions over a warp's lanes and a block's threads.
#pragma once
#include "common.cuh"

// Adds up each of COUNT values over each run of LANES lanes, and hands every total to `keep(index, total)`
// once. Lanes swap halves of their values, so it takes about one shuffle for each.
template <int LANES, int COUNT, class Keep>
__device__ void lane_sums(const float (&values)[COUNT], Keep keep, int first = 0, bool keeps = true) {
    if constexpr (LANES == 1) {
#pragma unroll
        for (int at = 0; at < COUNT; ++at)
            if (keeps) keep(first + at, values[at]);
    } else {
        constexpr int HALF = COUNT / 2;
        const bool upper = threadIdx.x & LANES / 2;
        float halved[COUNT - HALF];
#pragma unroll
        for (int at = 0; at < COUNT - HALF; ++at) {
            const float low = values[at], high = values[at + HALF];
            halved[at] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, LANES / 2);
        }
        lane_sums<LANES / 2>(halved, keep, first + upper * HALF, keeps && (HALF || !upper));
    }
}

// Each lane's value joined with those of all lower lanes.
template <class Join> __device__ u32 warp_scan(u32 value, Join join) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 lower = __shfl_up_sync(WHOLE_WARP, value, distance);
        if (threadIdx.x % 32 >= distance) value = join(lower, value);
    }
    return value;
}

__device__ inline u32 half_warp_max(u32 value) {
    const bool upper = threadIdx.x & 16;
    const u32 below = __reduce_max_sync(WHOLE_WARP, upper ? 0 : value);
    const u32 above = __reduce_max_sync(WHOLE_WARP, upper ? value : 0);
    return upper ? above : below;
}

// All threads call it, and only once.
__device__ inline u32 block_max(u32 value) {
    __shared__ u32 of_warps[32];
    const u32 lane = threadIdx.x % 32;
    value = __reduce_max_sync(WHOLE_WARP, value);
    if (lane == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return __reduce_max_sync(WHOLE_WARP, lane < blockDim.x / 32 ? of_warps[lane] : 0);
}
