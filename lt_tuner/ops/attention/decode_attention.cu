// Attention of a few new tokens to a KV cache. With UPDATE, their k and v join the cache first.
//
// All warps that share a key head take its tiles of 16 slots in turn, and skip those in which no key is
// visible. So any length, window or padding is spread evenly, and nothing depends on the host's knowing it.
// The warps' results are joined in the block, then in its cluster, and with several `parts` by
// attention_join. Keys and values go straight to registers. Without a ring in shared memory, the products
// before and after fit on the same SM, and overlap this launch.
//
// With MASKED, a MASK of bools or of biases says what is visible, for each head if MASK_HEADS. Its rows are
// aligned to MASK_ACCESS bytes. Without one, attention is causal. With DENSE_SLOTS, no gap lies between
// slots.
#include "mbarrier.cuh"
#include "new_tokens.cuh"

constexpr int TILE = 16, KEY_VECTORS = (SIZE + 31) / 32, VALUE_VECTORS = (SIZE + 63) / 64;
constexpr bool ROWS_SEE_ALIKE = !HAS_BIAS && !MASK_HEADS && (TOKENS == 1 || !(MASKED || UPDATE));

// One m16n8k16, with `a` in the instruction's own order.
__device__ inline void mma_m16n8k16(float (&acc)[4], const Vector& a, u32 low, u32 high) {
#define MMA_M16N8K16(TYPES)                                                                                 \
    asm("mma.sync.aligned.m16n8k16.row.col." TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                            \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(low), "r"(high))
    if constexpr (SAME<HALF, bf16>)
        MMA_M16N8K16("f32.bf16.bf16.f32");
    else
        MMA_M16N8K16("f32.f16.f16.f32");
}

// Leaves the vector as it was unless `wanted`, which saves clearing it for each tile.
__device__ inline void load_over(Vector& vector, const HALF* address, bool wanted) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;\n"
        "  @wanted ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(vector.at[0]), "+r"(vector.at[1]), "+r"(vector.at[2]), "+r"(vector.at[3])
        : "l"(address), "r"(u32(wanted)));
}

// A bit for each element that lets its key be seen.
__device__ inline u32 visible_in(const Vector& mask) {
    u32 bits = 0;
#pragma unroll
    for (int at = 0; at < (HAS_BIAS ? 8 : 4); ++at) {
        if constexpr (HAS_BIAS) {
            bits |= u32(!(widen_all<HALF>(mask).at[at] <= LOWEST)) << at;
        } else {
            const u32 nonzero = (mask.at[at] | (mask.at[at] & 0x7f7f7f7f) + 0x7f7f7f7f) & 0x80808080;
            bits |= nonzero * 0x00204081 >> 28 << 4 * at;
        }
    }
    return bits;
}

// A bit for each of a tile's slots from `begin` up to `end`.
__device__ inline u32 slots_between(int first, int begin, int end) {
    const auto below = [&](int slot) { return (1u << min(max(slot - first, 0), TILE)) - 1; };
    return below(end) & ~below(begin);
}

// `visible` has a bit for each slot that any row sees. The others are never read, so they may hold anything.
struct Tile {
    u32 first, visible, is_new;
};

// A warp's tiles. Its lanes look at 32 of them at a time.
struct Tiles {
    const Rows& rows;
    const int position, length;
    const u32 stride;
    u32 ahead, pending = 0, of_lane = 0;

    __device__ u32 visible_from(int first) const {
        const int window = rows.given.window;
        if (!MASKED && UPDATE)
            return slots_between(first, window ? position + 1 - window : 0, position + TOKENS);
        u32 visible = MASKED ? 0 : ~0u;
#pragma unroll 4
        for (int at = 0; MASKED && at < TOKENS * (MASK_HEADS ? GROUP : 1); ++at) {
            const MASK* row =
                rows.given.mask +
                rows.given.of_mask(rows.sequence, rows.kv_head * GROUP + at / TOKENS, at % TOKENS);
#pragma unroll
            for (int start = 0; start < TILE; start += 16 / sizeof(MASK)) {
                const int valid = (length - first - start) * int(sizeof(MASK));
                visible |=
                    visible_in(load<MASK_ACCESS>(reinterpret_cast<const char*>(row + first + start), valid))
                    << start;
            }
        }
        return visible & slots_between(first, 0, length);
    }

    // After the last tile, nothing is visible.
    __device__ Tile next() {
        while (!pending) {
            if (ahead >= length) return {};
            of_lane = visible_from(ahead + threadIdx.x % 32 * stride);
            pending = __ballot_sync(WHOLE_WARP, of_lane), ahead += 32 * stride;
        }
        const u32 lane = __ffs(pending) - 1;
        pending &= pending - 1;
        const u32 first = ahead - (32 - lane) * stride;
        return {first, __shfl_sync(WHOLE_WARP, of_lane, lane),
                UPDATE ? slots_between(first, position, position + TOKENS) : 0};
    }
};

// A lane's share of a tile of keys or of values: VECTORS, STEP values apart, of each of SLOTS slots. A hidden
// slot keeps zeros or an earlier visible one, to which its weight of zero does no harm.
template <int SLOTS, int VECTORS, int STEP> struct Cached {
    const u32 first_slot, dim;
    const i64 pitch;
    const HALF* const start;
    Vector at[SLOTS][VECTORS] = {};

    __device__ Cached(const HALF* cache, const Strides& strides, const Rows& rows, u32 own_slot, u32 own_dim)
        : first_slot(own_slot),
          dim(own_dim),
          pitch(DENSE_SLOTS ? SIZE : strides.token),
          start(early(cache + strides(rows.sequence, rows.kv_head, 0) + own_slot * pitch + own_dim)) {}

    // As mma has them: slots g and g + 8 of the keys, and 2t, 2t + 1, 2t + 8 and 2t + 9 of the values.
    __device__ static int further(int index) { return SLOTS == 2 ? 8 * index : index / 2 * 8 + index % 2; }
    __device__ u32 slot(int index) const { return first_slot + further(index); }
    __device__ bool has(int vector) const {
        return (vector + 1) * STEP <= SIZE || vector * STEP + dim < SIZE;
    }

    __device__ void load(Tile tile) {
        const u32 wanted = (tile.visible & ~tile.is_new) >> first_slot;
        const HALF* first = start + tile.first * pitch;
#pragma unroll
        for (int index = 0; index < SLOTS; ++index)
#pragma unroll
            for (int vector = 0; vector < VECTORS; ++vector)
                load_over(at[index][vector], first + further(index) * pitch + STEP * vector,
                          has(vector) && wanted >> further(index) & 1);
    }

    // The new tokens come from shared memory, since another block may be the one that writes them.
    __device__ void take_new(Tile tile, int position, const NewTokens& staged, int first_head) {
        if (!tile.is_new) return;
#pragma unroll
        for (int index = 0; index < SLOTS; ++index) {
            const u32 token = tile.first + slot(index) - position;
#pragma unroll
            for (int vector = 0; vector < VECTORS; ++vector)
                if (token < TOKENS && tile.visible >> slot(index) & 1)
                    at[index][vector] = staged[first_head + token][(vector * STEP + dim) / 8];
        }
    }
};

using Keys = Cached<2, KEY_VECTORS, 32>;
using Values = Cached<4, VALUE_VECTORS, 64>;

struct WarpResult {
    Pack<float, 4> acc[BLOCK_ROWS][SIZE / 4];
    float max[BLOCK_ROWS], sum[BLOCK_ROWS];
};

// A warp's online softmax. Lane 4g + t scores row g of each tile of queries. The output is transposed, so
// that no half of an mma is wasted on few rows: there the lane has rows 2t and 2t + 1.
struct Softmax {
    const Rows& rows;
    const int position;
    const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const float scale = rows.given.scale, soft_cap = rows.given.soft_cap, inverse_cap = 1 / soft_cap;
    float max[QUERY_TILES], sum[QUERY_TILES] = {}, acc[QUERY_TILES][VALUE_VECTORS][4][4] = {};
    float scores[QUERY_TILES][4];

    __device__ Softmax(const Rows& own, int first_new) : rows(own), position(first_new) {
#pragma unroll
        for (float& each : max) each = minus_infinity();
    }

    // A tile of queries has only eight rows. So mma's upper rows take half of each vector, and its lower the
    // rest.
    __device__ void score(const Keys& keys, const NewTokens& staged) {
        // Keeps the compiler from holding all of q in registers.
        asm volatile("" ::: "memory");
#pragma unroll
        for (int queries = 0; queries < QUERY_TILES; ++queries) {
            float sums[2][2][4] = {};
#pragma unroll
            for (int vector = 0; vector < KEY_VECTORS; ++vector) {
                const Vector q = staged[min(8 * queries + group, BLOCK_ROWS - 1)][4 * vector + member];
#pragma unroll
                for (int at = 0; at < 4; ++at) {
                    const u32* key = keys.at[at / 2][vector].at + at % 2 * 2;
                    mma_m16n8k16(sums[at / 2][at % 2], q, key[0], key[1]);
                }
            }
#pragma unroll
            for (int at = 0; at < 4; ++at)
                scores[queries][at] = sums[at / 2][0][at % 2] + sums[at / 2][1][2 + at % 2];
        }
    }

    __device__ float logit(float product, u32 row, Tile tile, u32 at) const {
        const Arguments& given = rows.given;
        float score = __fmul_rn(product, scale);
        if (SOFT_CAP) score = soft_cap * tanhf(score * inverse_cap);
        bool is_visible = tile.visible >> at & 1;
        if constexpr (MASKED && !ROWS_SEE_ALIKE) {
            const float entry = is_visible ? widen(rows.mask(row)[tile.first + at]) : 0;
            is_visible &= HAS_BIAS ? !(entry <= LOWEST) : entry != 0;
            if (HAS_BIAS) score += entry;
        } else if (!ROWS_SEE_ALIKE) {
            const u32 age = position + rows.token(row) - (tile.first + at);
            is_visible &= age < u32(given.window ? given.window : given.length);
        }
        return is_visible ? score : minus_infinity();
    }

    __device__ void add(Tile tile, const Values& values) {
#pragma unroll
        for (int queries = 0; queries < QUERY_TILES; ++queries) {
            float p[4], larger = max[queries];
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                larger = fmaxf(
                    larger, p[at] = logit(scores[queries][at], 8 * queries + group, tile, values.slot(at)));
            }
#pragma unroll
            for (int lanes = 1; lanes < 4; lanes *= 2)
                larger = fmaxf(larger, __shfl_xor_sync(WHOLE_WARP, larger, lanes));
            const float fade = weight_of(max[queries], larger);
            max[queries] = larger, sum[queries] *= fade;
#pragma unroll
            for (float& each : p) sum[queries] += each = weight_of(each, larger);
            const float fades[2] = {__shfl_sync(WHOLE_WARP, fade, 8 * member),
                                    __shfl_sync(WHOLE_WARP, fade, 8 * member + 4)};
            const u32 low = pair_of<HALF>(p[0], p[1]), high = pair_of<HALF>(p[2], p[3]);
#pragma unroll
            for (int word = 0; word < 4 * VALUE_VECTORS; ++word) {
                float (&own)[4] = acc[queries][word / 4][word % 4];
                Vector transposed;
#pragma unroll
                for (int at = 0; at < 4; ++at) {
                    const auto of = [&](int slot) {
                        return values.at[at / 2 * 2 + slot][word / 4].at[word % 4];
                    };
                    transposed.at[at] = permute(of(0), of(1), at % 2 ? 0x7632 : 0x5410);
                    own[at] *= fades[at % 2];
                }
                mma_m16n8k16(own, transposed, low, high);
            }
        }
    }

    __device__ void spill(WarpResult& to) {
#pragma unroll
        for (int queries = 0; queries < QUERY_TILES; ++queries) {
#pragma unroll
            for (int lanes = 1; lanes < 4; lanes *= 2)
                sum[queries] += __shfl_xor_sync(WHOLE_WARP, sum[queries], lanes);
            if (const u32 row = 8 * queries + group; row < BLOCK_ROWS && member == 0)
                to.max[row] = max[queries], to.sum[row] = sum[queries];
#pragma unroll
            for (int at = 0; at < 4 * VALUE_VECTORS; ++at) {
                const int odd = at % 2, half = at / 2 % 2, vector = at / 4;
                const u32 row = 8 * queries + 2 * member + odd, dim = 64 * vector + 8 * group + 4 * half;
                const auto &low = acc[queries][vector][2 * half], &high = acc[queries][vector][2 * half + 1];
                if (row < BLOCK_ROWS && dim < SIZE)
                    to.acc[row][dim / 4] = {low[odd], low[2 + odd], high[odd], high[2 + odd]};
            }
        }
    }
};

// Asks for the warp's first tiles while the kernel before is ending. A stale position only wastes that.
// Running ahead of the main loop in this way costs a tenth.
__device__ inline void prefetch_tiles(const Rows& rows, int first, int stride) {
    const Arguments& given = rows.given;
    const int lane = threadIdx.x % 32, slot = first + lane * stride;
    if (!UPDATE || !DENSE_SLOTS || lane >= given.prefetched_tiles) return;
    const int filled = min(u64(rows.position()), u64(given.length));
    if (slot >= filled) return;
    const HALF* starts[] = {given.keys + given.of_keys(rows.sequence, rows.kv_head, slot),
                            given.values + given.of_values(rows.sequence, rows.kv_head, slot)};
#pragma unroll
    for (const HALF* start : starts)
        prefetch(reinterpret_cast<const char*>(start), 2 * SIZE * min(TILE, filled - slot));
}

// Hands each of the block's partials to `keep` in one block of the cluster, joined over all of them.
template <class Get, class Keep>
__device__ void join_cluster(u32 split_bits, Partial* inbox, Get of_block, Keep keep) {
#if __CUDA_ARCH__ >= 900
    constexpr int MOST_SPLITS = 8;
    if (split_bits) {
        const u32 split = 1 << split_bits, rank = blockIdx.x & split - 1,
                  share = BLOCK_PARTIALS + split - 1 >> split_bits;
        cluster_wait();
#pragma unroll 1
        for (u32 at = threadIdx.x; at < BLOCK_PARTIALS; at += WARPS * 32) {
            Partial& slot = inbox[rank * share + (at >> split_bits)];
            const Partial own = of_block(at);
            store_in_cluster(&slot.acc, at & split - 1, own.acc);
            store_in_cluster<4>(&slot.max, at & split - 1, {own.max, own.sum});
        }
        cluster_sync();
#pragma unroll 1
        for (u32 at = (threadIdx.x << split_bits) + rank; at < BLOCK_PARTIALS; at += WARPS * 32 << split_bits)
            keep(at, joined<MOST_SPLITS>(
                         split, [&](int sender) { return inbox[sender * share + (at >> split_bits)]; }));
        return;
    }
#endif
#pragma unroll 1
    for (u32 at = threadIdx.x; at < BLOCK_PARTIALS; at += WARPS * 32) keep(at, of_block(at));
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_AN_SM)
    decode_attention(const __grid_constant__ Arguments given) {
    __shared__ NewTokens staged;
    extern __shared__ WarpResult results[];  // and then the cluster's inbox
    const u32 split_bits = given.split_bits, blocks = u32(given.parts) << split_bits,
              block = blockIdx.x % blocks;
    const u32 warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    // Neighbouring tiles go to different SMs, since a short context has few.
    const u32 first = (warp * blocks + block) * TILE, stride = WARPS * blocks * TILE;
    const Rows rows{given, blockIdx.x / blocks};
    Keys keys(given.keys, given.of_keys, rows, group, 8 * member);
    Values values(given.values, given.of_values, rows, 2 * member, 8 * group);
    const HeadPlaces places(rows, threadIdx.x / HEAD_LANES);
#if __CUDA_ARCH__ >= 900
    if (split_bits) cluster_arrive_relaxed();
    prefetch_tiles(rows, first, stride);
#endif
    pdl_wait();
    // If `late`, the next kernel's prefetch fills the time in which this one only joins its results.
    if (!given.late) pdl_launch_dependents();

    const i64 position = rows.position();
    const HeadShare share(places);
    Tiles tiles{rows, int(position), int(given.length), stride, first};
    Tile tile = tiles.next();
    keys.load(tile), values.load(tile);
    // As torch's own index_copy does.
    if (UPDATE && (position < 0 || position > given.length - TOKENS)) __trap();
    stage_new_tokens(staged, rows, share, position, block == 0 && rows.first == 0);

    Softmax softmax(rows, position);
#pragma unroll 1
    while (tile.visible) {
        const Tile next = tiles.next();
        if (!next.visible) pdl_launch_dependents();
        keys.take_new(tile, position, staged, FIRST_K);
        softmax.score(keys, staged);
        keys.load(next);
        values.take_new(tile, position, staged, FIRST_V);
        softmax.add(tile, values);
        values.load(tile = next);
    }
    pdl_launch_dependents();
    softmax.spill(results[warp]);
    __syncthreads();

    const auto of_block = [&](u32 at) {
        const u32 row = at / (SIZE / 4);
        return joined<WARPS>(WARPS, [&](int from) {
            return Partial{results[from].acc[row][at % (SIZE / 4)], results[from].max[row],
                           results[from].sum[row]};
        });
    };
    join_cluster(split_bits, reinterpret_cast<Partial*>(results + WARPS), of_block,
                 [&](u32 at, Partial total) {
                     if (given.parts == 1)
                         rows.store(at, total);
                     else
                         given.partials[i64(blockIdx.x >> split_bits) * BLOCK_PARTIALS + at] = total;
                 });
}
