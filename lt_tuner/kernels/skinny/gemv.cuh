// What the gemv kernels share: out = activation(x @ weights + bias), for x of (m, k) and out of (m, n).
// IN and OUT are types. X_ACCESS and W_ACCESS are the bytes to which rows of x and of the weights are
// aligned. K_MAJOR is 1 for weights stored as (n, k), and 0 for (k, n). Only the former are fused, as in
// fusion.cuh. PADDED is 1 for one unfused product whose rows have gaps, since strides cost registers.
#pragma once
#include "skinny.cuh"

struct Arguments {
    OUT* out;
    const char* x;
    const char* weights[SIBLINGS];
    const OUT* bias[SIBLINGS];
    const char* norm;
    const OUT* residual;
    Routing routing;
    i64 m, n[SIBLINGS];
    i64 x_stride, weights_stride;  // of their rows, in elements
    Activation activation;
    NormNumbers norm_numbers;
    Schedule schedule;
};

constexpr i64 SIZE = sizeof(IN);
constexpr int ELEMENTS = 16 / SIZE;

struct Place {
    const char* address;
    int valid;
};

// A lane's view of COUNT rows that run along K, from `offset` on.
template <int COUNT> struct AlongK {
    const char* starts[COUNT];
    int length;

    // Rows past the last repeat it, and their sums are never stored.
    __device__ AlongK(const char* matrix, i64 rows, i64 k, i64 stride, i64 first_row, int row_step,
                      int offset)
        : length(k - offset) {
#pragma unroll
        for (int index = 0; index < COUNT; ++index)
            starts[index] =
                pinned(matrix + (min(first_row + index * row_step, rows - 1) * stride + offset) * SIZE);
    }

    __device__ Place operator()(int index, u32 at, int ahead) const {
        return {starts[index] + u64(at) * SIZE + ahead * SIZE,
                min(length - int(at) - ahead, ELEMENTS) * int(SIZE)};
    }
};

// A lane's view of one vector's width of weights stored as (k, n), from `offset` on. The index counts along
// K.
struct AlongN {
    const char* start;
    i64 pitch;
    int length, valid;

    __device__ AlongN(const char* matrix, i64 rows, i64 k, i64 stride, i64 first_row, int offset)
        : start(pinned(matrix + (offset * stride + first_row) * SIZE)),
          pitch(stride * SIZE),
          length(k - offset),
          valid(min(rows - first_row, i64(ELEMENTS)) * SIZE) {}

    __device__ Place operator()(int index, u32 at, int ahead) const {
        return {start + at * pitch + (ahead + index) * pitch, ahead + index < length - int(at) ? valid : 0};
    }
};

// What a lane reads in one step.
template <int WEIGHT_VECTORS, int X_VECTORS> struct Step {
    Vector weights[WEIGHT_VECTORS], x[X_VECTORS], norm;

    template <class Weights>
    __device__ static Step load(const Weights& weights_at, const AlongK<X_VECTORS>& x_at, u32 at, int ahead,
                                const char* norm = nullptr) {
        Step step;
#pragma unroll
        for (int index = 0; index < WEIGHT_VECTORS; ++index) {
            const Place place = weights_at(index, at, ahead);
            step.weights[index] = ::load<W_ACCESS, true>(place.address, place.valid);
        }
#pragma unroll
        for (int index = 0; index < X_VECTORS; ++index) {
            const Place place = x_at(index, at, ahead);
            step.x[index] = ::load<X_ACCESS>(place.address, place.valid);
        }
        if (NORM) step.norm = ::load<X_ACCESS>(norm + (u64(at) + ahead) * SIZE, x_at(0, at, ahead).valid);
        return step;
    }
};

// One block's operands. A "row" of weights is one output feature, however they are stored.
template <int ROW_COUNT, int TOKEN_COUNT> struct Block {
    static constexpr int ROWS = ROW_COUNT, TOKENS = TOKEN_COUNT;
    using Result = OUT;
    const Arguments& arguments;
    const Sibling sibling;
    const Slot slot;
    const i64 m, n, k, x_stride, weights_stride, batch, first_row;
    const char* const all_x;
    const char* const all_weights;
    const int lane = threadIdx.x % 32;
    const float norm_offset = arguments.norm_numbers.offset;

    __device__ Block(const Arguments& given, u32 batch_index, u32 block)
        : arguments(given),
          sibling(given.n, ROWS, block),
          slot(given.routing, batch_index),
          m(given.m),
          n(given.n[sibling.index]),
          k(given.schedule.k),
          x_stride(PADDED ? given.x_stride : k),
          weights_stride(PADDED ? given.weights_stride : (K_MAJOR ? k : n)),
          batch(batch_index),
          first_row(i64(sibling.block) * ROWS),
          all_x(given.x + slot.of_x * m * k * SIZE),
          all_weights(given.weights[sibling.of_warp()] +
                      slot.of_weights * n * k * SIZE * (TOP ? SIBLINGS : 1)) {}

    __device__ void prefetch(u32 at, int length) const {
        const int rows = min(n - first_row, i64(ROWS));
        if (NORM && blockIdx.x == 0 && threadIdx.x == 0)
            ::prefetch(arguments.norm + at * SIZE, length * SIZE);
        if (TOP) {
            for (int row = lane * SIDE_WARPS + threadIdx.x / 32 % SIDE_WARPS; row < rows;
                 row += SIDE_WARPS * 32)
                ::prefetch(all_weights + ((first_row + row) * k + at) * SIZE,
                           slot.is_empty ? 0 : length * SIZE);
        } else if (K_MAJOR) {
            for (int row = lane * WARPS + threadIdx.x / 32; row < rows; row += WARPS * 32)
#pragma unroll
                for (int side = 0; side < SIDES; ++side)
                    ::prefetch((GATE ? arguments.weights[side] : all_weights) +
                                   ((first_row + row) * weights_stride + at) * SIZE,
                               length * SIZE);
        } else if (threadIdx.x == 0 && weights_stride == n) {
            // All blocks together need one range of memory, so each asks for a share of that, not for its own
            // columns.
            ::prefetch(all_weights + (at * n + first_row * length) * SIZE, rows * length * SIZE);
        }
    }

    __device__ int tokens() const { return TOKENS == 1 ? 1 : m; }

    __device__ void store(int token, int row, float sum, float up = 0) const {
        const i64 column = first_row + row;
        if (column >= n) return;
        const auto biased = [&](u32 matrix, float value) {
            const OUT* const bias = arguments.bias[matrix];
            return bias ? value + widen((ADDEND ? bias + token * n : bias)[column]) : value;
        };
        sum = biased(sibling.index, sum);
        sum = GATE ? gated(Gate(GATE), sum, biased(SIBLINGS - 1, up)) : activate(sum, arguments.activation);
        const i64 at = m * sibling.columns_before + (batch * m + token) * n + column;
        arguments.out[at] = narrow<OUT>(RESIDUAL ? sum + widen(arguments.residual[at]) : sum);
    }
};
