// Adds up the sums of a block's warps, and of a cluster's blocks, in a fixed order and four columns at a
// time.
#pragma once
#include "skinny.cuh"

using Four = Pack<float, 4>;
constexpr u32 FOURS = BLOCK_ROWS / 4;  // of a token

// The padding keeps the tokens that a warp writes at once in different banks.
using WarpSums = Four[BLOCK_TOKENS][FOURS + 1];

__device__ inline void add(Four& total, const Four other) {
#pragma unroll
    for (int at = 0; at < 4; ++at) total.at[at] += other.at[at];
}

#if __CUDA_ARCH__ >= 900
__device__ inline void send(Four* slot, u32 rank, const Four& sums) {
    asm volatile(
        "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "  st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5}; }" ::"r"(
            u32(__cvta_generic_to_shared(slot))),
        "r"(rank), "f"(sums.at[0]), "f"(sums.at[1]), "f"(sums.at[2]), "f"(sums.at[3])
        : "memory");
}
#endif

// Hands each total to `store(token, first row, Four)` once. A cluster's blocks have arrived at its barrier.
template <class Store>
__device__ void add_up(const WarpSums (&sums)[WARPS], u32 tokens, u32 split_bits, u32 rank, Store store) {
    const u32 fours = tokens * FOURS;
    const auto of_warps = [&](u32 four) {
        Four total = sums[0][four / FOURS][four % FOURS];
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) add(total, sums[warp][four / FOURS][four % FOURS]);
        return total;
    };
#if __CUDA_ARCH__ >= 900
    if (split_bits) {
        // The blocks take the fours in turn, and the others write theirs into its shared memory.
        __shared__ Four inbox[BLOCK_TOKENS * FOURS + MOST_SPLITS];
        const u32 split = 1 << split_bits, share = fours + split - 1 >> split_bits;
        asm volatile("barrier.cluster.wait;" ::: "memory");
#pragma unroll 1
        for (u32 four = threadIdx.x; four < fours; four += WARPS * 32)
            send(&inbox[rank * share + (four >> split_bits)], four & split - 1, of_warps(four));
        asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#pragma unroll 1
        for (u32 four = (threadIdx.x << split_bits) + rank; four < fours; four += WARPS * 32 << split_bits) {
            Four total = inbox[four >> split_bits];
#pragma unroll
            for (u32 sender = 1; sender < MOST_SPLITS; ++sender)
                if (sender < split) add(total, inbox[sender * share + (four >> split_bits)]);
            store(four / FOURS, four % FOURS * 4, total);
        }
        return;
    }
#endif
#pragma unroll 1
    for (u32 four = threadIdx.x; four < fours; four += WARPS * 32)
        store(four / FOURS, four % FOURS * 4, of_warps(four));
}
