// Chooses a token from each row of logits, one thread block to a row, with no sort and no atomics,
// so that a seed always gives the same token. The rules are those of src/sampling.rs.
#pragma once

#include "step.cuh"
#include "warp.cuh"

// A block has from two warps to this many threads.
constexpr int MOST_SAMPLE_THREADS = 1024;

// The likeliest token that ranks below `above`. Of equals, the lower id ranks first.
__device__ __forceinline__ Scored best_below(const float* logits, int vocabulary, Scored above) {
    Scored best = {vocabulary, -INFINITY};
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) {
        const float logit = logits[token];
        const bool below = logit < above.logprob || (logit == above.logprob && token > above.token);
        if (below && logit > best.logprob) best = {token, logit};
    }
    const float highest = max_block(best.logprob);
    // Ids are at most 2^24, so floats hold them exactly.
    return {int(-max_block(best.logprob == highest ? -float(best.token) : -INFINITY)), highest};
}

// A row's weights: 1 for its best token, and 0 for any under the cutoff.
struct Weights {
    const float* logits;
    int vocabulary;
    float highest;
    float sharpness;
    float cutoff;

    __device__ float operator[](int token) const {
        const float weight = expf((logits[token] - highest) * sharpness);
        return weight >= cutoff ? weight : 0.0f;
    }

    __device__ float total() const {
        float sum = 0.0f;
#pragma unroll 8
        for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) sum += (*this)[token];
        return sum_block(sum);
    }

    // Raises the cutoff as far as still keeps `wanted`, in tokens or in weight. Positive floats order
    // as their bits do, so each pass over the row fixes three more bits, from the top.
    __device__ void keep(float wanted, bool in_tokens) {
        constexpr int BITS = 3, DIGITS = 1 << BITS;
        unsigned found = 0;
        for (int shift = 30 - BITS; shift >= 0; shift -= BITS) {
            float kept[DIGITS] = {};
#pragma unroll 4
            for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) {
                const float weight = (*this)[token];
#pragma unroll
                for (unsigned digit = 1; digit < DIGITS; digit++)
                    if (__float_as_uint(weight) >= (found | digit << shift)) kept[digit] += in_tokens ? 1.0f : weight;
            }
            unsigned best = 0;
#pragma unroll
            for (unsigned digit = 1; digit < DIGITS; digit++) {
                const float sum = sum_block(kept[digit]);
                if (sum >= wanted && sum > 0.0f) best = digit;
            }
            found |= best << shift;
        }
        cutoff = fmaxf(cutoff, __uint_as_float(found));
    }

    // The first token at which the running total passes `draw` of the whole. Each round gives every
    // warp one part of the range, and goes on in the part that holds the answer.
    __device__ int pick(float draw) const {
        float left = draw * total();
        int first = 0, end = vocabulary;
        const int warps = blockDim.x / WARP;
        while (end - first > 1) {
            const int part = (end - first + warps - 1) / warps, own = first + threadIdx.x / WARP * part;
            float sum = 0.0f;
#pragma unroll 4
            for (int token = own + threadIdx.x % WARP; token < min(end, own + part); token += WARP)
                sum += (*this)[token];
            const float sums = from_each_warp(sum_lanes(sum), 0.0f);

            // Rounding can leave `left` past every part; the last one with weight then takes it.
            int chosen = 0;
            float before = 0.0f, running = 0.0f;
            for (int index = 0; index < warps; index++) {
                const float weight = __shfl_sync(ALL_LANES, sums, index);
                if (weight > 0.0f && running <= left) chosen = index, before = running;
                running += weight;
            }
            left -= before;
            first += chosen * part;
            end = min(end, first + part);
        }
        return first;
    }
};

extern "C" __global__ void __launch_bounds__(MOST_SAMPLE_THREADS)
    sample(const Sampler* samplers, float* all_logits, int stride, int vocabulary, const int* end_tokens,
           int end_count, const Adjustment* all_adjustments, const unsigned* masks, Choice* choices) {
    const Sampler sampler = samplers[blockIdx.x];
    float* logits = all_logits + size_t(blockIdx.x) * stride;
    Choice* choice = choices + blockIdx.x;
    const Scored above_all = {-1, INFINITY};
    await_earlier_kernels();

    float zeros = 0.0f;
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) zeros += logits[token] * 0.0f;
    if (sum_block(zeros) != 0.0f) {
        if (threadIdx.x == 0) choice->chosen.token = -1;
        return;
    }

    Scored best = best_below(logits, vocabulary, above_all);
    float log_total = 0.0f;
    if (sampler.logprobs >= 0) {
        log_total = best.logprob + logf(Weights{logits, vocabulary, best.logprob, 1.0f, 0.0f}.total());
        Scored next = best;
        for (int rank = 0; rank < sampler.logprobs; rank++) {
            if (rank > 0) next = best_below(logits, vocabulary, next);
            if (threadIdx.x == 0) choice->top[rank] = {next.token, next.logprob - log_total};
        }
    }
    const auto choose = [&](int token, float logit) {
        choice->chosen = {token, sampler.logprobs >= 0 ? logit - log_total : 0.0f};
    };
    if (sampler.forced >= 0) {
        if (threadIdx.x == 0) choose(sampler.forced, logits[sampler.forced]);
        return;
    }

    const Adjustment* adjustments = all_adjustments + sampler.first_adjustment;
    if (!sampler.may_end || sampler.adjustment_count > 0 || sampler.mask >= 0) {
        for (int i = threadIdx.x; i < sampler.adjustment_count; i += blockDim.x) {
            const Adjustment a = adjustments[i];
            const float logit = logits[a.token];
            logits[a.token] = a.shift + (logit > 0.0f ? logit / a.damping : logit * a.damping);
        }
        __syncthreads();
        for (int token = threadIdx.x; sampler.mask >= 0 && token < vocabulary; token += blockDim.x)
            if (!(masks[sampler.mask + token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
        for (int i = threadIdx.x; !sampler.may_end && i < end_count; i += blockDim.x)
            logits[end_tokens[i]] = -INFINITY;
        __syncthreads();
        best = best_below(logits, vocabulary, above_all);
    }

    int token = min(best.token, vocabulary - 1);
    if (sampler.draw >= 0.0f) {
        Weights weights = {logits, vocabulary, best.logprob, sampler.sharpness, 0.0f};
        if (sampler.top_k > 0) weights.keep(float(sampler.top_k), true);
        if (sampler.top_p < 1.0f) weights.keep(sampler.top_p * weights.total(), false);
        weights.cutoff = fmaxf(weights.cutoff, sampler.min_p);
        token = weights.pick(sampler.draw);
    }

    // A log-probability is of the model's own logit, so the token's adjustment is undone.
    if (threadIdx.x == 0) choose(token, logits[token]);
    __syncthreads();
    for (int i = threadIdx.x; i < sampler.adjustment_count; i += blockDim.x) {
        const Adjustment a = adjustments[i];
        const float damped = logits[token] - a.shift;
        if (a.token == token) choose(token, damped > 0.0f ? damped * a.damping : damped / a.damping);
    }
}
