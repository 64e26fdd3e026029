// x is normalised before it is rounded to T, so that fp16 neither overflows nor loses small values. Each
// block therefore reads x once beforehand, while its first weights are on their way.
#pragma once
#include "fusion.cuh"
#include "reduce.cuh"

template <class T, int TOKENS> struct RmsNorm {
    const float (*squares)[TOKENS];  // by warp
    const NormNumbers* numbers;
    u32 k;
    float offset;

    // All threads call it, and only once.
    __device__ static RmsNorm of(const char* x, u32 m, u32 k, const NormNumbers& given) {
        constexpr int STRIDE = WARPS * 32 * 8, IN_FLIGHT = TOKENS < 4 ? 4 / TOKENS : 1;
        __shared__ float squares[WARPS][TOKENS];
        float sums[TOKENS] = {};
#pragma unroll 1
        for (u32 first = threadIdx.x * 8; first < k; first += IN_FLIGHT * STRIDE) {
#pragma unroll
            for (int own = 0; own < TOKENS * IN_FLIGHT; ++own) {
                const u32 token = own % TOKENS, at = first + own / TOKENS * STRIDE;
                const int valid = token < m ? 2 * min(int(k - at), 8) : 0;
                for (const T value : unpack<T>(load<16>(x + 2 * (u64(token) * k + at), valid)).at)
                    sums[token] += widen(value) * widen(value);
            }
        }
        lane_sums<32>(sums, [&](int token, float total) { squares[threadIdx.x / 32][token] = total; });
        __syncthreads();
        return {squares, &given, k, float(given.offset)};
    }

    __device__ float gain(u32 token) const {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) total += squares[warp][token];
        return numbers->gain(total, k);
    }

    __device__ Vector apply(const Vector& x, const Vector& weights, float gain) const {
        const auto values = unpack<T>(x), factors = unpack<T>(weights);
        const auto one = [&](int at) {
            return widen(values.at[at]) * gain * (widen(factors.at[at]) + offset);
        };
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) pairs.at[pair] = pair_of<T>(one(2 * pair), one(2 * pair + 1));
        return pairs;
    }
};
