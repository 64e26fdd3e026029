// Prepares one operand of planes_tiled. Each block takes eight rows, and its warps share their steps.
//
// With SPLITS it writes slots of BLOCK_COLUMNS rows and one step, each as its planes with the tensor cores'
// swizzle of 64 bytes. With COPIES it writes rows of whole steps in fp32, which TMA can read. Planes of fp16
// first need each row's power. PAIRED says that two neighbours along K can be read at once. A batch
// of SIBLINGS has an address for each matrix.
#include "planes.cuh"

struct Arguments {
    char* to;
    int* powers;
    const float* from[4];
    Strides strides;
    i64 rows, padded_rows, k;
};

constexpr u32 WARPS = 8;

// A lane takes one pair from each of the four that multiply, and so a vector of each plane.
__device__ inline Pack<float, 8> load_step(const Arguments& given, const float* row, u32 step) {
    Pack<float, 8> values = {};
#pragma unroll
    for (int at = 0; at < 8; at += 1 + PAIRED) {
        const u32 k = step * DEPTH + at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2;
        if (!row || k >= u32(given.k)) continue;
        if (PAIRED)
            reinterpret_cast<Pack<float, 2>&>(values.at[at]) =
                *reinterpret_cast<const Pack<float, 2>*>(row + k);
        else
            values.at[at] = row[k * given.strides.k];
    }
    return values;
}

// The power that takes the row's largest finite value to just below 2^15.
__device__ inline int power_of(const Arguments& given, const float* row, u32 steps) {
    __shared__ u32 of_warps[WARPS][8];
    u32 largest = 0;
#pragma unroll 4
    for (u32 step = threadIdx.x / 32; step < steps; step += WARPS)
        for (const float value : load_step(given, row, step).at)
            largest = max(largest, isfinite(value) ? __float_as_uint(fabsf(value)) : 0);
    for (int apart = 1; apart < 4; apart *= 2)
        largest = max(largest, __shfl_xor_sync(WHOLE_WARP, largest, apart));
    if (threadIdx.x % 4 == 0) of_warps[threadIdx.x / 32][threadIdx.x % 32 / 4] = largest;
    __syncthreads();
    for (const auto& of_warp : of_warps) largest = max(largest, of_warp[threadIdx.x % 32 / 4]);
    return fp16_headroom(largest);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    planes_stage(const __grid_constant__ Arguments given) {
    const u32 eights = u32(given.padded_rows) / 8, batch = blockIdx.x / eights, vector = threadIdx.x % 4;
    const u32 index = blockIdx.x % eights * 8 + threadIdx.x % 32 / 4,
              steps = (u32(given.k) + DEPTH - 1) / DEPTH;
    const u64 among_all = u64(batch) * given.padded_rows + index;
    const float* const matrix = SIBLINGS ? given.from[batch] : given.from[0] + batch * given.strides.batch;
    const float* const row = index < given.rows ? matrix + index * given.strides.row : nullptr;
    pdl_wait(), pdl_launch_dependents();
    int power = BF16_POWER;
    if constexpr (SCALED) {
        power = power_of(given, row, steps);
        if (threadIdx.x < 32 && vector == 0) given.powers[among_all] = power;
    }
    char* const slots = given.to + among_all / BLOCK_COLUMNS * steps * SLOT_BYTES +
                        index % BLOCK_COLUMNS * PLANE_LINE + (vector ^ index / 2 % 4) * 16;
    const auto write = [&](u32 step, const Pack<float, 8>& values) {
        Vector planes[PLANES];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const auto pairs = split(values.at[2 * at], values.at[2 * at + 1], two_to_the(power));
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane) planes[plane].at[at] = pairs.at[plane];
            if (COPIES)
                reinterpret_cast<Pack<float, 2>*>(
                    given.to)[(among_all * steps + step) * 16 + 4 * at + vector] = {values.at[2 * at],
                                                                                    values.at[2 * at + 1]};
        }
#pragma unroll
        for (int plane = 0; SPLITS && plane < PLANES; ++plane)
            *reinterpret_cast<Vector*>(slots + u64(step) * SLOT_BYTES + plane * PLANE_BYTES) = planes[plane];
    };
    // All loads of a turn come before its stores, which the compiler cannot tell apart from them.
    constexpr u32 TURN = 4;
    for (u32 first = threadIdx.x / 32; (SPLITS || COPIES) && first < steps; first += TURN * WARPS) {
        Pack<float, 8> values[TURN];
#pragma unroll
        for (u32 at = 0; at < TURN; ++at) values[at] = load_step(given, row, first + at * WARPS);
#pragma unroll
        for (u32 at = 0; at < TURN; ++at)
            if (first + at * WARPS < steps) write(first + at * WARPS, values[at]);
    }
}
