// A mixture of EXPERTS. Each token has TOP slots, and each slot an expert's ID and a ROUTING_WEIGHT.
#pragma once
#include "common.cuh"

#ifndef TOP  // an ordinary product
#define TOP 0
#define EXPERTS 1
#define ID i32
#define ROUTING_WEIGHT fp32
#endif

struct Routing {
    const ID* ids;
    const ROUTING_WEIGHT* weights;
};

// A slot with any other id is empty.
__device__ inline bool is_expert(i64 id) { return u64(id) < EXPERTS; }

// Every kernel rounds an expert's result before it weighs it, as torch's layers do.
template <class T> __device__ float add_weighted(float total, float weight, T result) {
    return fmaf(weight, widen(result), total);
}

// Places of one expert that a block multiplies. Slots are sorted into places, and each expert's start at a
// multiple of eight, with which the tensor cores' swizzle repeats.
struct alignas(16) ExpertTile {
    u32 expert, first_place, tokens;
};
