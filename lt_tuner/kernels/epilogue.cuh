// What is done to a product's fp32 sums before they are stored.
#pragma once
#include "common.cuh"

enum Activation : i64 { NONE, RELU, GELU_TANH, GELU };        // as ACTIVATIONS in problems/problem.py
enum class Gate { NONE, SILU, GELU, GELU_TANH, SWIGLU_OAI };  // as EXPERT_GLUS in problems/fusion.py

// The numbers of gpt-oss's GLU.
struct Swiglu {
    double limit, alpha;
};

__device__ inline float activate(float value, Activation activation) {
    if (activation == RELU) return value < 0 ? 0 : value;  // keeps NaN, as torch does
    if (activation == NONE) return value;
    if (activation == GELU) return 0.5f * value * (1 + erff(0.7071067812f * value));
    return 0.5f * value * (1 + tanhf(0.7978845608f * (value + 0.044715f * value * value * value)));
}

__device__ inline float silu(float value) { return __fdividef(value, 1 + __expf(-value)); }

__device__ inline float gated(Gate kind, float gate, float up, const Swiglu& numbers = {}) {
    if (kind == Gate::SWIGLU_OAI) {  // which keeps NaN, as torch's clamp does
        const float limit = numbers.limit, capped = gate > limit ? limit : gate;
        return __fdividef(capped, 1 + __expf(-float(numbers.alpha) * capped)) * (1 + (up > limit    ? limit
                                                                                      : up < -limit ? -limit
                                                                                                    : up));
    }
    if (kind == Gate::SILU) return silu(gate) * up;
    if (kind == Gate::GELU) return 0.5f * gate * erfcf(-0.7071067812f * gate) * up;
    return activate(gate, GELU_TANH) * up;
}

// A global scale is a number, or lies on the device.
__device__ inline float alpha_of(const float* on_device, double number) {
    return on_device ? *on_device : float(number);
}
