// Adds x, whose type is IN, to the queue of weight_queue.cuh. A stage is one step: TILES of 16 rows, and the
// x that goes with them, which arrives with the first. x has 16 bits, or is FP8.
#pragma once
#include "weight_queue.cuh"

constexpr int TILES = BLOCK_ROWS / 16, TILE_PAIRS = (TILES + 1) / 2, EIGHTS = (BLOCK_TOKENS + 7) / 8;
constexpr bool X_IS_FP8 = SCALES_SUMS<IN>;
constexpr u32 X_BYTES = X_IS_FP8 ? 1 : 2;

// Returns when all but the newest PENDING tiles have arrived.
template <int PENDING> __device__ void await_tiles() {
    cp_async_wait<PENDING>();
    __syncwarp();
}

// What a block multiplies.
struct Inputs {
    Matrix matrix, x;
    u32 first_row;
    const char* norm;  // its weights, with NORM
};

__device__ inline float scale_in(u32 word, const Matrix& matrix, u32 row, u32 at) {
    return matrix.grid.value(word >> u32(matrix.grid.offset(row, at / STEP)) % 4 * 8);
}

// What multiplies one step's sums. FP8's scales arrive with its first tile. Lane i converts that of row i of
// each 32 and of token i, and hands it to the lanes that have their sums.
struct StepScales {
    float of_rows[TILE_PAIRS], of_tokens[EIGHTS][2];

    __device__ float of_row(int tile, int half) const {
        if (!SCALES_SUMS<Decoder>) return 1;
        return __shfl_sync(WHOLE_WARP, of_rows[tile / 2], tile % 2 * 16 + 8 * half + threadIdx.x % 32 / 4);
    }
};

template <class Format, class X = IN> struct Stage : WeightStage<Format, TILES> {
    using Weights = WeightStage<Format, TILES>;
    using Packed = typename Format::Packed;
    using Weights::scales, Weights::VECTORS;
    Vector x[BLOCK_TOKENS + NORM][16];  // FP8 fills half of a token's, and its scale lies in the other

    struct Request : Weights::Request {
        using Weights::Request::lane;
        const Inputs& block;
        const Share x;

        __device__ Request(Stage& stage, const Inputs& inputs, u32 at)
            : Weights::Request(stage, inputs.matrix, inputs.first_row, at),
              block(inputs),
              x(block.x.codes + (u64(lane / 16) * block.x.k + at) * X_BYTES + lane % 16 * 16,
                block.x.rows - lane / 16, at + lane % 16 * (16 / X_BYTES) < block.x.k) {}
    };

    // It avoids bank conflicts as `vector_of_codes` does.
    __device__ Vector& vector_of_x(u32 token, u32 index) {
        return x[token][index ^ index / 8 ^ token % 2 * (X_IS_FP8 || VECTORS == 4 ? 4 : 2 / VECTORS)];
    }
    __device__ Vector& vector_of_norm(u32 index) { return x[BLOCK_TOKENS + NORM - 1][index]; }
    __device__ u32& scale_of_x(u32 token) { return x[token][8 + token % 8].at[0]; }

    __device__ void ask_for(int tile, const Request& from) {
        const Matrix& matrix = from.block.matrix;
        const u32 lane = from.lane;
#pragma unroll
        for (int token = 0; tile == 0 && token < BLOCK_TOKENS; token += 2)
            if (lane % 16 < 8 * X_BYTES)
                cp_async_zfill<16>(&vector_of_x(token + lane / 16, lane % 16),
                                   from.x.first + u64(matrix.k) * (X_BYTES * token), token < from.x.count);
        if (NORM && tile == 0 && lane < 16)
            cp_async_zfill<16>(&vector_of_norm(lane), from.block.norm + 2 * u64(from.at) + 16 * lane,
                               from.x.count > 0);
        if (X_IS_FP8 && tile == 0 && lane < BLOCK_TOKENS)
            ask_for_scale(&scale_of_x(lane), from.block.x, lane, from.at);
        Weights::ask_for(tile, from);
        cp_async_commit();
    }

    __device__ StepScales step_scales(const Inputs& block, u32 at) {
        const u32 lane = threadIdx.x % 32, token = lane % BLOCK_TOKENS;
        StepScales found;
#pragma unroll
        for (int pair = 0; pair < TILE_PAIRS; ++pair)
            found.of_rows[pair] =
                scale_in(scales[pair][lane], block.matrix, block.first_row + 32 * pair + lane, at);
        const float own = X_IS_FP8 ? scale_in(scale_of_x(token), block.x, token, at) : 1;
#pragma unroll
        for (int index = 0; index < 2 * EIGHTS; ++index)
            found.of_tokens[index / 2][index % 2] =
                X_IS_FP8 ? __shfl_sync(WHOLE_WARP, own, index / 2 * 8 + lane % 4 * 2 + index % 2) : 1;
        return found;
    }

    __device__ Vector tokens(int eight, int word) {
        const u32 token = 8 * eight + threadIdx.x / 4 % min(BLOCK_TOKENS, 8), member = threadIdx.x % 4;
        if constexpr (SCALES_SUMS<X>)
            return X::decode(Packed{{vector_of_x(token, member), vector_of_x(token, 4 + member)}}.word(word));
        else
            return Format::arranged(vector_of_x(token, eighth_of<Format>(member, word)));
    }
};
