// Writes x as quantised_tiled and quantised_wide want it in shared memory: of type HALF, in the decoder's
// order, padded with zeros along K, and in one range of memory for each step of each tile of tokens. IN has
// 16 or 32 bits, or is Nvfp4 or FP8, whose scales go to `token_gains` as (tile, step, token). Where IN has
// more range than HALF, each token gets a power of two, and its gain undoes that. With NORM, x is normalised,
// and `scales` are the norm's weights. Siblings of different formats may each have a batch, in their own
// order.
//
// With TOP, a line is a slot, and goes to its place in one tile of all places. If SORTED, x has a row for
// each place already. With ORDERED, each expert has an order of columns, which `scales` point to.
//
// A step is two planes of (tokens, 128 bytes), with the tensor cores' 128-byte swizzle. Vector 4w + p of a
// token holds pair p of word w of each of the four lanes that share a row.
#include "decoders.cuh"
#include "reduce.cuh"
#include "routing.cuh"

struct Arguments {
    char* staged;
    float* token_gains;
    u32* arrivals;
    const char *x, *scales;
    const i32* places;
    const ID* ids;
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

constexpr bool RESCALED = SAME<IN, bf16> && !IS_BF16;

// Eight values of 16 bits, and those times the norm's weights.
template <class X> struct Eight {
    Pack<float, 8> plain, weighted;

    __device__ Eight(const Matrix& x, u32 token, u32 at, float offset)
        : plain(widen_all<X>(load<16>(x.codes + (u64(token) * x.k + at) * 2, 1))), weighted(plain) {
        const auto weights = widen_all<X>(load<16>(x.scales + 2 * u64(at), NORM));
#pragma unroll
        for (int own = 0; NORM && own < 8; ++own) weighted.at[own] *= weights.at[own] + offset;
    }
};

// What a token's weighted values are multiplied by.
template <class X> __device__ float factor_of(const Arguments& given, const Matrix& x, u32 token) {
    __shared__ float of_warps[THREADS / 32];
    float squares[1] = {}, largest = 0, total = 0;
#pragma unroll 4
    for (u32 at = 8 * threadIdx.x; at < x.k; at += 8 * THREADS) {
        const Eight<X> eight(x, token, at, given.offset);
#pragma unroll
        for (int own = 0; own < 8; ++own)
            squares[0] += eight.plain.at[own] * eight.plain.at[own],
                largest = fmaxf(largest, fabsf(eight.weighted.at[own]));
    }
    if (NORM) lane_sums<32>(squares, [](int, float sum) { of_warps[threadIdx.x / 32] = sum; });
    const int power = RESCALED ? fp16_headroom(block_max(__float_as_uint(largest))) : (__syncthreads(), 0);
#pragma unroll
    for (int warp = 0; NORM && warp < THREADS / 32; ++warp) total += of_warps[warp];
    const float gain = NORM ? rsqrtf(total / float(x.k) + float(given.eps)) : 1;
    if (RESCALED && threadIdx.x == 0) given.token_gains[token] = gain * two_to_the(-power);
    return RESCALED ? two_to_the(power) : gain;
}

// The four pairs for the eight values at K = `at`.
template <class X>
__device__ Vector pairs_at(const Matrix& x, u32 token, u32 at, float factor, float offset) {
    const u64 first = u64(token) * x.k + at;
    const int valid = min(x.k - at, 8);
    if constexpr (SAME<X, fp32> || NORM || RESCALED) {
        Pack<float, 8> wide;
        if constexpr (SAME<X, fp32>)
            wide = *reinterpret_cast<const Pack<float, 8>*>(x.codes + first * 4);
        else
            wide = Eight<X>(x, token, at, offset).weighted;
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
            pairs.at[pair] = pair_of<HALF>(wide.at[2 * pair] * factor, wide.at[2 * pair + 1] * factor);
        return Decoder::arranged(pairs);
    } else if constexpr (SAME<X, HALF>) {
        return Decoder::arranged(load<(ACCESS < 8 ? 2 * ACCESS : 16)>(x.codes + first * 2, 2 * valid));
    } else {
        return X::pairs_at(x, token, at);
    }
}

__device__ inline Vector pairs_in_order(const Matrix& x, u32 token, const char* order, u32 at) {
    const auto columns = reinterpret_cast<const Pack<u32, 8>*>(order)[at / 8];
    const auto* const row = reinterpret_cast<const unsigned short*>(x.codes) + u64(token) * x.k;
    Vector pairs{};
#pragma unroll
    for (int own = 0; own < 8; ++own)
        pairs.at[own / 2] |= u32(row[min(columns.at[own], x.k - 1)]) << own % 2 * 16;
    return Decoder::arranged(pairs);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    quantised_stage(const __grid_constant__ Arguments given) {
    const u32 blocks_a_token = given.blocks_a_token, m = given.m, tile_tokens = given.tile_tokens;
    const u32 line = blockIdx.x / blocks_a_token, batch = line / m;
    u32 token = line % m, place = token % tile_tokens;
    const auto wait = [] {
        // quantised_wide only prefetches until it has waited, so it may overlap the launch before this one
        // too.
        if (EARLY) pdl_launch_dependents();
        pdl_wait();
        if (!EARLY) pdl_launch_dependents();
    };
    const char* order = nullptr;
#if TOP
    wait();
    place = given.places[line], token = SORTED ? place : line / TOP;
    if (ORDERED && int(place) >= 0) order = given.scales + i64(given.ids[line]) * given.stride_scales;
#endif
    const Matrix x{given.x + batch * given.stride_x, given.scales + batch * given.stride_scales, m,
                   u32(given.k), given.grid};
    const u32 word = threadIdx.x / 4 % 4, member = threadIdx.x % 4;
    const u64 step_bytes = tile_tokens * STEP * 2, tile = batch * given.token_tiles + token / tile_tokens;
    char* const staged = given.staged + tile * given.steps * step_bytes +
                         (word / 2 * tile_tokens + place) * 128 + (threadIdx.x % 8 ^ place % 8) * 16;
    if (NORM && token == 0 && threadIdx.x == 0) prefetch(x.scales, 2 * x.k);
    if (!TOP) wait();

    for (u32 at = threadIdx.x; blockIdx.x == 0 && at < given.arrival_count; at += THREADS)
        given.arrivals[at] = 0;
    if (TOP && int(place) < 0) return;
    float factor = 1;
    if constexpr (SAME<IN, fp32>) {  // which gets one block for each token
        const int power = headroom(x.codes + u64(token) * x.k * 4, x.k);
        factor = two_to_the(power);
        if (threadIdx.x == 0) given.token_gains[line] = two_to_the(-power);
    }
    if constexpr (NORM || RESCALED) factor = factor_of<IN>(given, x, token);  // likewise

    __shared__ Vector turned[THREADS];
    constexpr u32 STEPS_A_TURN = THREADS / 16;
    for (u32 first = blockIdx.x % blocks_a_token * STEPS_A_TURN; first < given.steps;
         first += blocks_a_token * STEPS_A_TURN) {
        const u32 step = first + threadIdx.x / 16;
        u32 at;
        WITH_DECODER_OF(batch) { at = step * STEP + 8 * eighth_of<decltype(decoder)>(member, word); };
        const Vector pairs = at >= x.k ? Vector{}
                             : order   ? pairs_in_order(x, token, order, at)
                                       : pairs_at<IN>(x, token, at, factor, given.offset);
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
