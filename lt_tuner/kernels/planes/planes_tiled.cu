// out = activation(a @ b + bias) + residual in fp32 on Hopper, from the products of the operands' planes.
//
// Tensor cores truncate their sums. So each step starts from zero, takes the smallest products first, and is
// then added to the total with an ordinary addition. A sum that is not finite is computed again without
// planes. PAIRED says that two neighbouring columns can be stored at once.
#include "planes_operands.cuh"
// The pipeline needs the names above.
#include "epilogue.cuh"
#include "grouped_pipeline.cuh"
#include "reduce.cuh"
#include "turns.cuh"
#include "wgmma.cuh"

using Sums = float[BLOCK_COLUMNS / 2];

// A lane's values of a step: for each half of it, four of its upper row and four of its lower.
using Values = Pack<Pack<float, 4>, 4>;

__device__ inline Values values_of(const char* stage) {
    const u32 lane = threadIdx.x % 32;
    const char* const line = stage + (threadIdx.x / 32 * 16 + lane / 4) * LINE;
    Values values;
#pragma unroll
    for (int own = 0; own < 4; ++own)
        values.at[own] = *reinterpret_cast<const Pack<float, 4>*>(line + own % 2 * 8 * LINE +
                                                                  (lane % 4 * 2 + own / 2 ^ lane / 4) * 16);
    return values;
}

// wgmma's first operand, for each plane and each half of a step.
struct Fragments {
    Vector at[PLANES][2];

    __device__ Fragments(const Values& values, const int (&powers)[2]) {
#pragma unroll
        for (int own = 0; own < 8; ++own) {
            const int half = own / 4, lower = own / 2 % 2, pair = own % 2;
            const float* const four = values.at[own / 2].at;
            const auto pairs = split(four[2 * pair], four[2 * pair + 1], two_to_the(powers[lower]));
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane)
                at[plane][half].at[2 * pair + lower] = pairs.at[plane];
        }
#pragma unroll
        for (int own = 0; own < 2 * PLANES; ++own) fence_registers(at[own / 2][own % 2]);
    }
};

__device__ inline void multiply(Sums& sums, const Fragments& rows, const char* stage) {
    // The 64-byte swizzle, with 512 bytes from each eight lines to the next.
    const u64 slot =
        u64(2) << 62 | u64(512 / 16) << 32 | 1 << 16 | (shared_address(stage) + WEIGHTS_BYTES & 0x3ffff) / 16;
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int order = PLANES - 1; order >= 0; --order)
#pragma unroll
        for (int own = 0; own < 2 * (order + 1); ++own) {
            const Vector& left = rows.at[own / 2][own % 2];
            const u64 right = slot + ((order - own / 2) * PLANE_BYTES + own % 2 * 32) / 16;
            if (order == PLANES - 1 && own == 0)
                wgmma<HALF, true>(sums, left.at[0], left.at[1], left.at[2], left.at[3], right);
            else
                wgmma<HALF>(sums, left.at[0], left.at[1], left.at[2], left.at[3], right);
        }
    wgmma_commit();
}

__device__ inline void main_loop(Sums& acc, Pipeline& pipeline, const Arguments& given,
                                 const int (&powers)[2]) {
    // Where registers allow, a step's values are read while the last is being multiplied.
    constexpr bool AHEAD = BLOCK_COLUMNS <= (SCALED ? 176 : 160);
    const char* stage;
    Values values;
    if (AHEAD) values = values_of(stage = pipeline.acquire(given, 0));
#pragma unroll 1
    for (u32 step = 0; step < steps_of(given); ++step) {
        if (!AHEAD) values = values_of(stage = pipeline.acquire(given, step));
        const Fragments rows(values, powers);
        const u32 place = Pipeline::before(pipeline.place);
        Sums sums;
        Turns::await();
        multiply(sums, rows, stage);
        Turns::pass();
        if (AHEAD && step + 1 < steps_of(given)) stage = pipeline.acquire(given, step + 1);
        if (AHEAD) values = values_of(stage);
        wgmma_wait<0>();
        fence_registers(sums);
        Pipeline::release(place);
#pragma unroll
        for (int own = 0; own < BLOCK_COLUMNS / 2; ++own) acc[own] += sums[own];
    }
}

__device__ inline u64 place_of(const Arguments& given, const Tile& tile, u32 row, u32 column) {
    return tile.matrix * given.out_batch + (SWAPPED ? column : row) * given.out_pitch +
           (SWAPPED ? row : column);
}

__device__ inline float finished(const Arguments& given, const Tile& tile, float sum, u32 row, u32 column) {
    return activate(BIASED ? sum + given.bias[tile.sibling()][SWAPPED ? row : column] : sum,
                    Activation(ACTIVATION));
}

// Recomputes the NaN among a warp's results, one at a time, with ordinary FMAs.
__device__ __noinline__ void repair(const Arguments& given, const Tile tile) {
    const u32 lane = threadIdx.x % 32, first_row = tile.first_row + threadIdx.x / 32 * 16;
    for (u32 row = first_row; row < min(first_row + 16, u32(given.m)); ++row)
        for (u32 first = 0; first < BLOCK_COLUMNS; first += 32) {
            const u32 own = tile.first_column + first + lane;
            const bool exists = first + lane < BLOCK_COLUMNS && own < given.n;
            u32 marked = __ballot_sync(WHOLE_WARP,
                                       exists && isnan(__ldcg(given.out + place_of(given, tile, row, own))));
            for (; marked; marked &= marked - 1) {
                const u32 column = tile.first_column + first + __ffs(marked) - 1;
                const Strides &down = given.row_strides, &across = given.column_strides;
                const float* const left = given.rows + tile.group * down.batch + row * down.row;
                const float* const right =
                    given.columns[tile.sibling()] + tile.group * across.batch + column * across.row;
                float sum = 0;
                for (u32 start = 0; start < given.k && !__any_sync(WHOLE_WARP, isnan(sum)); start += 256)
#pragma unroll
                    for (u32 at = 0; at < 256; at += 32)
                        if (const u32 k = start + at + lane; k < given.k)
                            sum = fmaf(left[k * down.k], right[k * across.k], sum);
                lane_sums<32, 1>({sum}, [&](int, float total) {
                    const u64 place = place_of(given, tile, row, column);
                    total = finished(given, tile, total, row, column);
                    given.out[place] = RESIDUAL ? total + given.residual[place] : total;
                });
            }
        }
}

// A lane has pairs of columns in two rows, so a warp's stores fill whole sectors either way round. No other
// warp has work that would hide them, so a WHOLE tile skips the tests of its edges.
template <bool WHOLE>
__device__ void write_out(Sums& acc, const Arguments& given, const Tile& tile, u32 first_row,
                          u32 first_column) {
    using Piece = Pack<float, 1 + PAIRED>;
    const int rows = given.m - first_row, columns = given.n - first_column;
    const u64 first = place_of(given, tile, first_row, first_column);
    const auto for_pieces = [&](int from, int to, auto visit) {
#pragma unroll
        for (int own = from; own < min(to, BLOCK_COLUMNS / 2); own += 1 + PAIRED) {
            const int below = own / 2 % 2 * 8, beside = own / 4 * 8 + own % 2;
            if (WHOLE || (below < rows && beside < columns))
                visit(own, first + (SWAPPED ? beside : below) * given.out_pitch + (SWAPPED ? below : beside));
        }
    };
    // All loads of a turn come before its stores, which the compiler cannot tell apart from them.
    constexpr int TURN = WHOLE ? 96 : 32;
#pragma unroll
    for (int from = 0; from < BLOCK_COLUMNS / 2; from += TURN) {
        if constexpr (RESIDUAL)
            for_pieces(from, from + TURN, [&](int own, u64 place) {
                const Piece residual = *reinterpret_cast<const Piece*>(given.residual + place);
#pragma unroll
                for (int at = 0; at <= PAIRED; ++at) acc[own + at] += residual.at[at];
            });
        for_pieces(from, from + TURN, [&](int own, u64 place) {
            *reinterpret_cast<Piece*>(given.out + place) = reinterpret_cast<const Piece&>(acc[own]);
        });
    }
}

__device__ inline void store(Sums& acc, const Arguments& given, const Tile& tile, u32 first_row,
                             const int (&powers)[2]) {
    const u32 first_column = tile.first_column + threadIdx.x % 4 * 2;
    bool needs_repair = false;
#pragma unroll
    for (int own = 0; own < BLOCK_COLUMNS / 2; ++own) {
        const u32 row = first_row + own / 2 % 2 * 8, beside = own / 4 * 8 + own % 2;
        float sum = acc[own] * two_to_the(-2 * BF16_POWER);
        if constexpr (SCALED) {
            const int power =
                -powers[own / 2 % 2] -
                given.column_powers[tile.among_columns * BLOCK_COLUMNS + threadIdx.x % 4 * 2 + beside];
            sum = acc[own] * two_to_the(power >> 1) * two_to_the(power - (power >> 1));
        }
        const bool is_held = isfinite(acc[own]);
        sum = finished(given, tile, sum, min(row, u32(given.m) - 1),
                       min(first_column + beside, u32(given.n) - 1));
        acc[own] = is_held ? sum : __int_as_float(0x7fffffff), needs_repair |= !is_held;
    }
    if (tile.first_row + BLOCK_ROWS <= given.m && tile.first_column + BLOCK_COLUMNS <= given.n)
        write_out<true>(acc, given, tile, first_row, first_column);
    else
        write_out<false>(acc, given, tile, first_row, first_column);
    if (__any_sync(WHOLE_WARP, needs_repair)) __syncwarp(), repair(given, tile);
}

__device__ inline void consume(const Arguments& given) {
    Pipeline pipeline;
    Scheduler scheduler = scheduler_of(given);
    Turns::start();
    for (Tile tile; scheduler.next(tile);) {
        const u32 first_row = tile.first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        int powers[2];
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
            powers[lower] = SCALED ? given.row_powers[tile.group * (given.m + 7 & ~7) +
                                                      min(first_row + 8 * lower, u32(given.m) - 1)]
                                   : BF16_POWER;
        Sums acc = {};
        main_loop(acc, pipeline, given, powers);
        store(acc, given, tile, first_row, powers);
    }
    Turns::finish();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    planes_tiled(const __grid_constant__ Arguments given) {
    const u32 warpgroup = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0);
    Pipeline::set_up(given);
    pdl_wait(), pdl_launch_dependents();
    if (warpgroup == GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        Pipeline().produce(given);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(given);
    }
}
