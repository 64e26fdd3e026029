// Multiplies one stage of grouped_tiled: a warp's 16 rows of each of its warpgroup's tiles, by the first
// WIDTH tokens. When `multiply` returns, the stage before is finished with. `acc` is laid out as wgmma leaves
// it, and may be read after `wait_for_products`.
#pragma once
#include "grouped_operands.cuh"
#include "mma.cuh"
#include "wgmma.cuh"
#ifdef FORMAT
#include "decoders.cuh"
#endif

constexpr int ACC_COUNT = BLOCK_TOKENS / 2;
using Sums = float[TILES][ACC_COUNT];

// A lane's four pairs of row g or g + 8 of its warp's, over 32 of K, as they are stored.
__device__ inline Vector fragment(const char* tile, u32 half, u32 word) {
    const u32 lane = threadIdx.x % 32, eight = threadIdx.x / 32 % 4 * 2 + half;
    if constexpr (DECODES) {
        // x lies in its own order, so a lane's pairs of codes are 8 bytes apart.
        Vector codes;
#pragma unroll
        for (u32 at = 0; at < 4; ++at)
            codes.at[at] = *reinterpret_cast<const unsigned short*>(
                tile + swizzled(lane / 4, 2 * word + at / 2) + 8 * eight * LINE + at % 2 * 8 + lane % 4 * 2);
        return codes;
    } else if constexpr (K_MAJOR) {
        return ldmatrix_x4(shared_address(tile) + swizzled(8 * eight + lane % 8, 4 * word + lane / 8));
    } else {
        return ldmatrix_x4_trans(shared_address(tile) + swizzled(32 * word + lane, eight));
    }
}

__device__ inline Vector decoded(Vector pairs) {
#ifdef FORMAT
#pragma unroll
    for (u32& pair : pairs.at) pair = Decoder::decode_pair(pair);
#endif
    return pairs;
}

#if TMA
template <int WIDTH> __device__ void fence_sums(Sums& acc) {
#pragma unroll
    for (auto& tile : acc) fence_registers(reinterpret_cast<float (&)[WIDTH / 2]>(tile));
}

template <int WIDTH> __device__ void multiply(Sums& acc, const char* tiles, const char* x) {
    const u64 of_x = wgmma_descriptor(shared_address(x), 0);
    if constexpr (DECODES) {
        // A turn is WORDS of one tile. Its codes are read a turn early, and it runs while the next is
        // decoded.
        constexpr int WORDS = TILES * WIDTH > 128 ? 1 : 2, TURNS = DEPTH / 32 / WORDS * TILES;
        const auto codes_of = [&](int turn) {
            Pack<Vector, 2 * WORDS> codes;
#pragma unroll
            for (int at = 0; at < 2 * WORDS; ++at)
                codes.at[at] =
                    fragment(tiles + turn % TILES * TILE_BYTES, at % 2, turn / TILES * WORDS + at / 2);
            return codes;
        };
        auto next = codes_of(0);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            auto rows = next;
            if (turn + 1 < TURNS) next = codes_of(turn + 1);
#pragma unroll
            for (Vector& row : rows.at) row = decoded(row);
#pragma unroll
            for (Vector& row : rows.at) fence_registers(row);
            auto& sums = reinterpret_cast<float (&)[WIDTH / 2]>(acc[turn % TILES]);
            fence_registers(sums);
            wgmma_fence();
#pragma unroll
            for (int at = 0; at < 4 * WORDS; at += 2) {
                const Vector &upper = rows.at[at / 4 * 2], &lower = rows.at[at / 4 * 2 + 1];
                const int vector = turn / TILES * WORDS * 4 + at;
                wgmma<HALF>(sums, upper.at[at % 4], lower.at[at % 4], upper.at[at % 4 + 1],
                            lower.at[at % 4 + 1], of_x + vector / 8 * PLANE_BYTES / 16 + vector % 8);
            }
            wgmma_commit();
            wgmma_wait<1>();
        }
    } else {
        const u64 of_tiles = wgmma_descriptor(shared_address(tiles), 0);
        fence_sums<WIDTH>(acc);
        wgmma_fence();
#pragma unroll
        for (u32 at = 0; at < DEPTH; at += 16)
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile)
                wgmma<HALF, K_MAJOR>(reinterpret_cast<float (&)[WIDTH / 2]>(acc[tile]),
                                     of_tiles + (tile * TILE_BYTES + at * (K_MAJOR ? 2 : LINE)) / 16,
                                     of_x + at / 8);
        wgmma_commit();
        wgmma_wait<1>();
    }
}

// FP8's tensor cores keep only 14 bits of a sum, so each step's is added to the total in fp32, with its
// scales. The other warpgroup multiplies meanwhile, and `scales` become those of the next step.
template <int WIDTH, class NextScale>
__device__ void multiply_rounded(Sums& acc, const char* tiles, const char* x, const float* token_scales,
                                 float (&scales)[TILES], NextScale next_scale) {
    const u64 of_x = wgmma_descriptor(shared_address(x), 0),
              of_tiles = wgmma_descriptor(shared_address(tiles), 0);
    const auto* const pairs = reinterpret_cast<const Pack<float, 2>*>(token_scales) + threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        float sums[WIDTH / 2];
        const u64 own_tile = of_tiles + tile * TILE_BYTES / 16;
        fence_registers(sums);
        wgmma_fence();
        wgmma_fp8<true>(sums, own_tile, of_x);
#pragma unroll
        for (u32 at = 2; at < DEPTH / 16; at += 2) wgmma_fp8<false>(sums, own_tile + at, of_x + at);
        wgmma_commit();
        const float scale = scales[tile];
        scales[tile] = next_scale(tile);
        wgmma_wait<0>();
        fence_registers(sums);
#pragma unroll
        for (int eight = 0; eight < WIDTH / 8; ++eight) {
            const Pack<float, 2> pair = pairs[4 * eight];
#pragma unroll
            for (int own = 0; own < 4; ++own)
                acc[tile][4 * eight + own] += sums[4 * eight + own] * (pair.at[own % 2] * scale);
        }
    }
}

template <int WIDTH> __device__ void wait_for_products(Sums& acc) {
    wgmma_wait<0>();
    fence_sums<WIDTH>(acc);
}
#else
template <int WIDTH> __device__ void multiply(Sums& acc, const char* tiles, const char* x) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (u32 word = 0; word < DEPTH / 32; ++word) {
        Vector rows[2 * TILES];
#pragma unroll
        for (int row = 0; row < 2 * TILES; ++row)
            rows[row] = decoded(fragment(tiles + row / 2 * TILE_BYTES, row % 2, word));
        const u32 first =
            shared_address(x) + word / 2 * PLANE_BYTES + swizzled(lane % 8, word % 2 * 4 + lane / 8);
#pragma unroll
        for (int eight = 0; eight < WIDTH / 8; ++eight) {
            const Vector tokens = ldmatrix_x4(first + 8 * LINE * eight);
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile)
                mma_sync<HALF>(&acc[tile][4 * eight], rows[2 * tile], rows[2 * tile + 1], tokens);
        }
    }
}

template <int WIDTH> __device__ void wait_for_products(Sums&) {}
#endif
