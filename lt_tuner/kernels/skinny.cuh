// The frame of every product with few tokens: a block owns a few rows of weights, and its warps share K.
// With `split` above 1, so do the blocks of a cluster. All sums are added in a fixed order.
//
// A Part has ROWS (of weights), TOKENS, DEPTH (of K in one step), and:
//   prefetch(at, length), for that much of K, shared out among the block's threads
//   load(at, ahead) -> Loaded, for the lane's step at K = at + ahead, where `ahead` is a constant
//   add(Loaded), tokens() that are real, spill(sums[TOKENS][ROWS]) and store(token, row, sum)
#pragma once
#include "common.cuh"

constexpr int MOST_SPLITS = 8;

// The first blocks prefetch their first turns while the kernel before is ending, when memory would be idle.
struct Schedule {
    i64 k, blocks_a_batch, split_bits, prefetching_blocks, prefetched_turns;
};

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

#if __CUDA_ARCH__ >= 900
__device__ inline void send(float* slot, u32 rank, float value) {
    asm volatile(
        "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "  st.shared::cluster.f32 [remote], %2; }" ::"r"(u32(__cvta_generic_to_shared(slot))),
        "r"(rank), "f"(value)
        : "memory");
}
#endif

template <int OUTPUTS> __device__ float warps_sum(const float* sums, int output) {
    float total = sums[output];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) total += sums[warp * OUTPUTS + output];
    return total;
}

template <class Part> __device__ void finish(const Part& part, const float* sums, u32 split_bits, u32 rank) {
    constexpr int OUTPUTS = Part::TOKENS * Part::ROWS;
    const u32 outputs = part.tokens() * Part::ROWS;
#if __CUDA_ARCH__ >= 900
    if (split_bits) {
        // Each block adds up a share of the outputs, which the others write into its shared memory.
        __shared__ float inbox[OUTPUTS + MOST_SPLITS];
        const u32 share_bits = 32 - __clz(outputs - 1 >> split_bits), share = 1 << share_bits;
        asm volatile("barrier.cluster.wait;" ::: "memory");
#pragma unroll 1
        for (u32 output = threadIdx.x; output < outputs; output += WARPS * 32)
            send(&inbox[rank * share + (output & share - 1)], output >> share_bits,
                 warps_sum<OUTPUTS>(sums, output));
        asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#pragma unroll 1
        for (u32 at = threadIdx.x; at < share && rank * share + at < outputs; at += WARPS * 32) {
            float total = inbox[at];
#pragma unroll
            for (u32 sender = 1; sender < MOST_SPLITS; ++sender)
                if (sender < 1 << split_bits) total += inbox[sender * share + at];
            const u32 output = rank * share + at;
            part.store(output / Part::ROWS, output % Part::ROWS, total);
        }
        return;
    }
#endif
#pragma unroll 1
    for (u32 output = threadIdx.x; output < outputs; output += WARPS * 32)
        part.store(output / Part::ROWS, output % Part::ROWS, warps_sum<OUTPUTS>(sums, output));
}

template <class Part, class Arguments> __device__ void skinny_product(const Arguments& arguments) {
    const Schedule& schedule = arguments.schedule;
    const u32 split_bits = schedule.split_bits, block = blockIdx.x >> split_bits,
              rank = blockIdx.x - (block << split_bits);
    const u32 warp = threadIdx.x / 32, blocks_a_batch = schedule.blocks_a_batch;
    Part part(arguments, block / blocks_a_batch, block % blocks_a_batch);
    constexpr int TURN = UNROLL * Part::DEPTH;
    const u32 k = schedule.k, first = (rank * WARPS + warp) * TURN, stride = WARPS * TURN << split_bits;

#if __CUDA_ARCH__ >= 900
    // A block's shared memory may be written only once it has started, which the first barrier tells.
    if (split_bits) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    const u32 prefetched =
        blockIdx.x < schedule.prefetching_blocks ? min(i64(k), schedule.prefetched_turns * stride) : 0;
#pragma unroll 1
    for (u32 at = rank * WARPS * TURN; at < prefetched; at += stride)
        part.prefetch(at, min(k - at, WARPS * TURN));
#endif
    await_inputs();
    if (!LATE) let_next_kernel_start();

    // Each turn ends with the next one's loads. Within a turn, ptxas would move each load down to its use.
    typename Part::Loaded loaded[UNROLL];
    const auto load_turn = [&](u32 at) {
#pragma unroll
        for (int step = 0; step < UNROLL; ++step) loaded[step] = part.load(at, step * Part::DEPTH);
    };
    load_turn(first);
#pragma unroll 1
    for (u32 next = first + stride; next - stride < k; next += stride) {
        if (LATE && next >= k) let_next_kernel_start();
#pragma unroll
        for (int step = 0; step < UNROLL; ++step) part.add(loaded[step]);
        load_turn(next);
    }

    __shared__ __align__(16) float sums[WARPS][Part::TOKENS][Part::ROWS];
    part.spill(sums[warp]);
    __syncthreads();
    finish(part, &sums[0][0][0], split_bits, rank);
}
