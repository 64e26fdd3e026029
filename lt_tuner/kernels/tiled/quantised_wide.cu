// out = alpha * (x @ weights) + bias on Hopper, for any number of tokens that quantised_stage has staged. It
// may be fused, as in fusion.cuh, though a norm is the staging's affair. There are COPIES of x: one, or one
// for each sibling.
//
// A producer of four warps keeps STAGES steps of x and of the weights on their way. Each other warp decodes
// its TILES into wgmma's first operand while the last word is being multiplied. The SPLIT blocks of a cluster
// share K, and then each adds up the sums of some of the tokens, in a fixed order. WHOLE says that every n is
// a multiple of four. The producer gives up registers, so that the others have CONSUMER_REGISTERS.
#include "fusion.cuh"
#include "tile_pipeline.cuh"
#include "weight_queue.cuh"

struct Arguments {
    OUT* out;
    const float* token_gains;
    const char *staged, *codes[SIBLINGS], *scales[SIBLINGS];
    const BIAS* bias[SIBLINGS];
    const float* device_alpha[SIBLINGS];
    const OUT* residual;
    double alpha[SIBLINGS];
    i64 m, n[SIBLINGS], k;
    i64 first_token, token_tiles, column_tiles;  // of the rows that have been staged
    i64 prefetched_steps;
    ScaleGrid grid[SIBLINGS];
};

constexpr u32 ROWS = 16 * TILES * WARPS, COLUMNS = ROWS / SIDES, SLOT_COPIES = GATE ? COPIES : 1;
constexpr bool RESCALED = !SAME<IN, HALF>;  // so that each token has a gain
// All start with an equal share of an SM's, which has 512 for each lane of a group.
constexpr int REGISTERS = GROUPS == 1 ? CONSUMER_REGISTERS : 512 / (GROUPS + 1) / 8 * 8,
              PRODUCER_REGISTERS = REGISTERS * (GROUPS + 1) - CONSUMER_REGISTERS * GROUPS;

// Each of the producer's four warps copies a quarter of the rows.
template <class Format> using Quarter = WeightStage<Format, GROUPS * TILES, false>;

struct Shared {
    union {
        struct {
            char x[STAGES][SLOT_COPIES * SLOT_BYTES];
            Quarter<Largest> weights[STAGES][4];
        };
        // The padding keeps the tokens that a warp writes at once in different banks.
        float sums[BLOCK_TOKENS][ROWS + 4];
    };
    Pack<float, 4> factors[ROWS / 4], biases[ROWS / 4];
    float token_gains[BLOCK_TOKENS];
    u64 full[STAGES], empty[STAGES];

    template <class Format> __device__ Quarter<Format>& quarter(u32 place, u32 index) {
        return reinterpret_cast<Quarter<Format>&>(weights[place][index]);
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host has asked for too little");

// What a block multiplies.
struct Work {
    const Arguments& given;
    const TilePlace tile{blockIdx.x / SPLIT, u32(given.token_tiles), u32(given.column_tiles)};
    const Sibling sibling{given.n, COLUMNS, tile.column};
    const u32 first_token = tile.tokens * BLOCK_TOKENS;  // among those staged
    const u32 k = given.k, all_steps = (k + STEP - 1) / STEP, rank = blockIdx.x % SPLIT;
    const u32 first_step = all_steps * rank / SPLIT, steps = all_steps * (rank + 1) / SPLIT - first_step;

    __device__ u32 index_of(u32 quarter) const { return GATE ? quarter / 2 : sibling.index; }
    __device__ Matrix matrix(u32 index) const {
        return {given.codes[index], given.scales[index], u32(given.n[index]), k, given.grid[index]};
    }

    // For the block's row `own`. Past the last, it is the first, and those sums are never stored.
    __device__ u32 row_of(u32 own) const {
        const u32 row = sibling.block * COLUMNS + own % COLUMNS;
        return row < u32(given.n[sibling.index]) ? row : 0;
    }

    __device__ void prefetch(u32 index) const {
        const Matrix own = matrix(index);
        const u32 at = first_step * STEP,
                  length = min(min(steps, u32(given.prefetched_steps)) * STEP, k - at);
        WITH_DECODER_OF(index) {
            decoder.prefetch(own, row_of(0), min(own.rows - row_of(0), COLUMNS), at, length);
        };
    }
};

template <class Format> __device__ void produce(Shared& shared, const Work& work, u32 quarter) {
    const Matrix matrix = work.matrix(work.index_of(quarter));
    const u32 first_row = work.row_of(quarter * (ROWS / 4));
    // A GLU's quarters 0 and 2 may each have a copy of x.
    const u64 slots_before =
        ((COPIES > 1 ? work.index_of(quarter) : 0) * work.given.token_tiles + work.tile.tokens) *
            work.all_steps +
        work.first_step;
    const char* const x = pinned(work.given.staged + slots_before * SLOT_BYTES);
    pdl_wait();
#pragma unroll 1
    for (u32 step = 0, place = 0, phase = 1; step < work.steps; ++step) {
        const u32 full = shared_address(shared.full + place);
        // A new barrier counts as having ended the phase before its first.
        mbarrier_wait(shared_address(shared.empty + place), phase);
        if (threadIdx.x % (128 / SLOT_COPIES) == 0) {
            mbarrier_arrive_expect_tx(full, SLOT_BYTES);
            cp_async_bulk_load(shared_address(shared.x[place]) + quarter / 2 * SLOT_BYTES,
                               x + u64(step) * SLOT_BYTES, SLOT_BYTES, full);
        }
        __syncwarp();
        auto& stage = shared.quarter<Format>(place, quarter);
        const typename Quarter<Format>::Request request(stage, matrix, first_row,
                                                        (work.first_step + step) * STEP);
#pragma unroll
        for (int tile = 0; tile < GROUPS * TILES; ++tile) stage.ask_for(tile, request);
        cp_async_mbarrier_arrive(full);
        if (++place == STAGES) place = 0, phase ^= 1;
    }
}

// The producer has time for these during the last steps.
__device__ inline void fetch_factors_and_biases(Shared& shared, const Work& work) {
    const Arguments& given = work.given;
#pragma unroll 1
    for (u32 own = threadIdx.x % 128; own < ROWS; own += 128) {
        const u32 index = work.sibling.index + own / COLUMNS, row = work.row_of(own);
        shared.factors[own / 4].at[own % 4] =
            SCALES_SUMS<Decoder> && !BLOCKWISE
                ? given.grid[index].load(given.scales[index], row, 0)
                : GAIN<Decoder> * alpha_of(given.device_alpha[index], given.alpha[index]);
        shared.biases[own / 4].at[own % 4] = !ADDEND && given.bias[index] ? widen(given.bias[index][row]) : 0;
    }
    for (u32 own = threadIdx.x % 128; RESCALED && own < BLOCK_TOKENS; own += 128)
        shared.token_gains[own] = given.token_gains[work.first_token + own];
}

template <class Format>
__device__ void consume(float (&acc)[TILES][ACC_COUNT], Shared& shared, const Work& work) {
    const u32 warp = threadIdx.x / 32, quarter = warp / GROUPS, first_tile = warp % GROUPS * TILES;
    // All of a warp's rows lie in one block of FP8's scales.
    const Matrix matrix = work.matrix(work.index_of(quarter));
    const char* block_scale =
        matrix.scales + matrix.grid.offset(work.row_of(16 * TILES * warp), work.first_step);
    const u64 first_descriptor =
        wgmma_descriptor(shared_address(shared.x), SLOT_COPIES > 1 ? quarter / 2 * SLOT_BYTES : 0);
    u32 left = work.steps, place = 0, phase = 0;
#pragma unroll 1
    do {
        const u32 scale = BLOCKWISE ? matrix.grid.bits_at(block_scale) : 0;
        const u64 descriptor = first_descriptor + place * (sizeof(shared.x[0]) / 16);
        mbarrier_wait(shared_address(shared.full + place), phase);
        __syncwarp();
        typename Format::Packed rows[2 * TILES];
        decltype(Format::prepared({})) factors[2 * TILES];
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row) {
            rows[row] = shared.quarter<Format>(place, quarter).weights(first_tile + row / 2, row % 2);
            factors[row] = Format::prepared(rows[row].scales);
        }
        float of_step[TILES][ACC_COUNT] = {};
        auto& sums = BLOCKWISE ? of_step : acc;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            const auto decoded = [&](int row) {
                return Format::decode(rows[row].word(word), word, factors[row]);
            };
            multiply_at(sums, decoded, descriptor + word_offset(word) / 16);
        }
        // Without this, ptxas may load the next weights into registers that a wgmma is still reading.
        wait_for_products(sums);
        mbarrier_arrive(shared_address(shared.empty + place));
        if constexpr (BLOCKWISE) {
            const float factor = matrix.grid.value(scale);
#pragma unroll
            for (int own = 0; own < TILES * ACC_COUNT; ++own)
                acc[own / ACC_COUNT][own % ACC_COUNT] += of_step[own / ACC_COUNT][own % ACC_COUNT] * factor;
            block_scale += matrix.grid.along;
        }
        if (++place == STAGES) place = 0, phase ^= 1;
    } while (--left);
}

__device__ inline void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }
__device__ inline void sync_with_producer() {
    asm volatile("bar.sync 2, %0;" ::"n"(THREADS + 128) : "memory");
}

template <class T> __device__ Pack<T, 4> load_four(const T* first, int count) {
    Pack<T, 4> four{};
    if (WHOLE && count > 0) four = *reinterpret_cast<const Pack<T, 4>*>(first);
#pragma unroll
    for (int at = 0; !WHOLE && at < 4; ++at)
        if (at < count) four.at[at] = first[at];
    return four;
}

// A thread's share of the results: four columns, of every so many of the tile's tokens.
struct Epilogue {
    static constexpr u32 FOURS = COLUMNS / 4, APART = THREADS / FOURS * SPLIT;
    static constexpr int TURNS = (BLOCK_TOKENS + APART - 1) / APART;
    const Arguments& given;
    const Sibling& sibling;
    const u32 first_token,
        n = given.n[sibling.index], own_token = threadIdx.x / FOURS * SPLIT + blockIdx.x % SPLIT,
        own_column = threadIdx.x % FOURS * 4, column = sibling.block * COLUMNS + own_column;
    const int columns = n - column, tokens = min(u32(given.m) - first_token, BLOCK_TOKENS) - own_token;
    Pack<float, 4> factors[SIDES], biases[SIDES];
    Pack<OUT, 4> residuals[TURNS];

    __device__ int columns_in(int turn) const { return turn * int(APART) < tokens ? columns : 0; }
    __device__ u64 place(int turn) const {
        return u64(first_token + own_token) * n + column + turn * APART * u64(n);
    }

    // All that needs no sums, so that it is on its way while the blocks wait for each other.
    __device__ void load(const Shared& shared) {
#pragma unroll
        for (int side = 0; side < SIDES; ++side) {
            const u32 four = (side * COLUMNS + own_column) / 4;
            factors[side] = shared.factors[four], biases[side] = shared.biases[four];
        }
#pragma unroll
        for (int turn = 0; RESIDUAL && turn < TURNS; ++turn)
            residuals[turn] = load_four(given.residual + place(turn), columns_in(turn));
    }

    __device__ Pack<float, 4> products(const Shared& shared, int turn, int side) const {
        const float* const own = &shared.sums[own_token + turn * APART][side * COLUMNS + own_column];
        const BIAS* const addend = given.bias[sibling.index + side];
        const auto addends = load_four(addend + place(turn), ADDEND && addend ? columns_in(turn) : 0);
        Pack<float, 4> total = sum_in_cluster<SPLIT>(own, columns_in(turn) > 0);
        const float gain = RESCALED ? shared.token_gains[min(own_token + turn * APART, BLOCK_TOKENS - 1)] : 1;
#pragma unroll
        for (int at = 0; at < 4; ++at)
            total.at[at] = total.at[at] * gain * factors[side].at[at] +
                           (ADDEND ? widen(addends.at[at]) : biases[side].at[at]);
        return total;
    }

    __device__ void store(const Shared& shared) const {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const auto first = products(shared, turn, 0),
                       second = GATE ? products(shared, turn, SIDES - 1) : first;
            Pack<OUT, 4> results;
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const float result = GATE ? gated(Gate(GATE), first.at[at], second.at[at]) : first.at[at];
                results.at[at] = narrow<OUT>(RESIDUAL ? result + widen(residuals[turn].at[at]) : result);
            }
            OUT* const out = given.out + given.m * sibling.columns_before + place(turn);
            if (WHOLE && columns_in(turn) > 0) *reinterpret_cast<Pack<OUT, 4>*>(out) = results;
#pragma unroll
            for (int at = 0; !WHOLE && at < 4; ++at)
                if (at < columns_in(turn)) out[at] = results.at[at];
        }
    }
};

extern "C" __global__ void __maxnreg__(REGISTERS) quantised_wide(const __grid_constant__ Arguments given) {
    Shared& shared = *reinterpret_cast<Shared*>(slots);
    const Work work{given};
    if (threadIdx.x < STAGES) {
        mbarrier_init<128 + SLOT_COPIES>(shared_address(shared.full + threadIdx.x));
        mbarrier_init<THREADS>(shared_address(shared.empty + threadIdx.x));
        fence_proxy_async();
    }
#pragma unroll
    for (int side = 0; side < SIDES; ++side) work.prefetch(work.sibling.index + side);
    __syncthreads();
    if (threadIdx.x >= THREADS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        const u32 quarter = threadIdx.x / 32 % 4;
        WITH_DECODER_OF(work.index_of(quarter)) { produce<decltype(decoder)>(shared, work, quarter); };
        fetch_factors_and_biases(shared, work);
        cp_async_wait_all();
        return sync_with_producer();
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    pdl_wait();
    pdl_launch_dependents();
    float acc[TILES][ACC_COUNT] = {};
    WITH_DECODER_OF(work.sibling.of_warp()) { consume<decltype(decoder)>(acc, shared, work); };
    sync_with_producer();
#pragma unroll
    for (int own = 0; own < TILES * ACC_COUNT; ++own) {
        const int at = own % ACC_COUNT, row = own / ACC_COUNT * 16 + at / 2 % 2 * 8;
        shared.sums[at / 4 * 8 + at % 2 + threadIdx.x % 4 * 2]
                   [threadIdx.x / 32 * (16 * TILES) + row + threadIdx.x % 32 / 4] = acc[own / ACC_COUNT][at];
    }
    if (SPLIT > 1) cluster_arrive();
    Epilogue epilogue{given, work.sibling, u32(given.first_token) + work.first_token};
    epilogue.load(shared);
    SPLIT > 1 ? cluster_wait() : sync_consumers();
    epilogue.store(shared);
    // A block's shared memory lasts only as long as the block.
    if (SPLIT > 1) cluster_arrive_relaxed(), cluster_wait();
}
