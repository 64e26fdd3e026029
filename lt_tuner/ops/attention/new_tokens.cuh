// Brings a block's q, and the new k and v, into shared memory, and the latter two into the cache.
// With NORM, q and k are normalised. RoPE then turns their first ROPE values: each of the first half with its
// like in the second or, if INTERLEAVED, with its neighbour. PAIRED tables have one entry for both.
#pragma once
#include "attention.cuh"

// A head is read by so many lanes, of which each takes eight values. Those past SIZE hold zeros.
constexpr int HEAD_LANES = SIZE <= 64 ? 8 : SIZE <= 128 ? 16 : 32;
constexpr int FIRST_K = BLOCK_ROWS, FIRST_V = FIRST_K + TOKENS, HEADS = UPDATE ? FIRST_V + TOKENS : FIRST_K;

// The padding keeps two rows' reads in different banks.
using NewTokens = Vector[HEADS][HEAD_LANES + 4];

// Where a lane's share of one head lies.
struct HeadPlaces {
    u32 index, dim;
    const HALF *x, *weights;
    const TABLE *of_cos, *of_sin;

    __device__ int to_partner() const { return int(dim) < ROPE / 2 ? ROPE / 2 : -ROPE / 2; }
    __device__ bool is_q() const { return index < FIRST_K; }
    __device__ bool is_v() const { return index >= FIRST_V; }
    __device__ bool turns() const { return int(dim) < ROPE && !is_v(); }
    __device__ u32 token(const Rows& rows) const {
        return is_q() ? rows.token(index) : (index - FIRST_K) % TOKENS;
    }

    __device__ HeadPlaces(const Rows& rows, u32 head) : index(head), dim(threadIdx.x % HEAD_LANES * 8) {
        const Arguments& given = rows.given;
        const u32 sequence = rows.sequence, token = this->token(rows);
        x = early(dim + (is_q()   ? given.q + given.of_q(sequence, rows.head(index), token)
                         : is_v() ? given.v + given.of_v(sequence, rows.kv_head, token)
                                  : given.k + given.of_k(sequence, rows.kv_head, token)));
        weights = (is_q() ? given.q_norm : given.k_norm) + dim;
        if constexpr (ROPE > 0) {
            const u32 entry = !PAIRED ? dim : INTERLEAVED ? dim / 16 * 8 : dim % (ROPE / 2);
            of_cos = early(given.cos + given.of_cos(sequence, 0, token) + entry);
            of_sin = early(given.sin + given.of_sin(sequence, 0, token) + entry);
        }
    }
};

// That share itself. It is loaded when it is made, so that other loads can follow before its use.
struct HeadShare : HeadPlaces {
    static constexpr int TABLE_VECTORS = sizeof(TABLE) / 2;
    Vector own, partner, own_weights, partner_weights, cos[TABLE_VECTORS], sin[TABLE_VECTORS];

    __device__ HeadShare(const HeadPlaces& places) : HeadPlaces(places) {
        const auto vector = [](const void* at, bool wanted) {
            return load<16, true>(static_cast<const char*>(at), wanted);
        };
        const bool is_real = index < HEADS && dim < SIZE;
        own = vector(x, is_real);
        if (NORM) own_weights = vector(weights, is_real);
        if (ROPE && !INTERLEAVED) partner = vector(x + to_partner(), turns());
        if (ROPE && !INTERLEAVED && NORM) partner_weights = vector(weights + to_partner(), turns());
#pragma unroll
        for (int at = 0; ROPE && at < TABLE_VECTORS; ++at)
            cos[at] = vector(of_cos + 4 * at, turns()), sin[at] = vector(of_sin + 4 * at, turns());
    }

    __device__ float entry(const Vector (&table)[TABLE_VECTORS], int at) const {
        constexpr int EACH = 8 / TABLE_VECTORS;
        const auto get = [&](int which) { return widen_all<TABLE>(table[which / EACH]).at[which % EACH]; };
        return !(PAIRED && INTERLEAVED) ? get(at) : dim % 16 ? get(4 + at / 2) : get(at / 2);
    }

    // All lanes of a warp call it.
    __device__ Vector finished(const Arguments& given) const {
        auto x = widen_all<HALF>(own), other = x;
        if (ROPE && !INTERLEAVED) other = widen_all<HALF>(partner);
        if constexpr (NORM) {
            float squares = 0;
#pragma unroll
            for (int at = 0; at < 8; ++at) squares += x.at[at] * x.at[at];
#pragma unroll
            for (int lanes = HEAD_LANES / 2; lanes; lanes /= 2)
                squares += __shfl_xor_sync(WHOLE_WARP, squares, lanes);
            const HeadNorm numbers = is_q() ? given.q_numbers : given.k_numbers;
            const float gain = rsqrtf(squares / SIZE + float(numbers.eps)), offset = numbers.offset;
#pragma unroll
            for (int at = 0; at < 8; ++at) {
                x.at[at] *= gain * (offset + widen_all<HALF>(own_weights).at[at]);
                if (ROPE && !INTERLEAVED)
                    other.at[at] *= gain * (offset + widen_all<HALF>(partner_weights).at[at]);
            }
        }
        auto turned = x;
        if (ROPE && turns()) {
#pragma unroll
            for (int at = 0; at < 8; ++at) {
                const bool is_first = INTERLEAVED ? at % 2 == 0 : int(dim) < ROPE / 2;
                const float second = INTERLEAVED ? x.at[at ^ 1] : other.at[at];
                turned.at[at] = x.at[at] * entry(cos, at) + (is_first ? -second : second) * entry(sin, at);
            }
        }
        Vector result;
#pragma unroll
        for (int at = 0; at < 4; ++at)
            result.at[at] = pair_of<HALF>(turned.at[2 * at], turned.at[2 * at + 1]);
        // q's words are in the order in which Softmax::score hands them to mma.
        return is_v()   ? own
               : is_q() ? Vector{result.at[0], result.at[2], result.at[1], result.at[3]}
                        : result;
    }
};

// `share` is the thread's first. One block of those with the same key head `writes` the cache.
__device__ inline void stage_new_tokens(NewTokens& to, const Rows& rows, HeadShare share, u32 position,
                                        bool writes) {
    constexpr int AT_ONCE = WARPS * 32 / HEAD_LANES;
    const Arguments& given = rows.given;
#pragma unroll 1
    for (int done = 0; done < HEADS; done += AT_ONCE) {
        if (done) share = HeadPlaces(rows, share.index + AT_ONCE);
        const Vector result = share.finished(given);
        if (share.index >= HEADS) continue;
        to[share.index][share.dim / 8] = result;
        if (!writes || share.is_q() || share.dim >= SIZE) continue;
        const u32 slot = position + share.token(rows);
        HALF* cached = share.is_v() ? given.values + given.of_values(rows.sequence, rows.kv_head, slot)
                                    : given.keys + given.of_keys(rows.sequence, rows.kv_head, slot);
        *reinterpret_cast<Vector*>(cached + share.dim) = result;
    }
    __syncthreads();
}
