// Copies x once for each of SIBLINGS weight matrices, with its columns in the order that the matrix has them.
// A block takes one row through shared memory. With NORM, the norm's weights are one more row.
#include "cp_async.cuh"

struct Arguments {
    IN* out;
    const IN *x, *norm;
    const char* scales[SIBLINGS];
    i64 order_at[SIBLINGS];  // bytes into the scales, or 0 for a matrix whose columns are in place
    i64 m, k;
};

constexpr int WIDTH = 16 / sizeof(IN);
using Values = Pack<IN, WIDTH>;
extern __shared__ Values row[];

extern "C" __global__ void __launch_bounds__(THREADS)
    gather_columns(const __grid_constant__ Arguments given) {
    // The product that follows waits for this kernel, and can prefetch its weights beside the one before.
    pdl_launch_dependents();
    const u32 lines = given.m + NORM, vectors = given.k / WIDTH, parts = (vectors + THREADS - 1) / THREADS;
    const u32 at = blockIdx.x % parts * THREADS + threadIdx.x, line = blockIdx.x / parts;
    const u32 sibling = line / lines, token = line % lines;
    const char* const orders = given.scales[sibling] + given.order_at[sibling];
    if (threadIdx.x == 0 && at == 0) {
        if (token == 0 && given.order_at[sibling]) prefetch(orders, 4 * given.k);
        if (token == given.m) prefetch(reinterpret_cast<const char*>(given.norm), 16 * vectors);
    }
    pdl_wait();
    Pack<u32, WIDTH> order;
#pragma unroll
    for (int own = 0; own < WIDTH; ++own) order.at[own] = at * WIDTH + own;
    if (given.order_at[sibling] && at < vectors) order = reinterpret_cast<const decltype(order)*>(orders)[at];
    const auto* const source =
        reinterpret_cast<const Values*>(token < given.m ? given.x + token * given.k : given.norm);
    for (u32 each = threadIdx.x; each < vectors; each += THREADS)
        cp_async(shared_address(row + each), source + each);
    cp_async_wait_all();
    __syncthreads();
    if (at >= vectors) return;
    Values gathered;
#pragma unroll
    for (int own = 0; own < WIDTH; ++own)
        gathered.at[own] = reinterpret_cast<const IN*>(row)[min(order.at[own], u32(given.k) - 1)];
    reinterpret_cast<Values*>(given.out)[u64(line) * vectors + at] = gathered;
}
