// What a product can do besides multiplying, in the same launch:
//   SIBLINGS weight matrices share x. Each block takes rows of one, and their results follow each other.
//   With a GATE there are two. Half of a block's warps take each, and the result is gate(first) * second.
//   With NORM, x is normalised. With RESIDUAL, one is added before the result is rounded.
//   With ADDEND, each bias has a row for every token, as the result of a LoRA adapter does.
//   With TOP, the weights are experts', as in routing.cuh. A gate's batch is then one slot. The next launch's
//   is one token: each of its slots has a side of the block's warps, and the result is their weighted sum.
#pragma once
#include "epilogue.cuh"
#include "routing.cuh"

constexpr bool SUMS_SLOTS = TOP && !GATE;
constexpr int SIDES = GATE ? 2 : TOP ? TOP : 1, SIDE_WARPS = WARPS / SIDES;

__device__ inline u32 side_of_warp() { return threadIdx.x / 32 / SIDE_WARPS; }

// Which matrix of x and of the weights a side multiplies. Without experts, both are the batch's own.
struct Slot {
    u32 of_x, of_weights;
    bool is_empty = false;

    __device__ Slot(const Routing& routing, u32 batch, u32 side = side_of_warp())
        : of_x(batch), of_weights(batch) {
        if constexpr (TOP > 0) {
            // The second launch starts only after the gate's has waited, and so need not wait for the ids.
            if (GATE) pdl_wait();
            const u32 index = GATE ? batch : batch * TOP + side;
            const ID id = static_cast<const volatile ID*>(routing.ids)[index];
            is_empty = !is_expert(id), of_x = GATE ? batch / max(TOP, 1) : index,
            of_weights = is_empty ? 0 : id;
        }
    }
};

// A token's routing weights, in shared memory. They are read early, so that the end need not wait for them.
struct SlotWeights {
    float at[SIDES];

    __device__ void load(const Routing& routing, const Slot& slot) {
        if (threadIdx.x % (32 * SIDE_WARPS) == 0)
            at[side_of_warp()] = slot.is_empty ? 0 : widen(routing.weights[slot.of_x]);
    }

    template <class T, class Result> __device__ float sum(Result of_side) const {
        float total = 0;
#pragma unroll
        for (int side = 0; side < SIDES; ++side)
            total = add_weighted(total, at[side], narrow<T>(of_side(side)));
        return total;
    }
};

// Where one block's work lies among the matrices.
struct Sibling {
    u32 index = 0, block;    // of the matrix, or of the gate's; and among that matrix's blocks
    i64 columns_before = 0;  // of the other results

    __device__ Sibling(const i64 (&widths)[SIBLINGS], u32 rows, u32 among_all) : block(among_all) {
#pragma unroll
        for (int at = 0; !GATE && at + 1 < SIBLINGS; ++at) {
            const u32 blocks = (u32(widths[at]) + rows - 1) / rows;
            if (index == at && block >= blocks) ++index, block -= blocks, columns_before += widths[at];
        }
    }

    __device__ u32 of_warp() const { return GATE ? side_of_warp() : index; }
};

// The norm is x * gain * (offset + weight).
struct NormNumbers {
    double eps, offset;

    __device__ float gain(float squares, u32 k) const { return rsqrtf(squares / float(k) + float(eps)); }
};
