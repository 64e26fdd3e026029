// The scales of an FP8 matrix, read where they lie and in the type that they have.
#pragma once
#include "common.cuh"

constexpr int STEP = 128;  // of K, in a block of scales and in a step of the main loops

enum class ScaleType { FP32, BF16, FP16, E8M0 };  // in the order of SCALE_DTYPES in scale_grid.py

// One scale covers 2^row_bits rows. Strides are in bytes, and zero where one scale covers all.
struct ScaleGrid {
    i64 row_bits, down, along;
    alignas(8) ScaleType type;

    __device__ u64 offset(u32 row, u32 step) const { return u64(row >> row_bits) * down + u64(step) * along; }
    __device__ u32 bytes() const { return type == ScaleType::FP32 ? 4 : type == ScaleType::E8M0 ? 1 : 2; }

    __device__ u32 bits_at(const char* address) const {
        if (bytes() == 4) return *reinterpret_cast<const u32*>(address);
        if (bytes() == 2) return *reinterpret_cast<const unsigned short*>(address);
        return *reinterpret_cast<const unsigned char*>(address);
    }

    __device__ float value(u32 bits) const {
        if (type == ScaleType::FP32) return __uint_as_float(bits);
        if (type == ScaleType::BF16) return __uint_as_float(bits << 16);
        if (type == ScaleType::FP16) return widen(fp16{(unsigned short)bits});
        // The fraction's top bit makes 2^-127 of the lowest exponent, and NaN of the highest.
        return __uint_as_float(bits << 23 | u32(bits == 0 || bits == 255) << 22);
    }

    __device__ float load(const char* scales, u32 row, u32 step) const {
        return value(bits_at(scales + offset(row, step)));
    }
};
