// A counting sort of the slots by expert, in one block. The order within an expert may change between runs,
// but no token's result depends on its place.
#include "reduce.cuh"
#include "routing.cuh"

struct Arguments {
    i32* offsets;  // where each expert's places end
    u32* tokens;   // of each place
    i32* places;   // of each slot, or -1 if it is empty
    const ID* ids;
    i64 slots;
};

constexpr int AT_ONCE = 8;

// Calls `visit(slot, expert)`, with -1 for an empty one.
template <class Visit> __device__ void for_each_slot(const Arguments& given, Visit visit) {
    const u32 slots = given.slots;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < slots; first += AT_ONCE * blockDim.x) {
        ID ids[AT_ONCE];
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at) ids[at] = given.ids[min(first + at * blockDim.x, slots - 1)];
#pragma unroll
        for (int at = 0; at < AT_ONCE; ++at)
            if (const u32 slot = first + at * blockDim.x; slot < slots)
                visit(slot, is_expert(ids[at]) ? int(ids[at]) : -1);
    }
}

extern "C" __global__ void __launch_bounds__(1024, 1) sort_slots(const __grid_constant__ Arguments given) {
    __shared__ u32 counts[EXPERTS];
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    __syncthreads();
    pdl_wait(), pdl_launch_dependents();
    for_each_slot(given, [&](u32, int expert) {
        if (expert >= 0) atomicAdd(counts + expert, 1);
    });
    __syncthreads();
    if (threadIdx.x < 32) {
        u32 before = 0;
#pragma unroll 4
        for (u32 first = 0; first < EXPERTS; first += 32) {
            const u32 expert = first + threadIdx.x, count = expert < EXPERTS ? counts[expert] : 0;
            const u32 through = warp_scan(count, [](u32 low, u32 high) { return low + high; });
            if (expert < EXPERTS)
                given.offsets[expert] = before + through, counts[expert] = before + through - count;
            before += __shfl_sync(WHOLE_WARP, through, 31);
        }
    }
    __syncthreads();
    for_each_slot(given, [&](u32 slot, int expert) {
        const int place = expert < 0 ? -1 : int(atomicAdd(counts + expert, 1));
        given.places[slot] = place;
        if (place >= 0) given.tokens[place] = slot / TOP;
    });
}
