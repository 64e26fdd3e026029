// Codes of 2 to 5 bits, as narrow.py lays them out. A lane's 32 codes of a step fill BITS registers, whose
// halves hold the even and the odd values. Each half has as many whole codes as fit, and where that leaves
// one bit, those of all registers make the last code.
//
// An even number of the registers are the row's codes. Its side words are each lane's odd register, if any,
// then OWNS scales of type Own, and then with SHARED one word for all lanes. If K is RAGGED, the rows of its
// last step are shorter.
#pragma once

struct LaneScales {
    u32 own, shared;
};

// A weight is (code - 2^(BITS - 1)) * scale + middle. The first 16 values of a lane have the first of each.
struct Affine {
    Factors scales, middles;
};

__device__ inline float low_fp16(u32 pair) { return widen(fp16{(unsigned short)pair}); }
__device__ inline float high_fp16(u32 pair) { return low_fp16(pair >> 16); }
__device__ inline u32 twice(float value) { return pair_of<HALF>(value, value); }

// The fp16 in a word's low half, as HALF in both halves.
__device__ inline u32 low_twice(u32 word) { return IS_BF16 ? twice(low_fp16(word)) : each_twice(word).first; }

template <int BITS, class Own, int OWNS = 4, bool SHARED = false> struct Narrow {
    static constexpr u32 ROW_VECTORS = BITS & ~1, MIDDLE = 1 << BITS - 1;
    static constexpr int OWN_AT = BITS % 2 * 4, SIDE_WORDS = OWN_AT + sizeof(Own) * OWNS / 4 + SHARED;
    using Scales = u32;

    struct Packed {
        Vector codes[1];
        u32 odd;
        LaneScales scales;

        __device__ const Packed& word(int) const { return *this; }
        __device__ u32 at(int index) const { return index < int(ROW_VECTORS) ? codes[0].at[index] : odd; }
    };

    const char *codes, *side;
    u32 row, rows, k;

    Narrow() = default;
    __device__ Narrow(const Matrix& matrix, u32 own_row, u32 member)
        : codes(pinned(matrix.codes + u64(own_row) * (16 * ROW_VECTORS) + 4 * ROW_VECTORS * member)),
          side(pinned(side_at(matrix, own_row, 0))),
          row(own_row),
          rows(matrix.rows),
          k(matrix.k) {}

    __device__ static u32 pitch(u32 k, u32 at) {
        return (RAGGED ? min(k - at, STEP) : STEP) * ROW_VECTORS / 8;
    }
    __device__ static u64 side_rows_before(u32 rows, u32 at) { return u64(at / STEP) * (rows + 3 & ~3); }

    __device__ static const char* codes_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.codes + u64(at / 8 * ROW_VECTORS) * matrix.rows + u64(row) * pitch(matrix.k, at);
    }

    __device__ static u64 codes_after(const Matrix& matrix, u32 vectors, u32 at) {
        return vectors / ROW_VECTORS * pitch(matrix.k, at);
    }

    __device__ static const char* side_at(const Matrix& matrix, u32 row, u32 at) {
        return matrix.scales + (side_rows_before(matrix.rows, at) + row) * (4 * SIDE_WORDS);
    }

    __device__ static void read_codes(Packed& packed, const void* own) {
        const auto words = *static_cast<const Pack<u32, ROW_VECTORS>*>(own);
#pragma unroll
        for (int at = 0; at < int(ROW_VECTORS); ++at) packed.codes[0].at[at] = words.at[at];
    }

    __device__ static void read_side(Packed& packed, const u32* words, u32 member) {
        if (OWN_AT) packed.odd = words[member];
        packed.scales.own = reinterpret_cast<const Own*>(words + OWN_AT)[member / (4 / OWNS)];
        if (SHARED) packed.scales.shared = words[SIDE_WORDS - 1];
    }

    __device__ Packed load(u32 at) const {
        const u32 member = threadIdx.x % 4;
        const char* const own =
            codes + u64(at / 8 * ROW_VECTORS) * rows - u64(row) * (16 * ROW_VECTORS - pitch(k, at));
        Packed packed{};
        if constexpr (ROW_VECTORS == 4)
            packed.codes[0] = ::load<16, true>(own, at + RAGGED * 32 * member < k);
        else if (at < k)
            read_codes(packed, own);
        if (at < k)
            read_side(packed, reinterpret_cast<const u32*>(side) + side_rows_before(rows, at) * SIDE_WORDS,
                      member);
        return packed;
    }

    template <class Codes, class Side>
    __device__ static Packed from_stage(Codes codes, Side side, u32 member) {
        Packed packed{};
        read_codes(packed, codes(0).at + ROW_VECTORS * member);
        read_side(packed, &side(), member);
        return packed;
    }

    __device__ static void prefetch(const Matrix& matrix, u32 first_row, u32 count, u32 at, u32 length) {
        for (u32 ahead = prefetcher() / 32 * STEP; threadIdx.x % 32 == 0 && ahead < length;
             ahead += prefetchers() / 32 * STEP) {
            ::prefetch(codes_at(matrix, first_row, at + ahead), count * pitch(matrix.k, at + ahead));
            ::prefetch(side_at(matrix, first_row, at + ahead), count * 4 * SIDE_WORDS);
        }
    }

    __device__ static Vector arranged(const Vector& x) { return x; }

    // One of a lane's 16 pairs of codes, less the pair of `zeros`. In the fraction of a number whose bit
    // there is worth one, a code needs no conversion. One shift serves as many codes as the fraction holds.
    __device__ static u32 less(const Packed& packed, int pair, u32 zeros = MIDDLE * BOTH) {
        constexpr int A_HALF = 16 / BITS, A_SHIFT = FRACTION_BITS / BITS;
        int place = 0;
        u32 bits = packed.at(0) >> 15;
        if (pair < A_HALF * BITS) {
            place = pair % A_HALF % A_SHIFT * BITS;
            bits = packed.at(pair / A_HALF) >> pair % A_HALF * BITS - place;
        } else {
#pragma unroll
            for (int bit = 1; bit < BITS; ++bit)
                bits = lop3<FIRST_WHERE_THIRD>(packed.at(bit) >> 15 - bit, bits, BOTH << bit);
        }
        const u32 base = TWO_TO_THE<FRACTION_BITS> - (place << FRACTION_BITS) * BOTH;
        const u32 raised = lop3<AND_THEN_OR>(bits, (2 * MIDDLE - 1 << place) * BOTH, base);
        return fma_x2<HALF>(raised, TWO_TO_THE<0>, (SIGNS | base) + (zeros << place));
    }

    __device__ static Vector decode(const Packed& packed, int word, const Affine& factors,
                                    u32 zeros = MIDDLE * BOTH) {
        Vector pairs;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
            pairs.at[pair] = fma_x2<HALF>(less(packed, 4 * word + pair, zeros),
                                          word < 2 ? factors.scales.first : factors.scales.second,
                                          word < 2 ? factors.middles.first : factors.middles.second);
        return pairs;
    }

    __device__ static Affine symmetric(u32 scales) { return {{scales, scales}, {SIGNS, SIGNS}}; }

    // For weights of code * scale + offset. From the middle, neither term is much larger than the weight, so
    // rounding them costs little more than rounding the weight.
    __device__ static Affine centred(float scale, float offset) {
        const u32 scales = twice(scale), middles = twice(MIDDLE * scale + offset);
        return {{scales, scales}, {middles, middles}};
    }
};
