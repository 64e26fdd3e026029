// Has a block's first two warpgroups take turns at the tensor cores. Left alone, they multiply at the same
// time, and then leave the cores idle while both add to their totals.
#pragma once
#include "common.cuh"

struct Turns {
    static constexpr u32 FIRST_BARRIER = 3;

    __device__ static void await() {
        asm volatile("bar.sync %0, 256;" ::"r"(FIRST_BARRIER + threadIdx.x / 128) : "memory");
    }
    __device__ static void pass() {
        asm volatile("bar.arrive %0, 256;" ::"r"(FIRST_BARRIER + 1 - threadIdx.x / 128) : "memory");
    }

    __device__ static void start() {
        if (threadIdx.x >= 128) pass();
    }
    __device__ static void finish() {
        if (threadIdx.x < 128) await();
    }
};
