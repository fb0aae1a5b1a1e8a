// Paged attention on tensor cores, for prompts and decodes alike.
//
// A thread block takes one tile: 16 queries for each of its warps, over a run of KV blocks. It
// copies the next stage of keys and values into shared memory while its warps work on this one, so a
// prompt's warps share each read. The softmax is a running one, in registers.
//
// Stages start at fixed positions and are taken in order, and a masked position adds an exact zero.
// So a query's result doesn't depend on its tile, unless its context is split among several tiles.
// Each of those leaves a partial result, which `merge_splits` combines.
#pragma once

#include "kv.cuh"

constexpr int WARP_QUERIES = 16;
constexpr int STAGE_BLOCKS = 2;
constexpr int MOST_ATTENTION_THREADS = 128;

// With `sharing` heads to a KV head, query q is row q / sharing, and the remainder picks its head.
struct Heads {
    int heads;
    int kv_heads;

    __device__ int kv_head() const { return blockIdx.x % kv_heads; }
    __device__ int row(int query) const { return query / (heads / kv_heads); }
    __device__ int head(int query) const { return kv_head() * (heads / kv_heads) + query % (heads / kv_heads); }

    // A partial result is a query's unnormalised output, its highest score and its total weight.
    __device__ size_t partial(int index, int tile_queries, int in_tile, int head_size) const {
        return ((size_t(index) * kv_heads + kv_head()) * tile_queries + in_tile) * (head_size + 2);
    }
};

// A sink's weight beside scores whose highest is that, in base 2.
__device__ __forceinline__ float sink_weight(const float* sinks, int head, float highest) {
    return sinks ? exp2f(sinks[head] * 1.44269504f - highest) : 0.0f;
}

// The largest head's output doesn't fit a warp's registers, so blockIdx.y picks one of its PARTS.
template <int HEAD_SIZE, int PARTS>
__device__ __forceinline__ void attend(const Row* rows, const Tile* tiles, const int* blocks, const bf16* qkv,
                                       const bf16* kv, Heads h, int window, const float* sinks, float* partials,
                                       bf16* output) {
    constexpr int STEPS = HEAD_SIZE / 16, OUTPUT_STEPS = STEPS / PARTS;
    // In 16-byte words: a block's keys and then this part of its values.
    constexpr int BLOCK_WORDS = (STEPS + OUTPUT_STEPS) * WARP;
    const int first_step = PARTS > 1 ? blockIdx.y * OUTPUT_STEPS : 0;
    const Tile tile = tiles[blockIdx.x / h.kv_heads];
    await_earlier_kernels();
    if (tile.queries == 0) return;
    const int lane = threadIdx.x % WARP, first_in_tile = threadIdx.x / WARP * WARP_QUERIES;
    uint4* const stages = dynamic_shared();

    // A block outside the tile's run is masked, so any block of the run can stand in for it.
    int ahead[STAGE_BLOCKS];
    const auto look_up = [&](int first) {
#pragma unroll
        for (int b = 0; b < STAGE_BLOCKS; b++)
            ahead[b] = blocks[tile.table + min(max(first + b, tile.first_block), tile.end_block - 1)];
    };
    const auto stage_of = [&](int first) { return stages + first % (2 * STAGE_BLOCKS) * BLOCK_WORDS; };
    const auto fetch = [&](int first) {
#pragma unroll
        for (int b = 0; b < STAGE_BLOCKS; b++) {
            const uint4* from =
                reinterpret_cast<const uint4*>(kv + keys_offset(ahead[b], h.kv_head(), h.kv_heads, HEAD_SIZE));
#pragma unroll 4
            for (int i = threadIdx.x; i < BLOCK_WORDS; i += blockDim.x)
                copy_async(stage_of(first) + b * BLOCK_WORDS + i, from + i + (i < STEPS * WARP ? 0 : first_step * WARP));
        }
        // A stage early, so that the next copy never waits for its addresses.
        look_up(first + STAGE_BLOCKS);
    };
    const int start = tile.first_block / STAGE_BLOCKS * STAGE_BLOCKS;
    look_up(start);
    fetch(start);

    // A lane holds columns `column` and `column + 1` of every 8, for two of the warp's queries. A
    // short tile repeats its last query.
    const int column = lane % 4 * 2;
    int last_seen[2];
    const unsigned* pairs[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int query = tile.first_query + min(first_in_tile + lane / 4 + 8 * r, tile.queries - 1);
        last_seen[r] = rows[h.row(query)].last_seen;
        const size_t head = size_t(h.row(query)) * (h.heads + 2 * h.kv_heads) + h.head(query);
        pairs[r] = reinterpret_cast<const unsigned*>(qkv + head * HEAD_SIZE + column);
    }
    uint4 queries[STEPS];
#pragma unroll
    for (int s = 0; s < STEPS; s++)
        queries[s] = {pairs[0][8 * s], pairs[1][8 * s], pairs[0][8 * s + 4], pairs[1][8 * s + 4]};

    // Scores are kept in base 2. The highest starts finite, so that a masked stage has weight zero.
    const float scale = 1.44269504f / sqrtf(float(HEAD_SIZE));
    float highest[2] = {-1e30f, -1e30f}, total[2] = {0.0f, 0.0f};
    float sums[2 * OUTPUT_STEPS][4] = {};
    for (int first = start; first < tile.end_block; first += STAGE_BLOCKS) {
        await_copies();
        // This stage has arrived, and every warp has finished with the other.
        __syncthreads();
        if (first + STAGE_BLOCKS < tile.end_block) fetch(first + STAGE_BLOCKS);
        if (first_in_tile >= tile.queries) continue;
        const uint4* stage = stage_of(first) + lane;

        // Eight positions in each.
        float scores[2 * STAGE_BLOCKS][4] = {};
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
#pragma unroll
            for (int b = 0; b < STAGE_BLOCKS; b++) {
                const uint4 keys = stage[b * BLOCK_WORDS + s * WARP];
                multiply_add(scores[2 * b], queries[s], keys.x, keys.y);
                multiply_add(scores[2 * b + 1], queries[s], keys.z, keys.w);
            }
        }

        unsigned weights[2][2 * STAGE_BLOCKS];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float top = highest[r];
#pragma unroll
            for (int i = 0; i < 4 * STAGE_BLOCKS; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                const int distance = last_seen[r] - (first * BLOCK_TOKENS + i / 2 * 8 + column + i % 2);
                score = unsigned(distance) < unsigned(window) ? score * scale : -INFINITY;
                top = fmaxf(top, score);
            }
            top = max_lanes<4>(top);
            const float shrink = exp2f(highest[r] - top);
            highest[r] = top;
            float weight = 0.0f;
#pragma unroll
            for (int n = 0; n < 2 * STAGE_BLOCKS; n++) {
                const float low = exp2f(scores[n][2 * r] - top), high = exp2f(scores[n][2 * r + 1] - top);
                weight += low + high;
                weights[r][n] = pack_bf16(low, high);
            }
            // Spelled out, so that the compiler can't round the warp's two halves differently.
            total[r] = fmaf(total[r], shrink, weight);
            if (__all_sync(ALL_LANES, shrink == 1.0f)) continue;
#pragma unroll
            for (int n = 0; n < 2 * OUTPUT_STEPS; n++) {
                sums[n][2 * r] *= shrink;
                sums[n][2 * r + 1] *= shrink;
            }
        }

#pragma unroll
        for (int b = 0; b < STAGE_BLOCKS; b++) {
            const uint4 left = {weights[0][2 * b], weights[1][2 * b], weights[0][2 * b + 1], weights[1][2 * b + 1]};
#pragma unroll
            for (int s = 0; s < OUTPUT_STEPS; s++) {
                const uint4 values = stage[b * BLOCK_WORDS + (STEPS + s) * WARP];
                multiply_add(sums[2 * s], left, values.x, values.y);
                multiply_add(sums[2 * s + 1], left, values.z, values.w);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) total[r] = sum_lanes<4>(total[r]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int in_tile = first_in_tile + lane / 4 + 8 * r, query = tile.first_query + in_tile;
        if (in_tile >= tile.queries) continue;
        if (tile.partial < 0) {
            bf16* head = output + (size_t(h.row(query)) * h.heads + h.head(query)) * HEAD_SIZE + 16 * first_step;
            const float share = 1.0f / (total[r] + sink_weight(sinks, h.head(query), highest[r]));
#pragma unroll
            for (int n = 0; n < 2 * OUTPUT_STEPS; n++)
                *reinterpret_cast<unsigned*>(head + 8 * n + column) =
                    pack_bf16(sums[n][2 * r] * share, sums[n][2 * r + 1] * share);
        } else {
            const int tile_queries = blockDim.x / WARP * WARP_QUERIES;
            float2* partial =
                reinterpret_cast<float2*>(partials + h.partial(tile.partial, tile_queries, in_tile, HEAD_SIZE));
#pragma unroll
            for (int n = 0; n < 2 * OUTPUT_STEPS; n++)
                partial[8 * first_step + 4 * n + column / 2] = {sums[n][2 * r], sums[n][2 * r + 1]};
            if (column == 0 && first_step == 0) partial[HEAD_SIZE / 2] = {highest[r], total[r]};
        }
    }
}

// The grid is tiles x KV heads, and shared memory holds two stages. A head of 256 or more needs nearly all
// the registers that a thread can have; for the others, three full blocks fit a multiprocessor.
#define ATTEND(HEAD_SIZE)                                                                                     \
    extern "C" __global__ void __launch_bounds__(MOST_ATTENTION_THREADS, HEAD_SIZE > 128 ? 2 : 3)             \
        attend_##HEAD_SIZE(const Row* rows, const Tile* tiles, const int* blocks, const bf16* qkv,            \
                           const bf16* kv, int heads, int kv_heads, int window, const float* sinks,           \
                           float* partials, bf16* output) {                                                   \
        attend<HEAD_SIZE, (HEAD_SIZE > 256 ? 4 : 1)>(rows, tiles, blocks, qkv, kv, {heads, kv_heads}, window, \
                                                     sinks, partials, output);                                \
    }
ATTEND(16)
ATTEND(32)
ATTEND(64)
ATTEND(80)
ATTEND(96)
ATTEND(128)
ATTEND(256)
ATTEND(512)

// The grid is (merges x KV heads, warps in a tile). A thread takes one dimension of a query at a time.
extern "C" __global__ void merge_splits(const Merge* merges, const float* partials, int heads, int kv_heads,
                                        int head_size, const float* sinks, bf16* output) {
    const Heads h = {heads, kv_heads};
    const Merge merge = merges[blockIdx.x / kv_heads];
    await_earlier_kernels();
    const int tile_queries = gridDim.y * WARP_QUERIES, first_in_tile = blockIdx.y * WARP_QUERIES;
    const size_t stride = size_t(kv_heads) * tile_queries * (head_size + 2);
    for (int i = threadIdx.x; i < min(WARP_QUERIES, merge.queries - first_in_tile) * head_size; i += blockDim.x) {
        const int in_tile = first_in_tile + i / head_size, dimension = i % head_size;
        const float* first = partials + h.partial(merge.first_partial, tile_queries, in_tile, head_size);
        float highest = -INFINITY, sum = 0.0f, total = 0.0f;
#pragma unroll 8
        for (int split = 0; split < merge.splits; split++) highest = fmaxf(highest, first[split * stride + head_size]);
#pragma unroll 8
        for (int split = 0; split < merge.splits; split++) {
            const float* partial = first + split * stride;
            const float share = exp2f(partial[head_size] - highest);
            sum += share * partial[dimension];
            total += share * partial[head_size + 1];
        }
        const int query = merge.first_query + in_tile;
        total += sink_weight(sinks, h.head(query), highest);
        output[(size_t(h.row(query)) * heads + h.head(query)) * head_size + dimension] = to_bf16(sum / total);
    }
}
