// What the attention kernels share: their arguments, and how softmaxes over parts of the keys are joined.
// HALF is the type and SIZE the head size. GROUP query heads share a key head, and a sequence has TOKENS new
// tokens. Each pair of such a token and head is a row, and a block takes QUERY_TILES times eight rows.
#pragma once
#include "common.cuh"

// In elements. The last dimension is dense.
struct Strides {
    i64 batch, head, token;

    __device__ i64 operator()(u32 sequence, u32 of_head, u32 of_token) const {
        return sequence * batch + of_head * head + of_token * token;
    }
};

struct HeadNorm {
    double eps, offset;
};

// Four of a row's outputs over some of the keys: the sums of p * v and of p, where p = exp(score - max).
struct Partial {
    Pack<float, 4> acc;
    float max, sum, unused[2];
};

struct Arguments {
    Partial* partials;
    HALF *out, *keys, *values;
    const HALF *q, *k, *v;
    const i64* position;
    const MASK* mask;
    const TABLE *cos, *sin;
    const HALF *q_norm, *k_norm, *sinks;
    Strides of_keys, of_values, of_q, of_k, of_v, of_mask, of_cos, of_sin;
    i64 of_position, sequences, kv_heads, length, window, split_bits, parts, prefetched_tiles, late;
    double scale, soft_cap;
    HeadNorm q_numbers, k_numbers;
};

constexpr int ROWS = GROUP * TOKENS, BLOCK_ROWS = ROWS < 8 * QUERY_TILES ? ROWS : 8 * QUERY_TILES;
constexpr int ROW_BLOCKS = (ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS, BLOCK_PARTIALS = BLOCK_ROWS * SIZE / 4;
constexpr bool HAS_BIAS = SAME<MASK, HALF>;

// A bias of at most this hides its key. transformers' eager masks use it in place of -inf.
constexpr float LOWEST = SAME<HALF, bf16> ? -0x1.fep127f : -65504.f;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// Works an address out here, before `pdl_wait`. The compiler would put that off until its use.
template <class T> __device__ const T* early(const T* address) {
    u64 global = __cvta_generic_to_global(address);
    asm volatile("" : "+l"(global));
    return static_cast<const T*>(__cvta_global_to_generic(global));
}

// exp(score - max), which is 0 where nothing has been visible yet.
__device__ inline float weight_of(float score, float max) {
    float weight;
    asm("ex2.approx.ftz.f32 %0, %1;"
        : "=f"(weight)
        : "f"((score - fmaxf(max, -0x1.fffffep127f)) * 1.442695041f));
    return weight;
}

// Joins the first `count` of up to MOST partials, in order.
template <int MOST, class Get> __device__ Partial joined(u32 count, Get get) {
    Partial total{{}, minus_infinity()};
#pragma unroll
    for (int at = 0; at < MOST; ++at)
        if (at < count) total.max = fmaxf(total.max, get(at).max);
#pragma unroll
    for (int at = 0; at < MOST; ++at) {
        if (at >= count) continue;
        const Partial one = get(at);
        const float weight = weight_of(one.max, total.max);
        total.sum += weight * one.sum;
#pragma unroll
        for (int dim = 0; dim < 4; ++dim) total.acc.at[dim] += weight * one.acc.at[dim];
    }
    return total;
}

// One block's rows.
struct Rows {
    const Arguments& given;
    const u32 index, first = index % ROW_BLOCKS * BLOCK_ROWS;
    const u32 sequence = index / ROW_BLOCKS / u32(given.kv_heads),
              kv_head = index / ROW_BLOCKS % u32(given.kv_heads);

    // Rows past the last repeat it, and are never stored.
    __device__ u32 real(u32 row) const { return min(first + min(row, BLOCK_ROWS - 1), ROWS - 1); }
    __device__ u32 token(u32 row) const { return real(row) / GROUP; }
    __device__ u32 head(u32 row) const { return kv_head * GROUP + real(row) % GROUP; }
    __device__ const MASK* mask(u32 row) const {
        return given.mask + given.of_mask(sequence, head(row), token(row));
    }

    // The first new token's slot. The load is volatile, since one before `pdl_wait` must leave nothing in L1.
    __device__ i64 position() const {
        if (!UPDATE) return 0;
        const i64 slot = static_cast<const volatile i64*>(given.position)[sequence * given.of_position];
        return slot < 0 ? slot + given.length : slot;
    }

    // LOWEST swallows any score, so a row that has no other bias weighs all such keys alike.
    __device__ Partial of_hidden_keys(u32 row, u32 dim) const {
        Partial total{};
        const i64 first_new = position();
#pragma unroll 1
        for (u32 slot = 0; slot < given.length; ++slot) {
            if (widen(mask(row)[slot]) != LOWEST) continue;
            const HALF* value = UPDATE && u64(slot - first_new) < TOKENS
                                    ? given.v + given.of_v(sequence, kv_head, slot - first_new)
                                    : given.values + given.of_values(sequence, kv_head, slot);
            total.sum += 1;
#pragma unroll
            for (int at = 0; at < 4; ++at) total.acc.at[at] += widen(value[dim + at]);
        }
        return total;
    }

    // Takes the block's partial number `at`, over all keys. A row with no visible key gives zeros.
    __device__ void store(u32 at, Partial total) const {
        const u32 row = at / (SIZE / 4), dim = at % (SIZE / 4) * 4;
        if (first + row >= ROWS) return;
        if (given.sinks) {
            const Partial both[2] = {total, {{}, widen(given.sinks[head(row)]), 1}};
            total = joined<2>(2, [&](int which) { return both[which]; });
        }
        if constexpr (HAS_BIAS)
            if (total.sum == 0) total = of_hidden_keys(row, dim);
        const float* acc = total.acc.at;
        const float sum = total.sum == 0 ? 1 : total.sum;
        HALF* to =
            given.out + ((i64(sequence) * TOKENS + token(row)) * given.kv_heads * GROUP + head(row)) * SIZE;
        *reinterpret_cast<Pack<u32, 2>*>(to + dim) = {pair_of<HALF>(acc[0] / sum, acc[1] / sum),
                                                      pair_of<HALF>(acc[2] / sum, acc[3] / sum)};
    }
};
