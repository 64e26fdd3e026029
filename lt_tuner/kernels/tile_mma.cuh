// Multiplies a warp's TILES of 16 decoded rows by all the tokens of a step in shared memory: with wgmma on
// Hopper, and with mma.sync elsewhere. Both leave the sums as `warp_mma` does, for each eight tokens in turn.
//
// `multiply` takes one word of each row, from `decoded(2 * tile)` and `decoded(2 * tile + 1)`. When it
// returns, the word before is finished with. The sums may be read after `settle`.
#pragma once
#include "token_ring.cuh"
#include "warp_mma.cuh"

constexpr int SUMS = BLOCK_TOKENS / 2;

#if __CUDA_ARCH__ == 900
#define SUMS_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define SUMS_32 SUMS_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define SUMS_64 SUMS_32 ",%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36"
#define SUMS_96 SUMS_64 ",%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52"
#define SUMS_128 SUMS_96 ",%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68"
#define SUMS_160 SUMS_128 ",%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84"
#define SUMS_192 SUMS_160 ",%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100"
#define SUMS_224 SUMS_192 ",%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116"
#define SUMS_256 SUMS_224 ",%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132"
#define BIND_16(AT)                                                                                 \
    "+f"(sums[AT]), "+f"(sums[AT + 1]), "+f"(sums[AT + 2]), "+f"(sums[AT + 3]), "+f"(sums[AT + 4]), \
        "+f"(sums[AT + 5]), "+f"(sums[AT + 6]), "+f"(sums[AT + 7])
#define BIND_32(AT) BIND_16(AT), BIND_16(AT + 8)
#define BIND_64(AT) BIND_32(AT), BIND_32(AT + 16)
#define BIND_96(AT) BIND_64(AT), BIND_32(AT + 32)
#define BIND_128(AT) BIND_64(AT), BIND_64(AT + 32)
#define BIND_192(AT) BIND_128(AT), BIND_64(AT + 64)
#define BIND_256(AT) BIND_128(AT), BIND_128(AT + 64)

// The inputs are bound as outputs so as to come first, which gives the sums the same numbers in every size.
#define GROUP_MMA_OF(N, TYPES)                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16." TYPES " {" SUMS_##N \
                 "}, {%0,%1,%2,%3}, %4, 1, 1, 1, 0;"                               \
                 : "+r"(upper0), "+r"(lower0), "+r"(upper1), "+r"(lower1), "+l"(descriptor), BIND_##N(0))
#define GROUP_MMA(N, TYPES) GROUP_MMA_OF(N, TYPES)

__device__ inline void group_mma(float (&sums)[SUMS], u32 upper0, u32 lower0, u32 upper1, u32 lower1,
                                 u64 descriptor) {
    if constexpr (BRAIN)
        GROUP_MMA(BLOCK_TOKENS, "f32.bf16.bf16");
    else
        GROUP_MMA(BLOCK_TOKENS, "f32.f16.f16");
}

// Stops the compiler from moving work on these registers across a fence or a wait.
template <int COUNT> __device__ void hold(float (&values)[COUNT]) {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

__device__ inline void hold(Vector& pairs) {
#pragma unroll
    for (u32& pair : pairs.at) asm volatile("" : "+r"(pair)::"memory");
}

template <class Decoded>
__device__ void multiply(float (&sums)[TILES][SUMS], Decoded decoded, u32 slot, int word) {
    // The 128-byte swizzle, and 1,024 bytes from each eight tokens to the next, in units of 16.
    constexpr u64 LAYOUT = u64(1) << 62 | u64(1024 / 16) << 32 | 1 << 16;
    const u64 descriptor = LAYOUT | (slot & 0x3ffff) / 16 + (word / 2 * PLANE_BYTES + word % 2 * 64) / 16;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        Vector upper = decoded(2 * tile), lower = decoded(2 * tile + 1);
        hold(upper), hold(lower), hold(sums[tile]);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        group_mma(sums[tile], upper.at[0], lower.at[0], upper.at[1], lower.at[1], descriptor);
        group_mma(sums[tile], upper.at[2], lower.at[2], upper.at[3], lower.at[3], descriptor + 2);
        // This pair runs while the next is decoded.
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    }
}

__device__ inline void settle(float (&sums)[TILES][SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (auto& tile : sums) hold(tile);
}
#else
template <class Decoded>
__device__ void multiply(float (&sums)[TILES][SUMS], Decoded decoded, u32 slot, int word) {
    Vector rows[2 * TILES];
#pragma unroll
    for (int index = 0; index < 2 * TILES; ++index) rows[index] = decoded(index);
    const u32 token = threadIdx.x % 8, vector = word % 2 * 4 + threadIdx.x / 8 % 4;
    const u32 first = slot + word / 2 * PLANE_BYTES + token * 128 + (vector ^ token) * 16;
#pragma unroll
    for (int eight = 0; eight < BLOCK_TOKENS / 8; ++eight) {
        Vector x;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
                     : "r"(first + 1024 * eight)
                     : "memory");
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
            warp_mma(&sums[tile][4 * eight], rows[2 * tile], rows[2 * tile + 1], x);
    }
}

__device__ inline void settle(float (&)[TILES][SUMS]) {}
#endif
