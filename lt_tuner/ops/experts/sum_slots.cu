// Adds up each token's weighted results, in the order of its slots. A thread takes WIDTH columns.
#include "routing.cuh"

using Columns = Pack<OUT, WIDTH>;

struct Arguments {
    Columns* out;
    const Columns* results;  // a row for each place
    const i32* places;
    const ROUTING_WEIGHT* weights;
    i64 packs_a_token, blocks_a_token;
};

constexpr int AT_ONCE = TOP < 8 ? TOP : 8;

extern "C" __global__ void __launch_bounds__(THREADS) sum_slots(const __grid_constant__ Arguments given) {
    const u32 blocks = given.blocks_a_token, token = blockIdx.x / blocks;
    const u32 pack = blockIdx.x % blocks * THREADS + threadIdx.x, packs = given.packs_a_token;
    pdl_wait(), pdl_launch_dependents();
    if (pack >= packs) return;
    float totals[WIDTH] = {};
#pragma unroll 1
    for (u32 first = 0; first < TOP; first += AT_ONCE) {
        Columns results[AT_ONCE];
        float weights[AT_ONCE];
#pragma unroll
        for (u32 at = 0; at < AT_ONCE; ++at) {
            const u32 slot = token * TOP + min(first + at, TOP - 1);
            const int place = given.places[slot];
            const bool counts = first + at < TOP && place >= 0;
            const float weight = widen(given.weights[slot]);
            results[at] = counts ? given.results[u64(place) * packs + pack] : Columns{};
            weights[at] = counts ? weight : 0;
        }
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at)
#pragma unroll
            for (int column = 0; column < WIDTH; ++column)
                totals[column] = add_weighted(totals[column], weights[at], results[at].at[column]);
    }
    Columns rounded;
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) rounded.at[column] = narrow<OUT>(totals[column]);
    given.out[u64(token) * packs + pack] = rounded;
}
