// Hopper's wgmma, with 64 rows of weights, and N tokens from shared memory.
#pragma once
#include "common.cuh"

#if __CUDA_ARCH__ == 900
struct e4m3;

#define ACC_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define ACC_32 ACC_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define ACC_48 ACC_32 ",%21,%22,%23,%24,%25,%26,%27,%28"
#define ACC_64 ACC_48 ",%29,%30,%31,%32,%33,%34,%35,%36"
#define ACC_80 ACC_64 ",%37,%38,%39,%40,%41,%42,%43,%44"
#define ACC_96 ACC_80 ",%45,%46,%47,%48,%49,%50,%51,%52"
#define ACC_112 ACC_96 ",%53,%54,%55,%56,%57,%58,%59,%60"
#define ACC_128 ACC_112 ",%61,%62,%63,%64,%65,%66,%67,%68"
#define ACC_144 ACC_128 ",%69,%70,%71,%72,%73,%74,%75,%76"
#define ACC_160 ACC_144 ",%77,%78,%79,%80,%81,%82,%83,%84"
#define ACC_176 ACC_160 ",%85,%86,%87,%88,%89,%90,%91,%92"
#define ACC_192 ACC_176 ",%93,%94,%95,%96,%97,%98,%99,%100"
#define ACC_208 ACC_192 ",%101,%102,%103,%104,%105,%106,%107,%108"
#define ACC_224 ACC_208 ",%109,%110,%111,%112,%113,%114,%115,%116"
#define ACC_240 ACC_224 ",%117,%118,%119,%120,%121,%122,%123,%124"
#define ACC_256 ACC_240 ",%125,%126,%127,%128,%129,%130,%131,%132"
#define BIND(AT)                                                                               \
    "+f"(acc[AT]), "+f"(acc[AT + 1]), "+f"(acc[AT + 2]), "+f"(acc[AT + 3]), "+f"(acc[AT + 4]), \
        "+f"(acc[AT + 5]), "+f"(acc[AT + 6]), "+f"(acc[AT + 7])
#define BIND_16 BIND(0)
#define BIND_32 BIND_16, BIND(8)
#define BIND_48 BIND_32, BIND(16)
#define BIND_64 BIND_48, BIND(24)
#define BIND_80 BIND_64, BIND(32)
#define BIND_96 BIND_80, BIND(40)
#define BIND_112 BIND_96, BIND(48)
#define BIND_128 BIND_112, BIND(56)
#define BIND_144 BIND_128, BIND(64)
#define BIND_160 BIND_144, BIND(72)
#define BIND_176 BIND_160, BIND(80)
#define BIND_192 BIND_176, BIND(88)
#define BIND_208 BIND_192, BIND(96)
#define BIND_224 BIND_208, BIND(104)
#define BIND_240 BIND_224, BIND(112)
#define BIND_256 BIND_240, BIND(120)

// The five inputs are bound as outputs so as to come first, which gives `acc` the same numbers in every size.
#define WGMMA_OF(N, TYPES, OPERANDS) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" ACC_##N "}, " OPERANDS : INPUTS, BIND_##N)
#define WGMMA(N, OPERANDS)                                                                     \
    if constexpr (2 * COUNT == N && SAME<T, bf16>) WGMMA_OF(N, "k16.f32.bf16.bf16", OPERANDS); \
    if constexpr (2 * COUNT == N && SAME<T, fp16>) WGMMA_OF(N, "k16.f32.f16.f16", OPERANDS);   \
    if constexpr (2 * COUNT == N && SAME<T, e4m3>) WGMMA_OF(N, "k32.f32.e4m3.e4m3", OPERANDS);
// clang-format off
#define WGMMA_OF_ANY_SIZE(X) \
    WGMMA(16, X) WGMMA(32, X) WGMMA(48, X) WGMMA(64, X) WGMMA(80, X) WGMMA(96, X) WGMMA(112, X) WGMMA(128, X) \
    WGMMA(144, X) WGMMA(160, X) WGMMA(176, X) WGMMA(192, X) WGMMA(208, X) WGMMA(224, X) WGMMA(240, X) WGMMA(256, X)
// clang-format on

// For weights in registers. It leaves `acc` as `mma_sync` does, for each eight tokens in turn. The FIRST
// product replaces what `acc` holds.
template <class T, bool FIRST = false, int COUNT>
__device__ void wgmma(float (&acc)[COUNT], u32 upper0, u32 lower0, u32 upper1, u32 lower1, u64 descriptor) {
#define INPUTS "+r"(upper0), "+r"(lower0), "+r"(upper1), "+r"(lower1), "+l"(descriptor)
    if constexpr (FIRST) {
        WGMMA_OF_ANY_SIZE("{%0,%1,%2,%3}, %4, 0, 1, 1, 0;")
    } else {
        WGMMA_OF_ANY_SIZE("{%0,%1,%2,%3}, %4, 1, 1, 1, 0;")
    }
#undef INPUTS
}

// For weights in shared memory, whose lines of 128 bytes run ALONG_K or else across their 64 rows.
template <class T, bool ALONG_K, int COUNT>
__device__ void wgmma(float (&acc)[COUNT], u64 weights, u64 tokens) {
    u32 unused[3] = {};
#define INPUTS "+l"(weights), "+l"(tokens), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2])
    if constexpr (ALONG_K) {
        WGMMA_OF_ANY_SIZE("%0, %1, 1, 1, 1, 0, 0;")
    } else {
        WGMMA_OF_ANY_SIZE("%0, %1, 1, 1, 1, 1, 0;")
    }
#undef INPUTS
}

// For FP8 weights and tokens in shared memory.
template <bool FIRST, class T = e4m3, int COUNT>
__device__ void wgmma_fp8(float (&acc)[COUNT], u64 weights, u64 tokens) {
    u32 unused[3] = {};
#define INPUTS "+l"(weights), "+l"(tokens), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2])
    if constexpr (FIRST) {
        WGMMA_OF_ANY_SIZE("%0, %1, 0, 1, 1;")
    } else {
        WGMMA_OF_ANY_SIZE("%0, %1, 1, 1, 1;")
    }
#undef INPUTS
}

// For the 128-byte swizzle, with 1,024 bytes from each eight lines to the next. Its unit is 16 bytes.
__device__ inline u64 wgmma_descriptor(u32 address, u32 offset) {
    constexpr u64 LAYOUT = u64(1) << 62 | u64(1024 / 16) << 32 | 1 << 16;
    return LAYOUT | (address & 0x3ffff) / 16 + offset / 16;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving work on these registers across a fence or a wait.
template <int COUNT> __device__ void fence_registers(float (&values)[COUNT]) {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

__device__ inline void fence_registers(Vector& pairs) {
#pragma unroll
    for (u32& pair : pairs.at) asm volatile("" : "+r"(pair)::"memory");
}
#endif
