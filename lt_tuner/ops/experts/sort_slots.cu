// A counting sort of the slots by expert. Each block counts them all, so that it waits for no other, and
// places its share. The order within an expert may change between runs, but no token's result depends on its
// place.
//
// With TILE_TOKENS, it also cuts each expert's places into tiles of about one height, and leaves the rest of
// the `tile_count` empty.
#include "reduce.cuh"
#include "routing.cuh"

struct Arguments {
    i32* offsets;  // where each expert's places end, without tiles
    u32* tokens;   // of each place, likewise
    ExpertTile* tiles;
    i32* places;  // of each slot, or -1 if it is empty
    const ID* ids;
    i64 slots, share, tile_count;
};

constexpr int AT_ONCE = 8;

// Calls `visit(slot, expert)`, with -1 for an empty one.
template <class Visit>
__device__ void for_each_slot(const Arguments& given, u32 start, u32 end, Visit visit) {
#pragma unroll 1
    for (u32 first = start + threadIdx.x; first < end; first += AT_ONCE * blockDim.x) {
        ID ids[AT_ONCE];
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at) ids[at] = given.ids[min(first + at * blockDim.x, end - 1)];
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at)
            if (const u32 slot = first + at * blockDim.x; slot < end)
                visit(slot, is_expert(ids[at]) ? int(ids[at]) : -1);
    }
}

// The first warp calls it, for 32 experts at a time. It returns the number of tiles so far.
__device__ inline u32 cut_tiles(const Arguments& given, u32 before, u32 expert, u32 first_place, u32 count) {
    const u32 parts = (count + TILE_TOKENS - 1) / max(TILE_TOKENS, 1);
    const u32 end = before + warp_scan(parts, [](u32 low, u32 high) { return low + high; });
    const u32 height = min((count + parts - 1) / max(parts, 1) + 31 & ~31, TILE_TOKENS);
    for (u32 part = 0; blockIdx.x == 0 && part < parts; ++part)
        given.tiles[end - parts + part] = {expert, first_place + part * height,
                                           min(height, count - part * height)};
    return __shfl_sync(WHOLE_WARP, end, 31);
}

extern "C" __global__ void __launch_bounds__(1024, 1) sort_slots(const __grid_constant__ Arguments given) {
    __shared__ u32 earlier[EXPERTS],
        later[EXPERTS];  // counts of slots before this block's share, and from it on
    const u32 slots = given.slots, start = blockIdx.x * u32(given.share);
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x)
        earlier[expert] = later[expert] = 0;
    __syncthreads();
    pdl_wait(), pdl_launch_dependents();
    for_each_slot(given, 0, slots, [&](u32 slot, int expert) {
        if (expert >= 0) atomicAdd((slot < start ? earlier : later) + expert, 1);
    });
    __syncthreads();
    u32* const next_places = later;
    if (threadIdx.x < 32) {
        u32 before = 0, tiles = 0;
#pragma unroll 4
        for (u32 first = 0; first < EXPERTS; first += 32) {
            const u32 expert = first + threadIdx.x,
                      count = expert < EXPERTS ? earlier[expert] + later[expert] : 0;
            const u32 room = TILE_TOKENS ? count + 7 & ~7 : count;
            const u32 end = before + warp_scan(room, [](u32 low, u32 high) { return low + high; });
            if (expert < EXPERTS) next_places[expert] = end - (room - count) - later[expert];
            if (!TILE_TOKENS && expert < EXPERTS && blockIdx.x == 0) given.offsets[expert] = end;
            if (TILE_TOKENS) tiles = cut_tiles(given, tiles, expert, end - room, count);
            before = __shfl_sync(WHOLE_WARP, end, 31);
        }
        for (u32 at = tiles + threadIdx.x; TILE_TOKENS && blockIdx.x == 0 && at < given.tile_count; at += 32)
            given.tiles[at] = {};
    }
    __syncthreads();
    for_each_slot(given, start, min(start + u32(given.share), slots), [&](u32 slot, int expert) {
        const int place = expert < 0 ? -1 : int(atomicAdd(next_places + expert, 1));
        given.places[slot] = place;
        if (!TILE_TOKENS && place >= 0) given.tokens[place] = slot / TOP;
    });
}
