// What the tiled scans share. The input is rows of `inner` columns, cut into tiles that are COLUMNS wide. A new
// sum starts (at a "head") every `length` rows. IN, SUM and OUT are types; SEGMENTED is 0 if only row 0 is a head.
//
// A tile learns the sum before it from a fixed tree, so the order of addition never depends on timing. Level 0
// has each tile's sum since its last head; level l + 1 has the same for each RADIX entries of level l, and is
// written by their last tile. A tile reads at most RADIX - 1 entries on each of LEVELS levels, and no chain forms.
// It waits only for earlier blocks, which the hardware starts first.
#pragma once
#include "common.cuh"

// Each word has 32 bits of the sum under a mark, so that it needs no fence. All are zero at the launch.
using Entry = Pack<u64, sizeof(SUM) / 4>;

struct Arguments {
    OUT* out;
    const IN* in;
    Entry* entries;
    i64 rows, length, inner, tiles;
    i64 share, ahead;  // in bytes
    i64 pause;
};

// Blocks end in order, so they would all wait, and then all load, by turns. To keep memory busy meanwhile, each
// prefetches its share of the input that lies a few megabytes on.
__device__ inline void prefetch_ahead(const Arguments& arguments) {
    if (threadIdx.x || !arguments.ahead) return;
    const i64 start = blockIdx.x * arguments.share + arguments.ahead;
    const i64 left = arguments.rows * arguments.inner * i64(sizeof(IN)) - start;
    if (left > 0) prefetch(reinterpret_cast<const char*>(arguments.in) + start, min(left, arguments.share));
}

// Where the heads lie in a tile, in 32 bits however long the sums are.
template <int TILE_ROWS> struct Heads {
    static constexpr int LONG = 1 << 24;
    u32 period = LONG, phase, first_tile = 0;  // the last holds the head of this tile's first row

    __device__ Heads(const Arguments& arguments, u32 tile) : phase(tile > 0) {
        if (!SEGMENTED) return;
        const u64 start = u64(tile) * TILE_ROWS, since = start % arguments.length, until = arguments.length - since;
        first_tile = (start - since) / TILE_ROWS;
        if (arguments.length <= LONG) period = arguments.length, phase = since;
        else phase = since && until < TILE_ROWS ? LONG - until : since > 0;
    }

    // Rows from the last head to this row of the tile. If that head is in an earlier tile, at least row + 1.
    __device__ int since(int row) const { return SEGMENTED ? (phase + row) % period : phase + row; }
};

// Scans down the lanes that are WIDTH apart, each of which stands for `span` rows, back as far as `reach` rows.
template <int WIDTH> __device__ SUM scan_lanes(SUM value, int reach = 0, int span = 0) {
    const int place = threadIdx.x % 32 / WIDTH;
#pragma unroll
    for (int distance = 1; distance < 32 / WIDTH; distance *= 2) {
        const SUM earlier = __shfl_up_sync(WHOLE_WARP, value, distance * WIDTH);
        if (place >= distance && (!SEGMENTED || reach >= distance * span)) value += earlier;
    }
    return value;
}

__device__ inline SUM from_last_lane(SUM value) {
    if (COLUMNS > 16) return value;
    return __shfl_sync(WHOLE_WARP, value, (32 / COLUMNS - 1) * COLUMNS + threadIdx.x % 32 % COLUMNS);
}

__device__ inline void publish(Entry* entry, SUM sum) {
    u32 parts[sizeof(SUM) / 4];
    memcpy(parts, &sum, sizeof(SUM));
#pragma unroll
    for (int part = 0; part < sizeof(SUM) / 4; ++part)
        asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(&entry->at[part]), "l"(1ull << 32 | parts[part]));
}

// With no entry to read, a published zero.
__device__ inline Entry peek(const Entry* entry) {
    Entry seen;
#pragma unroll
    for (int part = 0; part < sizeof(SUM) / 4; ++part) {
        seen.at[part] = 1ull << 32;
        if (entry) asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen.at[part]) : "l"(&entry->at[part]));
    }
    return seen;
}

__device__ inline SUM await_entry(const Entry* entry, Entry seen, u32 pause) {
    constexpr int PARTS = sizeof(SUM) / 4;
    while (!((seen.at[0] & seen.at[PARTS - 1]) >> 32)) {
        if (pause) __nanosleep(pause);
        seen = peek(entry);
    }
    const u32 parts[2] = {u32(seen.at[0]), u32(seen.at[PARTS - 1])};
    SUM sum;
    memcpy(&sum, parts, sizeof(SUM));
    return sum;
}

// Called by one whole warp, each lane with its column's first entry, or null if it has no column.
// Publishes `total`, and returns the sum from the head of the tile's first row up to the tile.
__device__ inline SUM look_back(const Arguments& arguments, Entry* column, u32 tile, u32 first_tile, SUM total, bool has_head) {
    constexpr int RADIX = 1 << RADIX_BITS, LANES = 32 / COLUMNS, EACH = (RADIX - 2) / LANES + 1;
    const int place = threadIdx.x % 32 / COLUMNS;
    const u32 last_tile = arguments.tiles - 1;  // nothing reads its sums, so it has no entries

    const auto entry = [&](int level, u32 index) {
        u64 before = 0;
#pragma unroll
        for (int lower = 0; lower < level; ++lower) before += last_tile >> lower * RADIX_BITS;
        return column + (before + index) * arguments.inner;
    };
    const auto wanted = [&](int level, int turn) -> const Entry* {
        const u32 own = tile >> level * RADIX_BITS, index = own / RADIX * RADIX + turn * LANES + place;
        return column && index < own && index >= first_tile >> level * RADIX_BITS ? entry(level, index) : nullptr;
    };

    bool publishes = column && place == 0 && tile < last_tile;
    if (publishes) publish(entry(0, tile), total);
    // Where registers allow, all levels are asked for at once.
    Entry seen[LEVELS ? LEVELS : 1][EACH];
#pragma unroll
    for (int level = 0; level < LEVELS; ++level)
        if (EACH == 1) seen[level][0] = peek(wanted(level, 0));

    SUM prefix = 0;
#pragma unroll
    for (int level = 0; level < LEVELS; ++level) {
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn)
            if (EACH > 1) seen[level][turn] = peek(wanted(level, turn));
        SUM sum = 0;
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn) sum += await_entry(wanted(level, turn), seen[level][turn], arguments.pause);
        prefix += from_last_lane(scan_lanes<COLUMNS>(sum));
        const u32 own = tile >> level * RADIX_BITS;
        publishes &= own % RADIX == RADIX - 1;
        if (publishes) publish(entry(level + 1, own / RADIX), has_head ? total : prefix + total);
    }
    return prefix;
}

// A tile's sums, in shared memory. Each warp writes its own since its last head, and then all call `complete`.
struct Totals {
    SUM of_warp[WARPS][COLUMNS], before_tile[COLUMNS];

    // At the end of the first `count` warps, whose last row is `reach` rows from its head.
    __device__ SUM of_warps(int count, int column, int reach, int span) const {
        SUM sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp)
            if (warp < count && (!SEGMENTED || reach >= (count - 1 - warp) * span)) sum += of_warp[warp][column];
        return sum;
    }

    template <int TILE> __device__ void complete(const Arguments& arguments, const Heads<TILE>& heads, u32 tile, i64 first_column) {
        __syncthreads();
        if (!LEVELS) return;
        if (threadIdx.x < 32) {
            const int column = threadIdx.x % COLUMNS, reach = heads.since(TILE - 1);
            const bool works = threadIdx.x < 32 / COLUMNS * COLUMNS && first_column + column < arguments.inner;
            Entry* entries = works ? arguments.entries + first_column + column : nullptr;
            const SUM total = of_warps(WARPS, column, reach, TILE / WARPS);
            const SUM prefix = look_back(arguments, entries, tile, heads.first_tile, total, reach < TILE);
            if (threadIdx.x < COLUMNS) before_tile[column] = prefix;
        }
        __syncthreads();
    }

    // Up to a warp's first row, which is `since` rows from its head.
    __device__ SUM before(int warp, int column, int since, int span) const {
        const SUM in_tile = of_warps(warp, column, since - 1, span);
        return LEVELS && since > warp * span ? before_tile[column] + in_tile : in_tile;
    }
};
