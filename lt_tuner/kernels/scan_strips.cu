// Sums down long columns. A block takes a strip of COLUMNS columns, and each warp STEPS steps of as many whole
// rows of it as fit in 32 lanes. It reads its tile once for the total, and again, from the cache, to scan it.
#include "scan.cuh"

constexpr int STEP_ROWS = 32 / COLUMNS, SPAN = STEPS * STEP_ROWS, TILE = WARPS * SPAN;
constexpr int BATCH = 16;  // loads in flight

// BATCH steps from `row` on. Rows outside [least, rows) read as zero.
__device__ inline void fetch(IN (&values)[BATCH], const IN* in, i64 stride, int row, int least, int rows) {
#pragma unroll
    for (int step = 0; step < BATCH; ++step, row += STEP_ROWS, in += stride)
        values[step] = row >= least && row < rows ? *in : IN{};
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) scan_strips(const __grid_constant__ Arguments arguments) {
    __shared__ SUM totals[WARPS][COLUMNS], before_tile[COLUMNS];
    const u32 strips = (arguments.inner + COLUMNS - 1) / COLUMNS, tile = blockIdx.x / strips;
    const int warp = threadIdx.x / 32, place = threadIdx.x % 32 / COLUMNS, in_strip = threadIdx.x % 32 % COLUMNS;
    const i64 column = i64(blockIdx.x % strips) * COLUMNS + in_strip, first_row = i64(tile) * TILE + warp * SPAN;
    const bool works = place < STEP_ROWS && column < arguments.inner;
    const int rows = works ? max(0ll, min(i64(SPAN), arguments.rows - first_row)) : 0;
    const i64 start = (first_row + place) * arguments.inner + column, stride = STEP_ROWS * arguments.inner;
    const Heads<TILE> heads(arguments, tile);
    IN values[BATCH];
    await_inputs(), let_next_kernel_start();

    const int last_head = SEGMENTED ? SPAN - 1 - heads.since(warp * SPAN + SPAN - 1) : 0;
    SUM sum = 0;
#pragma unroll 2
    for (int step = 0; step < STEPS; step += BATCH) {
        fetch(values, arguments.in + start + step * stride, stride, step * STEP_ROWS + place, last_head, rows);
#pragma unroll
        for (int at = 0; at < BATCH; ++at) sum += SUM(widen(values[at]));
    }
    sum = scan_lanes<COLUMNS>(sum);
    if (place == STEP_ROWS - 1) totals[warp][in_strip] = sum;
    __syncthreads();

    if (LEVELS) {
        if (warp == 0) {
            const int reach = heads.since(TILE - 1);
            const SUM total = sum_warps<COLUMNS>(&totals[0][in_strip], WARPS, reach, SPAN);
            Entry* entries = works ? arguments.entries + column : nullptr;
            const SUM prefix = look_back<COLUMNS>(arguments, entries, tile, heads.first_tile, total, reach < TILE);
            if (place == 0) before_tile[in_strip] = prefix;
        }
        __syncthreads();
    }

    const int warp_since = heads.since(warp * SPAN), advance = STEP_ROWS % heads.period;
    SUM carry = sum_warps<COLUMNS>(&totals[0][in_strip], warp, warp_since - 1, SPAN);
    if (LEVELS && warp_since > warp * SPAN) carry += before_tile[in_strip];
    int since = heads.since(warp * SPAN + place);
    OUT* out = arguments.out + start;
#pragma unroll 1
    for (int step = 0; step < STEPS; step += BATCH) {
        fetch(values, arguments.in + start + step * stride, stride, step * STEP_ROWS + place, 0, rows);
#pragma unroll
        for (int at = 0; at < BATCH; ++at, out += stride) {
            sum = scan_lanes<COLUMNS>(SUM(widen(values[at])), since, 1);
            if (!SEGMENTED || since > place) sum += carry;
            if ((step + at) * STEP_ROWS + place < rows) *out = narrow<OUT>(sum);
            carry = from_last_lane<COLUMNS>(sum);
            since += advance;
            if (since >= int(heads.period)) since -= heads.period;
        }
    }
}
