// What a product with few tokens can do besides multiplying, in the same launch:
//   SIBLINGS weight matrices share x. Each block takes rows of one, and their results follow each other.
//   With a GATE there are two. Half of a block's warps take each, and the result is gate(first) * second.
//   With NORM, x is normalised. With RESIDUAL, one is added before the result is rounded.
#pragma once
#include "epilogue.cuh"

enum class Gate { NONE, SILU, GELU, GELU_TANH };  // in the order of GATES in problems/fusion.py

constexpr int SIDES = GATE ? 2 : 1, SIDE_WARPS = WARPS / SIDES;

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

    __device__ u32 of_warp() const { return GATE ? threadIdx.x / 32 / SIDE_WARPS : index; }
};

// The norm is x * gain * (offset + weight).
struct NormNumbers {
    double eps, offset;

    __device__ float gain(float squares, u32 k) const { return rsqrtf(squares / float(k) + float(eps)); }
};

__device__ inline float gated(float gate, float up) {
    if (Gate(GATE) == Gate::SILU) return silu(gate) * up;
    if (Gate(GATE) == Gate::GELU) return 0.5f * gate * erfcf(-0.7071067812f * gate) * up;
    return activate(gate, GELU_TANH) * up;
}
