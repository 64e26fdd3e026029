// Types, loads and PDL. No toolkit header is included: users have none, and they slow NVRTC down.
#pragma once

using i32 = int;
using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;
using fp32 = float;
struct fp16 {
    unsigned short bits;
};
struct bf16 {
    unsigned short bits;
};

constexpr u32 WHOLE_WARP = 0xffffffff;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <class T> __device__ T widen(T value) { return value; }
__device__ inline float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ inline float widen(fp16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

template <class T, class Wide> __device__ T narrow(Wide value) {
    T result;
    if constexpr (SAME<T, fp16>)
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    else if constexpr (SAME<T, bf16>)
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    else
        result = T(value);
    return result;
}

template <class T> __device__ u32 pair_of(float low, float high) {
    u32 pair;
    if constexpr (SAME<T, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The only bf16 arithmetic that sm_80 has. It keeps subnormals, on which the decoders rely.
template <class T> __device__ u32 fma_x2(u32 first, u32 second, u32 addend = 0x80008000) {
    u32 pair;
    if constexpr (SAME<T, bf16>)
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(first), "r"(second), "r"(addend));
    else
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(first), "r"(second), "r"(addend));
    return pair;
}

// Neighbouring elements that move in as few instructions as the hardware allows.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * (COUNT & -COUNT) : 16) Pack {
    T at[COUNT];
};

using Vector = Pack<u32, 4>;

template <class T> __device__ auto unpack(const Vector& vector) {
    Pack<T, 16 / sizeof(T)> elements;
    memcpy(&elements, &vector, 16);
    return elements;
}

template <class T> __device__ auto widen_all(const Vector& vector) {
    Pack<float, 16 / sizeof(T)> wide;
#pragma unroll
    for (int at = 0; at < 16 / sizeof(T); ++at) wide.at[at] = widen(unpack<T>(vector).at[at]);
    return wide;
}

// The power of two that brings a positive float with these bits to the top of fp16's range, as an exponent.
__device__ inline int fp16_headroom(u32 bits) { return min(14 + 127 - int(bits >> 23), 126); }
__device__ inline float two_to_the(int power) { return __int_as_float(power + 127 << 23); }

// 16 bytes in pieces of PIECE, to which the address is aligned. Bytes from `valid` on read as zero.
// ONCE keeps data that is never reread out of L1. No load is `.nc`: those may be moved above `pdl_wait`.
template <int PIECE, bool ONCE = false> __device__ Vector load(const char* address, int valid) {
    Vector vector{};
    if constexpr (PIECE == 16 && ONCE) {
        asm volatile(
            "{ .reg .pred wanted; setp.gt.s32 wanted, %5, 0;\n"
            "  @wanted ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
            : "+r"(vector.at[0]), "+r"(vector.at[1]), "+r"(vector.at[2]), "+r"(vector.at[3])
            : "l"(address), "r"(valid));
    } else if constexpr (PIECE == 16) {
        if (valid > 0) vector = *reinterpret_cast<const Vector*>(address);
    } else {
#pragma unroll
        for (int at = 0; at < 16; at += PIECE) {
            if (at >= valid) continue;
            if constexpr (PIECE == 8) {
                const auto pair = *reinterpret_cast<const Pack<u32, 2>*>(address + at);
                vector.at[at / 4] = pair.at[0], vector.at[at / 4 + 1] = pair.at[1];
            } else if constexpr (PIECE == 4) {
                vector.at[at / 4] = *reinterpret_cast<const u32*>(address + at);
            } else if constexpr (PIECE == 2) {
                vector.at[at / 4] |= u32(*reinterpret_cast<const unsigned short*>(address + at))
                                     << at % 4 * 8;
            } else {
                vector.at[at / 4] |= u32(*reinterpret_cast<const unsigned char*>(address + at)) << at % 4 * 8;
            }
        }
    }
    return vector;
}

// Keeps an address in registers, where the compiler would work it out again in every turn of a loop.
__device__ inline const char* pinned(const char* address) {
    u64 global = __cvta_generic_to_global(address);
    asm("" : "+l"(global));
    return static_cast<const char*>(__cvta_global_to_generic(global));
}

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Unlike __byte_perm, this heeds a selector's fourth bit, which asks for the byte's sign instead.
__device__ inline u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// Programmatic dependent launch (PDL): from Hopper on, a kernel starts while the last still runs, and must
// call this before it touches memory.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only after `pdl_wait`, so that whatever starts next overlaps this kernel and no earlier one.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// What is read only `once` should not push out of L2 what will be read again.
__device__ inline u64 l2_policy(bool once) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return once ? first : normal;
}

#ifndef EVICT_FIRST  // whether a kernel's weights get that policy
#define EVICT_FIRST 0
#endif

// Asks for memory to be brought into L2. Safe before `pdl_wait`, since the running kernel writes there
// too. Only whole aligned vectors inside the range are asked for.
__device__ inline void prefetch(const char* address, int bytes) {
#if __CUDA_ARCH__ >= 900
    const int skipped = -u64(address) % 16, whole = (bytes - skipped) & ~15;
    if (whole > 0 && EVICT_FIRST)
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address + skipped),
                     "r"(whole), "l"(l2_policy(true)));
    else if (whole > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + skipped), "r"(whole));
#endif
}
