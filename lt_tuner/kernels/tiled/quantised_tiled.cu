// out = activation(alpha * (x @ weights) + bias), for quantised weights and any number of tokens that
// quantised_stage has staged. With MATRICES at 2, out = silu(alpha1 * (x @ weights1)) * (alpha2 * (x @
// weights2)).
//
// Weights go from global memory to registers, a turn of UNROLL steps before they are decoded, and only x
// passes through shared memory. A lane's rows are neighbouring columns of the output, of each matrix in turn,
// so that it can apply SwiGLU and store them by itself. WHOLE says that n is a multiple of their number.
//
// With TOP, the weights are experts', each with its own alpha and biases, and `tiles` say which of the m
// places they multiply. Up may be the gate's matrix from `up_row` on. If the two cannot share a launch, the
// second has one matrix, and reads what the first has left in `gates`.
#include "epilogue.cuh"
#include "tile_pipeline.cuh"

#if !TOP
#define GATE 0
#endif

struct Arguments {
    OUT* out;
    const char* staged;
    const float* token_gains;
    u32* arrivals;
    Pack<float, 4>* parts;
    const ExpertTile* tiles;
    const float* gates;
    const BIAS* bias;
    const char *codes[MATRICES], *scales[MATRICES];
    const float* device_alphas[MATRICES];
    double alphas[MATRICES];
    i64 strides_codes[MATRICES], strides_scales[MATRICES];  // in bytes
    i64 m, n, k, token_tiles, column_tiles, steps, split;
    ScaleGrid grid;
    i64 stride_bias, up_row, prefetching_blocks, prefetched_steps;
    Swiglu swiglu;
};

constexpr int LANE_ROWS = 2 * TILES, LANE_COLUMNS = LANE_ROWS / MATRICES,
              COLUMNS = THREADS / 4 * LANE_COLUMNS;
constexpr u32 PAST_ANY_K = 1 << 30;

struct Tile {
    u32 index, part, batch, token_tile, first_column, first_step, steps;
    ExpertTile own;

    __device__ Tile(const Arguments& given) {
        const u32 split = given.split, down = given.token_tiles, across = given.column_tiles;
        index = blockIdx.x / split, part = blockIdx.x % split, batch = index / (down * across);
        const TilePlace place(index % (down * across), down, across);
        token_tile = place.tokens, first_column = place.column * COLUMNS;
        if constexpr (TOP > 0) {
            // This launch starts only after another has waited for the sort. L1 may still have older tiles.
            const uint4 words = __ldcg(reinterpret_cast<const uint4*>(given.tiles + token_tile));
            own = {words.x, words.y, words.z}, batch = own.expert;
        }
        const u32 turns = given.steps / UNROLL;
        first_step = turns * part / split * UNROLL;
        steps = turns * (part + 1) / split * UNROLL - first_step;
    }
};

// A lane's weights for one turn of the main loop.
struct Turn {
    Decoder::Packed steps[UNROLL][LANE_ROWS];
};

__device__ inline Turn load_turn(const Decoder (&rows)[LANE_ROWS], u32 at) {
    Turn turn;
#pragma unroll
    for (int step = 0; step < UNROLL; ++step)
#pragma unroll
        for (int row = 0; row < LANE_ROWS; ++row) turn.steps[step][row] = rows[row].load(at + step * STEP);
    return turn;
}

// An FP8 sum times the scales of its row and of its token. `tokens` has those of a tile, for one step.
template <int COUNT>
__device__ float scaled(const float (&acc)[TILES][COUNT], int tile, int own, const float (&rows)[LANE_ROWS],
                        const float* tokens) {
    const float token = SCALES_SUMS<IN> ? tokens[own / 4 * 8 + threadIdx.x % 4 * 2 + own % 2] : 1;
    return acc[tile][own] * token * rows[2 * tile + own / 2 % 2];
}

// Whether this block is its tile's last to finish. If so, it adds up all their sums, in a fixed order.
template <int COUNT>
__device__ bool gather(float (&acc)[TILES][COUNT], const Arguments& given, const Tile& tile) {
    constexpr int FOURS = TILES * COUNT / 4;
    const auto sum = [&](int four, int at) -> float& { return acc[4 * four / COUNT][4 * four % COUNT + at]; };
    auto* const parts =
        given.parts + tile.index * given.split * (TILES * ACC_COUNT / 4) * THREADS + threadIdx.x;
#pragma unroll
    for (int four = 0; four < FOURS; ++four) {
        parts[(tile.part * FOURS + four) * THREADS] = {sum(four, 0), sum(four, 1), sum(four, 2),
                                                       sum(four, 3)};
#pragma unroll
        for (int at = 0; at < 4; ++at) sum(four, at) = 0;
    }
    __threadfence();
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        last = atomicAdd(given.arrivals + tile.index, 1) == given.split - 1;
        __threadfence();
    }
    if (!__syncthreads_or(last)) return false;
#pragma unroll(FOURS > 8 ? 1 : 16 / FOURS)
    for (u32 part = 0; part < given.split; ++part)
#pragma unroll
        for (int four = 0; four < FOURS; ++four) {
            const float4 other =
                __ldcg(reinterpret_cast<const float4*>(parts + (part * FOURS + four) * THREADS));
            sum(four, 0) += other.x, sum(four, 1) += other.y, sum(four, 2) += other.z,
                sum(four, 3) += other.w;
        }
    return true;
}

template <int COUNT>
__device__ void store(const float (&acc)[TILES][COUNT], const Arguments& given, const Tile& tile,
                      u32 column) {
    constexpr float GAINS = GAIN<Decoder> * GAIN<IN>;
    if (column >= given.n) return;
    const int columns = WHOLE ? LANE_COLUMNS : min(given.n - column, i64(LANE_COLUMNS));
    float alphas[MATRICES], biases[LANE_ROWS];
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix)
        alphas[matrix] = TOP && given.device_alphas[matrix]
                             ? given.device_alphas[matrix][tile.batch]
                             : alpha_of(given.device_alphas[matrix], given.alphas[matrix]);
    const BIAS* const bias = given.bias + (TOP ? tile.batch * given.stride_bias : 0);
#pragma unroll
    for (int row = 0; row < LANE_ROWS; ++row)
        biases[row] = given.bias && row / MATRICES < columns
                          ? widen(bias[column + row / MATRICES + row % MATRICES * given.n])
                          : 0;
    const u32 first_token = (TOP ? 0 : tile.token_tile * BLOCK_TOKENS) + threadIdx.x % 4 * 2;
    const i64 first_line = (TOP ? tile.own.first_place : tile.batch * given.m) + first_token;
    const int tokens = (TOP ? tile.own.tokens : given.m) - first_token;
    OUT* const first_out = given.out + first_line * given.n + column;
#pragma unroll
    for (int own = 0; own < COUNT / 2; ++own) {
        const int token = own / 2 * 8 + own % 2;
        if (token >= tokens) break;
        const float gain = SAME<IN, fp32> ? GAINS * given.token_gains[first_line + token] : GAINS;
        const auto product = [&](int row) {
            return acc[row / 2][own / 2 * 4 + row % 2 * 2 + own % 2] * gain * alphas[row % MATRICES];
        };
        Pack<OUT, LANE_COLUMNS> results;
#pragma unroll
        for (int at = 0; at < LANE_COLUMNS; ++at) {
            const float first = product(at * MATRICES);
            const int last = at * MATRICES + MATRICES - 1;
            float result;
            if constexpr (TOP && GATE) {
                const float gate =
                    MATRICES == 2
                        ? first + biases[2 * at]
                        : given.gates[(first_line + token) * given.n + column + min(at, columns - 1)];
                result = gated(Gate(GATE), gate, product(last) + biases[last], given.swiglu);
            } else {
                result = MATRICES == 1 ? activate(first + biases[at], Activation(ACTIVATION))
                                       : silu(first) * product(last);
            }
            results.at[at] = narrow<OUT>(result);
        }
        OUT* const out = first_out + token * given.n;
        if constexpr (WHOLE) *reinterpret_cast<Pack<OUT, LANE_COLUMNS>*>(out) = results;
#pragma unroll
        for (int at = 0; !WHOLE && at < LANE_COLUMNS; ++at)
            if (at < columns) out[at] = results.at[at];
    }
}

// wgmma's width is part of the instruction, so experts have a loop for each.
template <int WIDTH> __device__ void product(const Arguments& given, const Tile& tile) {
    constexpr int COUNT = WIDTH / 2, NARROWER = WIDTH - (WIDTH > 64 ? 32 : BLOCK_TOKENS > 16 ? 16 : 8);
    if constexpr (TOP && NARROWER)
        if (tile.own.tokens <= NARROWER) return product<NARROWER>(given, tile);
    const u32 n = given.n, column = tile.first_column + threadIdx.x / 4 * LANE_COLUMNS,
              first_k = tile.first_step * STEP;
    const i64 first_slot = (tile.batch * given.token_tiles + tile.token_tile) * given.steps + tile.first_step;
    const u32 pitch = 128 * given.m;
    const Ring ring(TOP ? Staged{given.staged + u64(tile.first_step) * 2 * pitch + 128 * tile.own.first_place,
                                 pitch, 128 * tile.own.tokens}
                        : Staged{given.staged + first_slot * SLOT_BYTES},
                    tile.steps);
    const u32 up_row = TOP ? given.up_row : 0;
    const auto first_row_of = [&](int index) { return GATE && index == MATRICES - 1 ? up_row : 0; };
    Decoder rows[LANE_ROWS];
#pragma unroll
    for (int index = 0; index < MATRICES; ++index) {
        const Matrix matrix{given.codes[index] + tile.batch * given.strides_codes[index],
                            given.scales[index] + tile.batch * given.strides_scales[index], n + up_row,
                            u32(given.k), given.grid};
        if (TOP && blockIdx.x < given.prefetching_blocks)
            Decoder::prefetch(
                matrix, tile.first_column + first_row_of(index), min(n - tile.first_column, COLUMNS), first_k,
                min(min(tile.steps, u32(given.prefetched_steps)) * STEP, matrix.k - min(first_k, matrix.k)));
        // Rows past the last repeat it, and are never stored.
#pragma unroll
        for (int at = 0; at < LANE_COLUMNS; ++at)
            rows[at * MATRICES + index] =
                Decoder(matrix, min(column + at, n - 1) + first_row_of(index), threadIdx.x % 4);
    }
    pdl_wait();
    pdl_launch_dependents();

    ring.start();
    Turn next = load_turn(rows, first_k);
    float acc[TILES][COUNT] = {}, row_scales[LANE_ROWS];
#pragma unroll
    for (int row = 0; SCALES_SUMS<Decoder> && !BLOCKWISE && row < LANE_ROWS; ++row)
        row_scales[row] = given.grid.load(given.scales[0] + (TOP ? tile.batch * given.strides_scales[0] : 0),
                                          min(column + row, n - 1) + first_row_of(0), 0);
#pragma unroll 1
    for (u32 first = 0; first < tile.steps; first += UNROLL) {
        // ptxas gives all of a loop's loads one scoreboard, so to wait for any is to wait for the newest. A
        // turn is therefore moved aside whole before the next is asked for.
        const Turn turn = next;
        next = load_turn(rows, first + UNROLL < tile.steps ? first_k + (first + UNROLL) * STEP : PAST_ANY_K);
#pragma unroll
        for (int place = 0; place < UNROLL; ++place) {
            const u32 step = first + place, slot = ring.acquire(step);
            float of_step[TILES][COUNT] = {};
            decltype(Decoder::prepared({})) factors[LANE_ROWS];
#pragma unroll
            for (int row = 0; row < LANE_ROWS; ++row)
                factors[row] = Decoder::prepared(turn.steps[place][row].scales);
#pragma unroll
            for (int word = 0; word < 4; ++word) {
                const auto decoded = [&](int row) {
                    return Decoder::decode(turn.steps[place][row].word(word), word, factors[row]);
                };
                multiply(BLOCKWISE ? of_step : acc, decoded, slot, word);
                if (word == 0) ring.release_last(step);
                if (word == 1) ring.refill(step);
            }
#if BLOCKWISE
#pragma unroll
            for (int row = 0; row < LANE_ROWS; ++row)
                row_scales[row] = given.grid.value(turn.steps[place][row].scales);
            wait_for_products(of_step);
#pragma unroll
            for (int own = 0; own < TILES * COUNT; ++own)
                acc[own / COUNT][own % COUNT] +=
                    scaled(of_step, own / COUNT, own % COUNT, row_scales,
                           given.token_gains + (first_slot + step) * BLOCK_TOKENS);
#endif
        }
    }
    wait_for_products(acc);
#pragma unroll
    for (int own = 0; SCALES_SUMS<Decoder> && !BLOCKWISE && own < TILES * COUNT; ++own)
        acc[own / COUNT][own % COUNT] =
            scaled(acc, own / COUNT, own % COUNT, row_scales,
                   given.token_gains + (first_slot - tile.first_step) * BLOCK_TOKENS);
    if (given.split == 1 || gather(acc, given, tile)) store(acc, given, tile, column);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    quantised_tiled(const __grid_constant__ Arguments given) {
    const Tile tile(given);
    // A launch must not end before the last one, since the next waits for it alone.
    if (TOP && !tile.own.tokens) return pdl_wait();
    product<BLOCK_TOKENS>(given, tile);
}
