// Routing for a layer's experts, all on the card, so that a step can be replayed as a graph.
//
// A pick is one of a row's experts. Picks get slots in order of expert, and the products take each group of
// an expert's slots together. Which slot a pick gets varies, but no result depends on that.
#pragma once

#include "output.cuh"

constexpr int MOST_EXPERTS = 1024;

struct Pick {
    int expert;
    float weight;
    int slot;
};

struct Slot {
    int row;
    int expert;
};

struct Group {
    int expert;
    int first_slot;
    int slots;  // none in a group that only fills the grid
};

// A block is one warp, and takes one row. The rules are those of src/routing.rs. `scales` may be null.
extern "C" __global__ void route(const float* all_scores, int stride, int count, int active, int is_renormalised,
                                 const float* scales, Pick* all_picks) {
    const float* scores = all_scores + size_t(blockIdx.x) * stride;
    Pick* picks = all_picks + size_t(blockIdx.x) * active;
    await_earlier_kernels();
    float above = INFINITY, highest = 0.0f, total = 0.0f;
    int last = -1;
    for (int rank = 0; rank < active; rank++) {
        float best = -INFINITY;
        int own = count;
        for (int expert = threadIdx.x; expert < count; expert += WARP) {
            // A NaN ranks first, and so spoils the weights.
            const float score = fmaxf(fminf(scores[expert], 3e38f), -3e38f);
            if ((score < above || (score == above && expert > last)) && score > best) best = score, own = expert;
        }
        above = max_lanes(best);
        last = int(-max_lanes(best == above ? -float(own) : -INFINITY));
        if (rank == 0) highest = above;
        total += expf(scores[last] - highest);
        if (threadIdx.x == 0) picks[rank].expert = last;
    }
    if (!is_renormalised) {
        total = 0.0f;
        for (int expert = threadIdx.x; expert < count; expert += WARP) total += expf(scores[expert] - highest);
        total = sum_lanes(total);
    }
    __syncthreads();
    for (int rank = threadIdx.x; rank < active; rank += WARP) {
        const int expert = picks[rank].expert;
        picks[rank].weight = expf(scores[expert] - highest) / total * (scales ? scales[expert] : 1.0f);
    }
}

// One block, with at least a thread for each expert. It also counts the experts that have any pick.
extern "C" __global__ void group_picks(Pick* picks, int pick_count, int count, int active, int group_slots,
                                       int group_count, Slot* slots, Group* groups, int* used) {
    __shared__ int sizes[MOST_EXPERTS], next_slots[MOST_EXPERTS];
    const int own = threadIdx.x;
    sizes[own] = 0;
    await_earlier_kernels();
    for (int i = own; i < group_count; i += blockDim.x) groups[i] = {0, 0, 0};
    __syncthreads();
    for (int i = own; i < pick_count; i += blockDim.x) atomicAdd(&sizes[picks[i].expert], 1);
    __syncthreads();
    if (own < count) {
        int slot = 0, group = 0, with_picks = 0;
        for (int expert = 0; expert < own; expert++) {
            slot += sizes[expert];
            group += (sizes[expert] + group_slots - 1) >> (group_slots == 8 ? 3 : 5);
            with_picks += sizes[expert] > 0;
        }
        next_slots[own] = slot;
        for (int done = 0; done < sizes[own]; done += group_slots)
            groups[group++] = {own, slot + done, min(group_slots, sizes[own] - done)};
        if (own == count - 1) *used = with_picks + (sizes[own] > 0);
    }
    __syncthreads();
    for (int i = own; i < pick_count; i += blockDim.x) {
        const int expert = picks[i].expert, slot = atomicAdd(&next_slots[expert], 1);
        picks[i].slot = slot;
        slots[slot] = {i / active, expert};
    }
}

// blockIdx.x is the row, and a thread takes one column. `biases` may be null.
extern "C" __global__ void sum_experts(const Pick* picks, int active, const float* outputs, const float* biases,
                                       int width, int mode, float* output) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (column >= width) return;
    float sum = 0.0f;
#pragma unroll 4
    for (int rank = 0; rank < active; rank++) {
        const Pick pick = picks[blockIdx.x * active + rank];
        const float bias = biases ? biases[size_t(pick.expert) * width + column] : 0.0f;
        sum = fmaf(pick.weight, outputs[size_t(pick.slot) * width + column] + bias, sum);
    }
    write_product(output, size_t(blockIdx.x) * width + column, mode, sum);
}
