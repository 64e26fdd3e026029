// Writes whichever operands of an FP8 product are not yet as cuBLASLt reads them. A null output is left out.
//
// 16-bit x, of type IN, is quantised to e4m3: a row, or if BLOCKWISE each 128 values of it, is scaled so that
// its largest is 448. An a that is FP8 already is copied. Either gets rows of zeros from m on, and a block
// for each row. With POWERS, each scale is rounded up to a power of two, so that what e4m3 holds stays exact,
// and a block has ROWS rows, with no padding.
#include "reduce.cuh"
#include "scale_grid.cuh"

// Scales in fp32, and zeros in their padding. Sizes and strides count scales.
struct Padded {
    i64 rows, steps, real_rows, real_steps, down, along;
};

struct Arguments {
    char* new_a;
    float *new_scale_a, *new_scale_b;
    const char *a, *scale_a, *scale_b;
    i64 m, k;
    ScaleGrid grid_a, grid_b;
    Padded padded_a, padded_b;
};

using fp8 = char;
constexpr float LARGEST_E4M3 = 448;
constexpr float LEAST_AMAX = 0x1p-100f;  // whose inverse is finite, as that of zero is not

__device__ inline void rewrite(float* out, const Padded& to, const char* scales, const ScaleGrid& grid) {
    const u32 rows = to.rows, count = to.rows * to.steps;
    for (u32 at = blockIdx.x * blockDim.x + threadIdx.x; out && at < count; at += gridDim.x * blockDim.x) {
        const u32 row = at % rows, step = at / rows;
        out[row * to.down + step * to.along] =
            row < to.real_rows && step < to.real_steps ? grid.load(scales, row << grid.row_bits, step) : 0;
    }
}

// What one thread turns into one vector of e4m3.
template <class T> struct Sixteen {
    Vector halves[2];

    __device__ Sixteen(const char* row, u32 at, bool present)
        : halves{load<16>(row + 2 * u64(at), present), load<16>(row + 2 * u64(at) + 16, present)} {}

    // As integers, magnitudes keep their order, and NaN is the largest.
    __device__ u32 largest() const {
        u32 both = 0;
#pragma unroll
        for (int pair = 0; pair < 8; ++pair)
            both = __vmaxu2(both, halves[pair / 4].at[pair % 4] & 0x7fff7fff);
        return max(both >> 16, both & 0xffff);
    }

    __device__ Vector quantised(float factor) const {
        Vector codes{};
#pragma unroll
        for (int pair = 0; pair < 8; ++pair) {
#if __CUDA_ARCH__ >= 890  // older cards have no FP8 product to quantise for
            const auto values = unpack<T>(halves[pair / 4]);
            unsigned short two;
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(two)
                : "f"(widen(values.at[pair % 4 * 2 + 1]) * factor),
                  "f"(widen(values.at[pair % 4 * 2]) * factor));
            codes.at[pair / 2] |= u32(two) << pair % 2 * 16;
#endif
        }
        return codes;
    }
};

template <class T> __device__ void write_row(const Arguments& given) {
    const u32 threads = blockDim.x / ROWS, own = ROWS > 1 ? threadIdx.x / threads : 0;
    const u32 token = blockIdx.x * ROWS + own, k = given.k;
    const u32 first = 16 * (threadIdx.x - own * threads), stride = 16 * threads;
    const bool real = token < given.m;
    if (POWERS && !real) return;
    const char* const row = given.a + u64(token) * k * sizeof(T);
    Vector* const out = reinterpret_cast<Vector*>(given.new_a + u64(token) * k);
    if constexpr (SAME<T, fp8>) {
        for (u32 at = first; at < k; at += stride) out[at / 16] = load<16>(row + at, real);
    } else {
        u32 largest = 0;
        if constexpr (!BLOCKWISE) {  // the second pass finds the row in L1
            for (u32 at = first; at < k; at += stride)
                largest = max(largest, Sixteen<T>(row, at, real).largest());
            largest = block_max(largest);
        }
        // A warp stays together to the end, for its shuffles.
#pragma unroll 1
        for (u32 at = first; at - threadIdx.x % 32 * 16 < k; at += stride) {
            const Sixteen<T> values(row, at, real && at < k);
            if constexpr (BLOCKWISE) {
                largest = values.largest();
#pragma unroll
                for (int lanes = 1; lanes < STEP / 16; lanes *= 2)
                    largest = max(largest, __shfl_xor_sync(WHOLE_WARP, largest, lanes));
            }
            if (at >= k) continue;
            const float found = widen(T{(unsigned short)largest});
            float amax = found < LEAST_AMAX ? LEAST_AMAX : found;
            // 448 is 1.75 times a power of two. NaN and infinity stay, as do the few values just below it.
            if (POWERS && amax < 0x1p127f)
                amax = __uint_as_float((__float_as_uint(amax) + 0x1fffff & 0x7f800000) | 0x600000);
            out[at / 16] = values.quantised(LARGEST_E4M3 / amax);
            if (BLOCKWISE ? at % STEP == 0 : at == 0)
                given.new_scale_a[token + at / STEP * given.padded_a.along] = amax / LARGEST_E4M3;
        }
    }
}

extern "C" __global__ void __launch_bounds__(1024) fp8_operands(const __grid_constant__ Arguments given) {
    pdl_wait();
    pdl_launch_dependents();

    if (given.new_a) write_row<IN>(given);
    if constexpr (SAME<IN, fp8>) rewrite(given.new_scale_a, given.padded_a, given.scale_a, given.grid_a);
    rewrite(given.new_scale_b, given.padded_b, given.scale_b, given.grid_b);
}
