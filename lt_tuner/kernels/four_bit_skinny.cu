// out = alpha * (x @ weights) + bias, for 4-bit weights and a few tokens of HALF, in one launch.
//
// Work is shared out as in skinny.cuh. Decoding takes too long for loads to wait on it, though,
// so each warp has UNROLL steps in flight at all times, and asks for a tile as soon as it has read one.
#include "block_sums.cuh"
#include "warp_mma.cuh"
#include "warp_queue.cuh"

struct Arguments {
    HALF* out;
    const char *x, *codes, *scales;
    const HALF* bias;
    const float* device_alpha;
    double alpha;
    i64 m, n, stride_x, stride_codes, stride_scales;  // strides are in bytes
    Schedule schedule;
};

union Shared {
    Stage stages[WARPS][UNROLL];
    WarpSums sums[WARPS];
};
extern __shared__ __align__(128) Shared shared[];

__device__ inline void spill(const float (&sums)[TILES][EIGHTS][4], WarpSums& to, u32 tokens) {
    const u32 group = threadIdx.x % 32 / 4;
#pragma unroll
    for (int own = 0; own < 2 * EIGHTS; ++own) {
        const u32 token = own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
        if (token >= tokens) continue;
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row)
            to[token][2 * row + group / 4].at[group % 4] = sums[row / 2][own / 2][row % 2 * 2 + own % 2];
    }
}

__device__ inline void store(const Arguments& given, float alpha, i64 line, u32 column, const Four& sums) {
    const u32 n = given.n;
    Pack<HALF, 4> results;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        const float bias = given.bias && column + at < n ? widen(given.bias[column + at]) : 0;
        results.at[at] = narrow<HALF>(sums.at[at] * Decoder::GAIN * alpha + bias);
    }
    HALF* const out = given.out + line * n + column;
    if (n % 4 == 0 && column < n) *reinterpret_cast<Pack<HALF, 4>*>(out) = results;
#pragma unroll
    for (int at = 0; at < 4; ++at)
        if (n % 4 && column + at < n) out[at] = results.at[at];
}

__device__ inline void multiply(float (&sums)[EIGHTS][4], const Packed& upper, const Packed& lower,
                                const Vector (&x)[EIGHTS][4]) {
    const Factors above = Decoder::prepared(upper.scales), below = Decoder::prepared(lower.scales);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        const Vector first = Decoder::decode(upper.codes.at[word], word, above);
        const Vector second = Decoder::decode(lower.codes.at[word], word, below);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; ++eight) warp_mma(sums[eight], first, second, x[eight][word]);
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    four_bit_skinny(const __grid_constant__ Arguments given) {
    const Schedule& schedule = given.schedule;
    const u32 split_bits = schedule.split_bits, block = blockIdx.x >> split_bits,
              rank = blockIdx.x - (block << split_bits);
    const u32 batch = block / u32(schedule.blocks_a_batch),
              first_row = block % u32(schedule.blocks_a_batch) * BLOCK_ROWS;
    const u32 warp = threadIdx.x / 32, k = schedule.k, first = (rank * WARPS + warp) * STEP,
              stride = WARPS * STEP << split_bits;
    const Matrix matrix{given.codes + batch * given.stride_codes, given.scales + batch * given.stride_scales,
                        u32(given.n), k};
    const Inputs inputs{matrix, given.x + batch * given.stride_x, first_row, u32(given.m)};

#if __CUDA_ARCH__ >= 900
    if (split_bits) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");  // `add_up` waits on it
    const u32 prefetched = blockIdx.x < schedule.prefetching_blocks
                               ? min(i64(k), schedule.prefetched_turns * UNROLL * stride)
                               : 0;
#pragma unroll 1
    for (u32 at = rank * WARPS * STEP; at < prefetched; at += stride)
        Decoder::prefetch(matrix, first_row, min(matrix.rows - first_row, BLOCK_ROWS), at,
                          min(k - at, WARPS * STEP));
#endif
    await_inputs();
    if (!LATE) let_next_kernel_start();

    Stage* const stages = shared->stages[warp];
#pragma unroll
    for (int place = 0; place < UNROLL; ++place) {
        const Request request(inputs, first + place * stride);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) stages[place].ask_for(tile, request);
    }
    const float alpha = alpha_of(given.device_alpha, given.alpha);

    float sums[TILES][EIGHTS][4] = {};
#pragma unroll 1
    for (u32 at = first, place = 0; at < k; at += stride, place = place + 1 < UNROLL ? place + 1 : 0) {
        if (LATE && at + stride >= k) let_next_kernel_start();
        Stage& stage = stages[place];
        const Request request(inputs, at + UNROLL * stride);
        Vector x[EIGHTS][4];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            await_tiles<UNROLL * TILES - 1>();
#pragma unroll
            for (int own = 0; tile == 0 && own < 4 * EIGHTS; ++own)
                x[own / 4][own % 4] = stage.tokens(own / 4, own % 4);
            const Packed upper = stage.weights(tile, 0), lower = stage.weights(tile, 1);
            __syncwarp();
            stage.ask_for(tile, request);
            multiply(sums[tile], upper, lower, x);
        }
    }

    await_tiles<0>();
    __syncthreads();
    spill(sums, shared->sums[warp], given.m);
    __syncthreads();
    add_up(shared->sums, given.m, split_bits, rank, [&](u32 token, u32 row, const Four& totals) {
        store(given, alpha, batch * given.m + token, first_row + row, totals);
    });
}
