// A router's tail: each token's TOP of its EXPERTS by their scores, and their weights. A warp takes a token.
//
// A score is a LOGIT under SCORING, rounded to SCORE. With BIASED, the bias counts only towards the choice.
// As in torch's topk on a GPU, NaN is the highest, and a tie goes to the lower id. The chosen scores then get
// any SOFTMAX, any division by their sum and eps, and the scale.
#include "reduce.cuh"

struct Arguments {
    i64* ids;
    WEIGHT* weights;
    const LOGIT* logits;
    const float* bias;
    i64 tokens;
    double eps, scale;
};

enum Scoring { AS_GIVEN, BY_SOFTMAX, BY_SIGMOID };  // in the order of SCORINGS in router.py
constexpr int OWN = (EXPERTS + 31) / 32;

// Whole numbers in the order of the floats, all above zero.
__device__ inline u32 rank_of(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? ~0u : bits ^ (int(bits) >> 31 | 0x80000000);
}

__device__ inline float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

// Over the warp's values, among which the absent are minus infinity.
template <int COUNT> __device__ void softmax(float (&values)[COUNT]) {
    u32 highest = 0;
#pragma unroll
    for (float value : values) highest = max(highest, rank_of(value));
    highest = __reduce_max_sync(WHOLE_WARP, highest);
    const float largest = __uint_as_float(highest ^ (~int(highest) >> 31 | 0x80000000));
    float total = 0;
#pragma unroll
    for (float& value : values) total += value = expf(value - largest);
    total = warp_sum(total);
#pragma unroll
    for (float& value : values) value /= total;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    choose_experts(const __grid_constant__ Arguments given) {
    const u32 lane = threadIdx.x % 32, token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    const float absent = __uint_as_float(0xff800000);
    pdl_wait(), pdl_launch_dependents();
    if (token >= given.tokens) return;
    float scores[OWN], biases[OWN];
#pragma unroll
    for (int at = 0; at < OWN; ++at) {
        const u32 expert = 32 * at + lane;
        scores[at] = expert < EXPERTS ? widen(given.logits[u64(token) * EXPERTS + expert]) : absent;
        biases[at] = BIASED && expert < EXPERTS ? given.bias[expert] : 0;
    }
    if (SCORING == BY_SOFTMAX) softmax(scores);
    u32 ranks[OWN];
#pragma unroll
    for (int at = 0; at < OWN; ++at) {
        scores[at] = widen(narrow<SCORE>(SCORING == BY_SIGMOID ? 1 / (1 + expf(-scores[at])) : scores[at]));
        ranks[at] = 32 * at + lane < EXPERTS ? rank_of(BIASED ? scores[at] + biases[at] : scores[at]) : 0;
    }
    u32 id = 0;
    float weight[1] = {SOFTMAX ? absent : 0};
#pragma unroll
    for (u32 slot = 0; slot < TOP; ++slot) {
        u32 best = 0, expert = 0;
        float score = 0;
#pragma unroll
        for (int at = 0; at < OWN; ++at)
            if (ranks[at] > best) best = ranks[at], expert = 32 * at + lane, score = scores[at];
        expert =
            __reduce_min_sync(WHOLE_WARP, best == __reduce_max_sync(WHOLE_WARP, best) ? expert : EXPERTS);
        score = __shfl_sync(WHOLE_WARP, score, expert % 32);
        if (lane == slot) id = expert, weight[0] = score;
#pragma unroll
        for (int at = 0; at < OWN; ++at) ranks[at] = expert == 32 * at + lane ? 0 : ranks[at];
    }
    if (SOFTMAX) softmax(weight);
    if (NORMALISE) weight[0] /= warp_sum(weight[0]) + float(given.eps);
    if (lane >= TOP) return;
    given.ids[u64(token) * TOP + lane] = id;
    given.weights[u64(token) * TOP + lane] = narrow<WEIGHT>(weight[0] * float(given.scale));
}
