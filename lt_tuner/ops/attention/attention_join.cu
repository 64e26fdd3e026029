// Joins the parts of a context that is spread over more SMs than a cluster has. LANES lanes share four
// outputs.
#include "attention.cuh"

constexpr int LANE_PARTS = 4;

extern "C" __global__ void attention_join(const __grid_constant__ Arguments given) {
    // decode_attention has waited for all earlier kernels, so the next may start beside both of these.
    pdl_launch_dependents(), pdl_wait();
    const i64 last = given.sequences * given.kv_heads * ROW_BLOCKS * BLOCK_PARTIALS - 1;
    const i64 wanted = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES, output = min(wanted, last);
    const u32 index = output / BLOCK_PARTIALS, at = output % BLOCK_PARTIALS, lane = threadIdx.x % LANES;
    Partial own[LANE_PARTS];
#pragma unroll
    for (int turn = 0; turn < LANE_PARTS; ++turn) {
        const u32 part = turn * LANES + lane;
        own[turn] = part < given.parts ? given.partials[(index * given.parts + part) * BLOCK_PARTIALS + at]
                                       : Partial{{}, minus_infinity()};
    }
    Partial total = joined<LANE_PARTS>(LANE_PARTS, [&](int turn) { return own[turn]; });
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        const auto from_other = [&](float value) { return __shfl_xor_sync(WHOLE_WARP, value, distance); };
        Partial both[2] = {total, {{}, from_other(total.max), from_other(total.sum)}};
#pragma unroll
        for (int dim = 0; dim < 4; ++dim) both[1].acc.at[dim] = from_other(total.acc.at[dim]);
        total = joined<2>(2, [&](int which) { return both[which]; });
    }
    if (lane == 0 && wanted <= last) Rows{given, index}.store(at, total);
}
