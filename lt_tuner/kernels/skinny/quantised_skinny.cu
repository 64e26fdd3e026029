// out = activation(alpha * (x @ weights) + bias), for quantised weights and a few tokens, in one launch.
// It may be fused, as in fusion.cuh. If GATHERED, each matrix has an x of its own, with the norm's weights
// after it, `stride_x` apart. Experts each have an alpha and biases, and their up may be the gate's matrix
// from `up_row` on.
//
// Work is shared out as in skinny.cuh. Decoding takes too long for loads to wait on it, though,
// so each warp has UNROLL steps in flight at all times, and asks for a tile as soon as it has read one.
#include "mma.cuh"
#include "skinny.cuh"
#include "warp_queue.cuh"
#include "x_prologue.cuh"

struct Arguments {
    OUT* out;
    const char *x, *x_scales, *codes[SIBLINGS], *scales[SIBLINGS];
    const BIAS* bias[SIBLINGS];
    const float* device_alpha[SIBLINGS];
    const char* norm;
    const OUT* residual;
    Routing routing;
    double alpha[SIBLINGS];
    i64 m, n[SIBLINGS], stride_x, stride_codes[SIBLINGS], stride_scales[SIBLINGS];  // strides are in bytes
    ScaleGrid x_grid, grid[SIBLINGS];
    NormNumbers norm_numbers;
    Schedule schedule;
    i64 up_row;
    Swiglu swiglu;
};

constexpr int MATRICES = GATE ? 2 : 1;  // that a block has a bias and an alpha for

using Four = Pack<float, 4>;
// The padding keeps the tokens that a warp writes at once in different banks.
using WarpSums = Four[BLOCK_TOKENS][BLOCK_ROWS / 4 + 1];

union Shared {
    Stage<Largest> stages[WARPS][UNROLL];
    WarpSums sums[WARPS];
};
extern __shared__ __align__(128) Shared shared[];

// A block's share of the residual. It is read while the first weights arrive, so that the end need not wait.
using Residual = OUT[BLOCK_TOKENS][BLOCK_ROWS];

__device__ inline void load_residual(Residual& to, const Arguments& given, u32 first_row) {
    const u32 rows = min(u32(given.n[0]) - first_row, BLOCK_ROWS);
#pragma unroll
    for (u32 first = 0; first < BLOCK_TOKENS * BLOCK_ROWS; first += WARPS * 32) {
        const u32 token = (first + threadIdx.x) / BLOCK_ROWS, row = (first + threadIdx.x) % BLOCK_ROWS;
        if (token < given.m && row < rows)
            to[token][row] = given.residual[token * given.n[0] + first_row + row];
    }
}

// The sides of a block may have different experts, so each warp applies its own to its sums.
struct ExpertTerms {
    float alpha = 1, biases[2 * TILES] = {};

    __device__ void load(const Arguments& given, const Slot& slot, u32 index, u32 first_row) {
        if (slot.is_empty) return;
        if (given.device_alpha[index]) alpha = given.device_alpha[index][slot.of_weights];
        if (!given.bias[0] || threadIdx.x / 32 % SIDE_WARPS) return;
        const u32 n = given.n[0];
        const BIAS* const own = given.bias[0] + (u64(slot.of_weights) * MATRICES + index) * n;
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row)
            biases[row] = widen(own[min(first_row + 8 * row + threadIdx.x % 32 / 4, n - 1)]);
    }

    __device__ void apply(float (&acc)[TILES][EIGHTS][4]) const {
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row) {
            float& sum = acc[row / 2][0][row % 2 * 2];  // of the only token
            sum = sum * GAIN<Decoder> * alpha + biases[row];
        }
    }
};

__device__ inline void spill(const float (&acc)[TILES][EIGHTS][4], WarpSums& to, u32 tokens) {
    const u32 group = threadIdx.x % 32 / 4;
#pragma unroll
    for (int own = 0; own < 2 * EIGHTS; ++own) {
        const u32 token = own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
        if (token >= tokens) continue;
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row)
            to[token][2 * row + group / 4].at[group % 4] = acc[row / 2][own / 2][row % 2 * 2 + own % 2];
    }
}

__device__ inline void store(const Arguments& given, const Sibling& sibling, const float (&alphas)[MATRICES],
                             const SlotWeights& slot_weights, float gain, i64 line, u32 column,
                             const Pack<Four, SIDES>& sums, const OUT* residual) {
    const u32 n = given.n[sibling.index];
    Pack<OUT, 4> results;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        const auto product = [&](int side) {
            if (TOP) return sums.at[side].at[at];
            const BIAS* const biases = given.bias[sibling.index + side % MATRICES];
            const float bias =
                biases && column + at < n ? widen((ADDEND ? biases + line * n : biases)[column + at]) : 0;
            return sums.at[side].at[at] * (GAIN<Decoder> * gain) * alphas[side % MATRICES] + bias;
        };
        float result = GATE         ? gated(Gate(GATE), product(0), product(SIDES - 1), given.swiglu)
                       : SUMS_SLOTS ? slot_weights.sum<OUT>(product)
                                    : activate(product(0), Activation(ACTIVATION));
        if (RESIDUAL && column + at < n) result += widen(residual[at]);
        results.at[at] = narrow<OUT>(result);
    }
    OUT* const out = given.out + given.m * sibling.columns_before + line * n + column;
    if (n % 4 == 0 && column < n) *reinterpret_cast<Pack<OUT, 4>*>(out) = results;
#pragma unroll
    for (int at = 0; at < 4; ++at)
        if (n % 4 && column + at < n) out[at] = results.at[at];
}

template <class Format, class Packed>
__device__ void multiply(float (&acc)[EIGHTS][4], const Packed& upper, const Packed& lower,
                         const Vector (&x)[EIGHTS][4]) {
    const auto above = Format::prepared(upper.scales), below = Format::prepared(lower.scales);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        const Vector first = Format::decode(upper.word(word), word, above);
        const Vector second = Format::decode(lower.word(word), word, below);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; ++eight)
            mma_sync<HALF>(acc[eight], first, second, x[eight][word]);
    }
}

// The same where scales multiply a step's sums.
template <class Format, class Packed>
__device__ void multiply(float (&acc)[EIGHTS][4], const Packed& upper, const Packed& lower,
                         const Vector (&x)[EIGHTS][4], const StepScales& scales, int tile) {
    const float of_rows[2] = {scales.of_row(tile, 0), scales.of_row(tile, 1)};
    float sums[EIGHTS][4] = {};
    multiply<Format>(sums, upper, lower, x);
#pragma unroll
    for (int own = 0; own < 4 * EIGHTS; ++own)
        acc[own / 4][own % 4] +=
            sums[own / 4][own % 4] * scales.of_tokens[own / 4][own % 2] * of_rows[own / 2 % 2];
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    quantised_skinny(const __grid_constant__ Arguments given) {
    const Slice<STEP, 1> slice{given.schedule};
    const Sibling sibling(given.n, BLOCK_ROWS, slice.block);
    const u32 batch = slice.batch, first_row = sibling.block * BLOCK_ROWS, warp = slice.warp;
    const u32 k = slice.k, first = slice.first, stride = slice.stride;
    const Slot slot(given.routing, batch);
    const u32 up_row = TOP && GATE ? given.up_row : 0;
    const auto matrix_at = [&](u32 index) {
        return Matrix{given.codes[index] + slot.of_weights * given.stride_codes[TOP ? index : 0],
                      given.scales[index] + slot.of_weights * given.stride_scales[TOP ? index : 0],
                      u32(given.n[index] + up_row), k, given.grid[index]};
    };
    const Inputs inputs{matrix_at(sibling.of_warp()),
                        {given.x + (GATHERED ? sibling.of_warp() : slot.of_x) * given.stride_x,
                         given.x_scales, u32(given.m), k, given.x_grid},
                        first_row + sibling.of_warp() * up_row,
                        GATHERED ? given.norm + sibling.of_warp() * given.stride_x : given.norm};
    const auto prefetch_of = [&](u32 index, const Matrix& matrix, u32 at, u32 length) {
        WITH_DECODER_OF(index) {
            decoder.prefetch(matrix, inputs.first_row, min(matrix.rows - inputs.first_row, BLOCK_ROWS), at,
                             length);
        };
    };
    slice.start([&](u32 at, u32 length) {
        if (NORM && blockIdx.x == 0 && threadIdx.x == 0) prefetch(given.norm + 2 * u64(at), 2 * length);
        if constexpr (TOP > 0) {
            if (!slot.is_empty) prefetch_of(sibling.of_warp(), inputs.matrix, at, length);
        } else if constexpr (GATE)
            prefetch_of(0, matrix_at(0), at, length), prefetch_of(1, matrix_at(SIDES - 1), at, length);
        else
            prefetch_of(sibling.index, inputs.matrix, at, length);
    });

    Stage<Largest>* const own_stages = shared->stages[warp];
    WITH_DECODER_OF(sibling.of_warp()) {
        using Format = decltype(decoder);
        auto* const stages = reinterpret_cast<Stage<Format>*>(own_stages);
#pragma unroll
        for (int place = 0; place < UNROLL; ++place) {
            const typename Stage<Format>::Request request(stages[place], inputs, first + place * stride);
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) stages[place].ask_for(tile, request);
        }
    };
    float alphas[MATRICES];
#pragma unroll
    for (int side = 0; !TOP && side < MATRICES; ++side)
        alphas[side] = alpha_of(given.device_alpha[sibling.index + side], given.alpha[sibling.index + side]);
    __shared__ Residual residual;
    if (RESIDUAL) load_residual(residual, given, first_row);
    __shared__ SlotWeights slot_weights;
    if (SUMS_SLOTS) slot_weights.load(given.routing, slot);
    ExpertTerms terms;
    if (TOP) terms.load(given, slot, sibling.of_warp(), first_row);
    Prologue<IN> prologue{float(given.norm_numbers.offset)};

    float acc[TILES][EIGHTS][4] = {};
    WITH_DECODER_OF(sibling.of_warp()) {
        using Format = decltype(decoder);
        auto* const stages = reinterpret_cast<Stage<Format>*>(own_stages);
#pragma unroll 1
        for (u32 at = first, place = 0; at < k && !slot.is_empty;
             at += stride, place = place + 1 < UNROLL ? place + 1 : 0) {
            if (LATE && at + stride >= k) pdl_launch_dependents();
            Stage<Format>& stage = stages[place];
            const typename Stage<Format>::Request request(stage, inputs, at + UNROLL * stride);
            Vector x[EIGHTS][4];
            StepScales scales;
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                await_tiles<UNROLL * TILES - 1>();
                if (SCALES_SUMS<Decoder> && tile == 0) scales = stage.step_scales(inputs, at);
                if (tile == 0) prologue.apply(stage, scales);
#pragma unroll
                for (int own = 0; tile == 0 && own < 4 * EIGHTS; ++own)
                    x[own / 4][own % 4] = stage.tokens(own / 4, own % 4);
                const auto upper = stage.weights(tile, 0), lower = stage.weights(tile, 1);
                __syncwarp();
                stage.ask_for(tile, request);
                if constexpr (SCALES_SUMS<Decoder> || RESCALED)
                    multiply<Format>(acc[tile], upper, lower, x, scales, tile);
                else
                    multiply<Format>(acc[tile], upper, lower, x);
            }
        }
    };

    __shared__ Squares<BLOCK_TOKENS> squares;
    if (NORM) prologue.spill_squares(squares.of_warps[warp]);
    await_tiles<0>();
    __syncthreads();
    if (TOP) terms.apply(acc);
    spill(acc, shared->sums[warp], given.m);
    __syncthreads();
    const auto finish = [&](u32 token, u32 row, const Pack<Four, SIDES>& totals) {
        const float gain = NORM ? given.norm_numbers.gain(squares.total(token, 1 << slice.split_bits), k) : 1;
        store(given, sibling, alphas, slot_weights, gain, batch * given.m + token, first_row + row, totals,
              &residual[token][row]);
    };
    reduce_split_k<BLOCK_ROWS / 4>(shared->sums, given.m, slice, finish, NORM ? &squares : nullptr);
}
