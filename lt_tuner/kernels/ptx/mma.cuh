// mma.sync, with the weights as its 16 rows and eight tokens as its columns.
#pragma once
#include "common.cuh"

// Two m16n8k16 on fp16 or bf16. Lane 4g + t gives rows g (`upper`) and g + 8 (`lower`) and token g. It gets
// tokens 2t and 2t + 1 of the upper row, and then of the lower.
template <class T>
__device__ void mma_sync(float* acc, const Vector& upper, const Vector& lower, const Vector& x) {
#define MMA_SYNC(TYPES)                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col." TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                             \
        : "r"(upper.at[at]), "r"(lower.at[at]), "r"(upper.at[at + 1]), "r"(lower.at[at + 1]), "r"(x.at[at]), \
          "r"(x.at[at + 1]))
#pragma unroll
    for (int at = 0; at < 4; at += 2) {
        if constexpr (SAME<T, bf16>)
            MMA_SYNC("f32.bf16.bf16.f32");
        else
            MMA_SYNC("f32.f16.f16.f32");
    }
}

// The same in four m16n8k8, for x in tf32, which has fp16's precision and fp32's range.
template <class T>
__device__ void mma_sync(float* acc, const Vector& upper, const Vector& lower, const Pack<float, 8>& x) {
    const auto bits = [](const Vector& row, int at) { return __float_as_uint(widen_all<T>(row).at[at]); };
#pragma unroll
    for (int at = 0; at < 8; at += 2)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
            "{%0,%1,%2,%3};"
            : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
            : "r"(bits(upper, at)), "r"(bits(lower, at)), "r"(bits(upper, at + 1)), "r"(bits(lower, at + 1)),
              "r"(__float_as_uint(x.at[at])), "r"(__float_as_uint(x.at[at + 1])));
}

__device__ inline float to_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

__device__ inline Vector ldmatrix_x4(u32 address) {
    Vector x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
                 : "r"(address)
                 : "memory");
    return x;
}

// The same where each 8x8 matrix is stored transposed.
__device__ inline Vector ldmatrix_x4_trans(u32 address) {
    Vector x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
                 : "r"(address)
                 : "memory");
    return x;
}
