// Shares out a grouped product's tiles among persistent blocks, from offsets that only the device knows.
// Each warp works its block's tiles out by itself, and no block waits for another.
#pragma once
#include "reduce.cuh"

struct Tile {
    u32 group, first_token, tokens, first_column;
    bool has_whole_group;  // so that no other tile reads its weights
};

// A group is cut into as few tiles of up to BLOCK_TOKENS as it takes, all of about one height.
template <u32 COLUMNS> struct TileScheduler {
    const i32* const offsets;  // where each group's tokens end. Null for a single group
    const u32 groups, m, column_tiles;
    u32 index;                             // of the next tile, counted from `first_group`
    u32 first_group = 0, first_token = 0;  // of the 32 groups in hand; after the last tile, where all end

    __device__ bool next(Tile& tile) {
        const u32 lane = threadIdx.x % 32;
        for (; first_group < groups; first_group += 32) {
            // An offset that falls, or passes M, must not take a tile outside the tensors.
            const int given = first_group + lane >= groups ? 0 : offsets ? offsets[first_group + lane] : m;
            const u32 end = warp_scan(min(u32(max(given, int(first_token))), m),
                                      [](u32 low, u32 high) { return max(low, high); });
            const u32 below = __shfl_up_sync(WHOLE_WARP, end, 1), start = lane ? below : first_token;
            const u32 tiles = (end - start + BLOCK_TOKENS - 1) / BLOCK_TOKENS * column_tiles;
            const u32 through = warp_scan(tiles, [](u32 low, u32 high) { return low + high; });
            if (const u32 owners = __ballot_sync(WHOLE_WARP, index < through)) {
                const u32 owner = __ffs(owners) - 1;
                const auto its = [&](u32 value) { return __shfl_sync(WHOLE_WARP, value, owner); };
                tile =
                    in_group(first_group + owner, its(start), its(end - start), index - its(through - tiles));
                index += gridDim.x;
                return true;
            }
            index -= __shfl_sync(WHOLE_WARP, through, 31), first_token = __shfl_sync(WHOLE_WARP, end, 31);
        }
        return false;
    }

    // Neighbouring blocks share weights. The lowest part moves round, or the same blocks might always get it.
    __device__ static Tile in_group(u32 group, u32 start, u32 count, u32 index) {
        const u32 parts = (count + BLOCK_TOKENS - 1) / BLOCK_TOKENS, column_tile = index / parts;
        const u32 height = ((count + parts - 1) / parts + 15) & ~15,
                  above = (index + column_tile) % parts * height;
        return {group, start + above, min(height, count - above), column_tile * COLUMNS, parts == 1};
    }
};
