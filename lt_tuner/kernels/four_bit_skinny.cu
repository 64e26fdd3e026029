// out = alpha * (x @ weights) + bias, for 4-bit weights and up to 16 tokens of HALF, in one launch.
#include "skinny.cuh"
#include "warp_mma.cuh"

struct Arguments {
    HALF* out;
    const char *x, *codes, *scales;
    const HALF* bias;
    const float* device_alpha;
    double alpha;
    i64 m, n, stride_x, stride_codes, stride_scales;  // strides are in bytes
    Schedule schedule;
};

struct Part {
    static constexpr int ROWS = BLOCK_ROWS, TOKENS = BLOCK_TOKENS, DEPTH = STEP;
    static constexpr int LANE_ROWS = ROWS / 8, EIGHTS = TOKENS / 8;
    struct Loaded {
        Packed rows[LANE_ROWS];
        Vector x[EIGHTS][4];
    };
    const Arguments& arguments;
    const u32 batch, first_row, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const Matrix matrix;
    const int length = matrix.k - 32 * member;
    Decoder rows[LANE_ROWS];
    const char* x[EIGHTS];
    float sums[LANE_ROWS / 2][EIGHTS][4] = {};

    // Rows and tokens past the last repeat it, and are never stored.
    __device__ Part(const Arguments& given, u32 batch_index, u32 block)
        : arguments(given),
          batch(batch_index),
          first_row(block * ROWS),
          matrix{given.codes + batch * given.stride_codes, given.scales + batch * given.stride_scales,
                 u32(given.n), u32(given.schedule.k)} {
#pragma unroll
        for (int index = 0; index < LANE_ROWS; ++index)
            rows[index] = Decoder(matrix, min(first_row + 8 * index + group, matrix.rows - 1), member);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; ++eight) {
            const u64 token = min(8 * eight + group, u32(given.m) - 1);
            x[eight] = pinned(given.x + batch * given.stride_x + (token * matrix.k + 32 * member) * 2);
        }
    }

    __device__ void prefetch(u32 at, int count) const {
        Decoder::prefetch(matrix, first_row, min(matrix.rows - first_row, ROWS), at, count);
    }

    __device__ Loaded load(u32 at, int ahead) const {
        Loaded loaded;
#pragma unroll
        for (int index = 0; index < LANE_ROWS; ++index) loaded.rows[index] = rows[index].load(at + ahead);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; ++eight)
#pragma unroll
            for (int word = 0; word < 4; ++word)
                loaded.x[eight][word] = ::load<16>(x[eight] + u64(at) * 2 + (ahead + 8 * word) * 2,
                                                   length - int(at) - ahead - word / 2 * 16);
        return loaded;
    }

    __device__ static Vector decode(const Packed& row, int word) {
        return Decoder::decode(row.codes.at[word], word, Decoder::prepared(row.scales));
    }

    __device__ void add(const Loaded& loaded) {
#pragma unroll
        for (int word = 0; word < 4; ++word)
#pragma unroll
            for (int pair = 0; pair < LANE_ROWS / 2; ++pair) {
                const Vector upper = decode(loaded.rows[2 * pair], word);
                const Vector lower = decode(loaded.rows[2 * pair + 1], word);
#pragma unroll
                for (int eight = 0; eight < EIGHTS; ++eight)
                    warp_mma(sums[pair][eight], upper, lower, Decoder::arranged(loaded.x[eight][word]));
            }
    }

    __device__ int tokens() const { return arguments.m; }

    __device__ void spill(float (&to)[TOKENS][ROWS]) const {
#pragma unroll
        for (int index = 0; index < LANE_ROWS; ++index)
#pragma unroll
            for (int own = 0; own < 2 * EIGHTS; ++own)
                if (const int token = own / 2 * 8 + 2 * member + own % 2; token < tokens())
                    to[token][8 * index + group] = sums[index / 2][own / 2][index % 2 * 2 + own % 2];
    }

    __device__ void store(int token, int row, float sum) const {
        const u32 column = first_row + row;
        if (column >= matrix.rows) return;
        float value = sum * Decoder::GAIN * alpha_of(arguments.device_alpha, arguments.alpha);
        if (arguments.bias) value += widen(arguments.bias[column]);
        arguments.out[(batch * arguments.m + token) * arguments.n + column] = narrow<HALF>(value);
    }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    four_bit_skinny(const __grid_constant__ Arguments given) {
    skinny_product<Part>(given);
}
