// The frame of every product with few tokens: a block owns a few rows of weights, and its warps share K.
// With `split` above 1, so do the blocks of a cluster (split-K), except among experts. All sums are added in
// a fixed order.
#pragma once
#include "fusion.cuh"
#include "mbarrier.cuh"
#include "reduce.cuh"

constexpr int MOST_SPLITS = 8;

// The first blocks prefetch their first turns while the kernel before is ending, when memory would be idle.
struct Schedule {
    i64 k, blocks_a_batch, split_bits, prefetching_blocks, prefetched_turns;
};

// A warp's share of K, among those of its side: a turn of STEPS steps of DEPTH, from `first` on and then
// every `stride`.
template <u32 DEPTH, u32 STEPS> struct Slice {
    static constexpr u32 TURN = DEPTH * STEPS;
    const Schedule& schedule;
    const u32 split_bits = schedule.split_bits, cluster = blockIdx.x >> split_bits,
              rank = blockIdx.x - (cluster << split_bits);
    const u32 batch = cluster / u32(schedule.blocks_a_batch), block = cluster % u32(schedule.blocks_a_batch);
    const u32 warp = threadIdx.x / 32, k = schedule.k,
              first = (rank * SIDE_WARPS + (SIDES > 1 ? warp % SIDE_WARPS : warp)) * TURN,
              stride = SIDE_WARPS * TURN << split_bits;

    // Returns when the inputs may be read. All threads call `prefetch(at, length)` for each stretch of K.
    template <class Prefetch> __device__ void start(Prefetch prefetch) const {
#if __CUDA_ARCH__ >= 900
        // A block's shared memory may be written only once it has started, which the first barrier tells.
        if (split_bits) cluster_arrive_relaxed();
        const u32 prefetched = blockIdx.x < schedule.prefetching_blocks
                                   ? min(i64(k), schedule.prefetched_turns * (UNROLL / STEPS) * stride)
                                   : 0;
#pragma unroll 1
        for (u32 at = rank * SIDE_WARPS * TURN; at < prefetched; at += stride)
            prefetch(at, min(k - at, SIDE_WARPS * TURN));
#endif
        pdl_wait();
        if (!LATE) pdl_launch_dependents();
    }
};

__device__ inline void add(float& total, float other) { total += other; }
template <class T, int WIDTH> __device__ void add(Pack<T, WIDTH>& total, const Pack<T, WIDTH> other) {
#pragma unroll
    for (int at = 0; at < WIDTH; ++at) add(total.at[at], other.at[at]);
}

// Each token's sum of squares of x, of which every thread needs the total. It lives in shared memory.
template <int TOKENS> struct Squares {
    float of_warps[WARPS][TOKENS], of_blocks[MOST_SPLITS][TOKENS];

    __device__ float of_block(u32 token) const {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < SIDE_WARPS; ++warp) total += of_warps[warp][token];
        return total;
    }

    __device__ void send_to_cluster(u32 rank, u32 split) {
#if __CUDA_ARCH__ >= 900
        for (u32 at = threadIdx.x; at < split * TOKENS; at += WARPS * 32)
            store_in_cluster<1>(&of_blocks[rank][at % TOKENS], at / TOKENS, {of_block(at % TOKENS)});
#endif
    }

    __device__ float total(u32 token, u32 split) const {
        if (split == 1) return of_block(token);
        float total = 0;
#pragma unroll
        for (u32 rank = 0; rank < MOST_SPLITS; ++rank)
            if (rank < split) total += of_blocks[rank][token];
        return total;
    }
};

// Adds up the warps' `sums`, and then those of a cluster's blocks, WIDTH columns at a time. Of each token,
// the first COUNT packs are real. The totals of all sides go to `store(token, first row, totals)` once.
template <u32 COUNT, int WIDTH, int TOKENS, int PITCH, class Slice, class Store>
__device__ void reduce_split_k(const Pack<float, WIDTH> (&sums)[WARPS][TOKENS][PITCH], u32 tokens,
                               const Slice& slice, Store store, Squares<TOKENS>* squares = nullptr) {
    using Sum = Pack<Pack<float, WIDTH>, SIDES>;
    const u32 packs = tokens * COUNT;
    const auto of_warps = [&](u32 pack) {
        const u32 at = PITCH == COUNT ? pack : pack / COUNT * PITCH + pack % COUNT;
        Sum total;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) {
            if (warp % SIDE_WARPS == 0)
                total.at[warp / SIDE_WARPS] = (&sums[warp][0][0])[at];
            else
                add(total.at[warp / SIDE_WARPS], (&sums[warp][0][0])[at]);
        }
        return total;
    };
#if __CUDA_ARCH__ >= 900
    if (const u32 split_bits = slice.split_bits, rank = slice.rank; !TOP && split_bits) {
        // The blocks take runs of packs in turn, and the others write theirs into its shared memory.
        constexpr u32 RUN = WIDTH == 1 ? 32 : 1;  // so that a warp's narrow stores go to one place
        __shared__ Sum inbox[TOKENS * COUNT + MOST_SPLITS * RUN];
        const u32 split = 1 << split_bits, share = (packs + split * RUN - 1 >> split_bits) / RUN * RUN;
        const auto place = [&](u32 pack) { return (pack / RUN >> split_bits) * RUN + pack % RUN; };
        cluster_wait();
        if (squares) squares->send_to_cluster(rank, split);
#pragma unroll 1
        for (u32 pack = threadIdx.x; pack < packs; pack += WARPS * 32) {
            Sum& slot = inbox[rank * share + place(pack)];
            const Sum total = of_warps(pack);
#pragma unroll
            for (int side = 0; side < SIDES; ++side)
                store_in_cluster(&slot.at[side], pack / RUN & split - 1, total.at[side]);
        }
        cluster_sync();
#pragma unroll 1
        for (u32 pack = ((threadIdx.x / RUN << split_bits) + rank) * RUN + threadIdx.x % RUN; pack < packs;
             pack += WARPS * 32 << split_bits) {
            Sum total = inbox[place(pack)];
#pragma unroll
            for (u32 sender = 1; sender < MOST_SPLITS; ++sender)
                if (sender < split) add(total, inbox[sender * share + place(pack)]);
            store(pack / COUNT, pack % COUNT * WIDTH, total);
        }
        return;
    }
#endif
#pragma unroll 1
    for (u32 pack = threadIdx.x; pack < packs; pack += WARPS * 32)
        store(pack / COUNT, pack % COUNT * WIDTH, of_warps(pack));
}

// The main loop for loads that go straight to registers. A Part has ROWS (of weights), TOKENS, DEPTH (of K in
// one step), and:
//   prefetch(at, length), for that much of K, shared out among the block's threads
//   load(at, ahead) -> Loaded, for the lane's step at K = at + ahead, where `ahead` is a constant
//   add(Loaded), tokens() that are real, spill(sums[TOKENS][ROWS]) and store(token, row, a sum for each side)
//   spill_squares(squares[TOKENS]), with NORM. Its sums lack the norm's gain, which needs all of x
//   its warp's `slot` and the type of its Result, with experts
template <class Part, class Arguments> __device__ void skinny_product(const Arguments& arguments) {
    const Slice<Part::DEPTH, UNROLL> slice{arguments.schedule};
    u32 k = slice.k;
    const u32 first = slice.first, stride = slice.stride;
    Part part(arguments, slice.batch, slice.block);
    if constexpr (TOP > 0) k = part.slot.is_empty ? 0 : k;
    slice.start([&](u32 at, u32 length) { part.prefetch(at, length); });

    // Each turn ends with the next one's loads. Within a turn, ptxas would move each load down to its use.
    typename Part::Loaded loaded[UNROLL];
    const auto load_turn = [&](u32 at) {
#pragma unroll
        for (int step = 0; step < UNROLL; ++step) loaded[step] = part.load(at, step * Part::DEPTH);
    };
    load_turn(first);
    __shared__ SlotWeights slot_weights;
    if constexpr (SUMS_SLOTS) slot_weights.load(arguments.routing, part.slot);
#pragma unroll 1
    for (u32 next = first + stride; next - stride < k; next += stride) {
        if (LATE && next >= k) pdl_launch_dependents();
#pragma unroll
        for (int step = 0; step < UNROLL; ++step) part.add(loaded[step]);
        load_turn(next);
    }

    using One = Pack<float, 1>;
    __shared__ __align__(16) One sums[WARPS][Part::TOKENS][Part::ROWS];
    part.spill(reinterpret_cast<float (&)[Part::TOKENS][Part::ROWS]>(sums[slice.warp]));
    __shared__ Squares<Part::TOKENS> squares;
    if constexpr (NORM) part.spill_squares(squares.of_warps[slice.warp]);
    __syncthreads();
    const auto store = [&](u32 token, u32 row, Pack<One, SIDES> totals) {
        float gain = 1;
        if constexpr (NORM)
            gain = arguments.norm_numbers.gain(squares.total(token, 1 << slice.split_bits), k);
        if constexpr (GATE)
            part.store(token, row, gain * totals.at[0].at[0], gain * totals.at[1].at[0]);
        else if constexpr (SUMS_SLOTS)
            part.store(token, row, slot_weights.sum<typename Part::Result>([&](int side) {
                return totals.at[side].at[0];
            }));
        else
            part.store(token, row, gain * totals.at[0].at[0]);
    };
    reduce_split_k<Part::ROWS>(sums, part.tokens(), slice, store, NORM ? &squares : nullptr);
}
