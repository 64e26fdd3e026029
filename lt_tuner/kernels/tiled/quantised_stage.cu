// Writes x as quantised_tiled and quantised_wide want it in shared memory: of type HALF, in the decoder's
// order, padded with zeros along K, and in one range of memory for each step of each tile of tokens. IN is
// HALF, fp32, Nvfp4 or FP8, whose scales go to `token_gains` as (tile, step, token). With NORM, x is
// normalised, and `scales` are the norm's weights. Siblings of different formats may each have a batch, in
// their own order.
//
// A step is two planes of (tokens, 128 bytes), with the tensor cores' 128-byte swizzle. Vector 4w + p of a
// token holds pair p of word w of each of the four lanes that share a row.
#include "decoders.cuh"
#include "reduce.cuh"

struct Arguments {
    char* staged;
    float* token_gains;
    u32* arrivals;
    const char *x, *scales;
    i64 m, k, stride_x, stride_scales;  // strides are in bytes
    i64 tile_tokens, token_tiles, steps, blocks_a_token, arrival_count;
    ScaleGrid grid;
    double eps, offset;
};

__device__ inline int headroom(const char* row, u32 k) {
    u32 largest = 0;
#pragma unroll 4
    for (u32 at = threadIdx.x; at < k / 4; at += THREADS)
#pragma unroll
        for (u32 bits : load<16>(row + u64(at) * 16, 1).at) largest = max(largest, bits & 0x7fffffff);
    return fp16_headroom(block_max(largest));
}

__device__ inline float norm_gain(const char* row, u32 k, float eps) {
    __shared__ float of_warps[THREADS / 32];
    float squares[1] = {}, total = 0;
#pragma unroll 2
    for (u32 at = threadIdx.x; at < k / 8; at += THREADS)
#pragma unroll
        for (float value : widen_all<HALF>(load<16>(row + u64(at) * 16, 1)).at) squares[0] += value * value;
    lane_sums<32>(squares, [](int, float sum) { of_warps[threadIdx.x / 32] = sum; });
    __syncthreads();
#pragma unroll
    for (float sum : of_warps) total += sum;
    return rsqrtf(total / float(k) + eps);
}

// The four pairs for the eight values at K = `at`.
template <class X>
__device__ Vector pairs_at(const Matrix& x, u32 token, u32 at, float factor, float offset) {
    const u64 first = u64(token) * x.k + at;
    const int valid = min(x.k - at, 8);
    if constexpr (SAME<X, fp32>) {
        const auto wide = *reinterpret_cast<const Pack<float, 8>*>(x.codes + first * 4);
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
            pairs.at[pair] = pair_of<HALF>(wide.at[2 * pair] * factor, wide.at[2 * pair + 1] * factor);
        return Decoder::arranged(pairs);
    } else if constexpr (NORM) {
        const auto values = widen_all<HALF>(load<16>(x.codes + first * 2, 1)),
                   weights = widen_all<HALF>(load<16>(x.scales + 2 * u64(at), 1));
        const auto normalised = [&](int own) { return values.at[own] * factor * (weights.at[own] + offset); };
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
            pairs.at[pair] = pair_of<HALF>(normalised(2 * pair), normalised(2 * pair + 1));
        return Decoder::arranged(pairs);
    } else if constexpr (SAME<X, HALF>) {
        return Decoder::arranged(load<(ACCESS < 8 ? 2 * ACCESS : 16)>(x.codes + first * 2, 2 * valid));
    } else {
        return X::pairs_at(x, token, at);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    quantised_stage(const __grid_constant__ Arguments given) {
    const u32 blocks_a_token = given.blocks_a_token, m = given.m, tile_tokens = given.tile_tokens;
    const u32 line = blockIdx.x / blocks_a_token, batch = line / m, token = line % m,
              place = token % tile_tokens;
    const Matrix x{given.x + batch * given.stride_x, given.scales + batch * given.stride_scales, m,
                   u32(given.k), given.grid};
    const u32 word = threadIdx.x / 4 % 4, member = threadIdx.x % 4;
    const u64 step_bytes = tile_tokens * STEP * 2, tile = batch * given.token_tiles + token / tile_tokens;
    char* const staged = given.staged + tile * given.steps * step_bytes +
                         (word / 2 * tile_tokens + place) * 128 + (threadIdx.x % 8 ^ place % 8) * 16;
    if (NORM && token == 0 && threadIdx.x == 0) prefetch(x.scales, 2 * x.k);
    // quantised_wide only prefetches until it has waited, so it may overlap the launch before this one too.
    if (EARLY) pdl_launch_dependents();
    pdl_wait();
    if (!EARLY) pdl_launch_dependents();

    for (u32 at = threadIdx.x; blockIdx.x == 0 && at < given.arrival_count; at += THREADS)
        given.arrivals[at] = 0;
    float factor = 1;
    if constexpr (SAME<IN, fp32>) {  // which gets one block for each token
        const int power = headroom(x.codes + u64(token) * x.k * 4, x.k);
        factor = two_to_the(power);
        if (threadIdx.x == 0) given.token_gains[line] = two_to_the(-power);
    }
    if constexpr (NORM) factor = norm_gain(x.codes + u64(token) * x.k * 2, x.k, given.eps);  // likewise

    __shared__ Vector turned[THREADS];
    constexpr u32 STEPS_A_TURN = THREADS / 16;
    for (u32 first = blockIdx.x % blocks_a_token * STEPS_A_TURN; first < given.steps;
         first += blocks_a_token * STEPS_A_TURN) {
        const u32 step = first + threadIdx.x / 16;
        u32 at;
        WITH_DECODER_OF(batch) { at = step * STEP + 8 * eighth_of<decltype(decoder)>(member, word); };
        const Vector pairs = at < x.k ? pairs_at<IN>(x, token, at, factor, given.offset) : Vector{};
        if (SCALES_SUMS<IN> && threadIdx.x % 16 == 0 && step < given.steps)
            given.token_gains[(tile * given.steps + step) * tile_tokens + place] =
                at < x.k ? x.grid.load(x.scales, token, step) : 0;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) turned[threadIdx.x - member + pair].at[member] = pairs.at[pair];
        __syncwarp();
        if (step < given.steps) *reinterpret_cast<Vector*>(staged + step * step_bytes) = turned[threadIdx.x];
        __syncwarp();
    }
}
