// Paged causal attention on tensor cores, for prompts and decodes alike.
//
// A warp takes one tile of queries through a run of KV blocks, with a running softmax in registers,
// so no buffer grows with the context. Blocks are taken in order and a masked position adds an
// exact zero, so with one split a query's result doesn't depend on its tile. With several splits,
// each warp leaves a partial result, which `merge_splits` combines.
#pragma once

#include "kv.cuh"

constexpr int TILE_QUERIES = 16;
constexpr int ATTENTION_THREADS = 128;
// A context is split, if the launch allows, until each warp has no more blocks than this.
constexpr int BLOCKS_PER_SPLIT = 32;

struct Attention {
    const Row* rows;
    const Tile* tiles;
    const int* blocks;
    const float* qkv;
    const bf16* kv;
    int tile_count;
    int fewest_splits;
    int most_splits;
    int heads;
    int window;  // the most positions that a query sees
    float* partials;
    bf16* output;

    __device__ int kv_head() const { return blockIdx.y; }
    __device__ int kv_heads() const { return gridDim.y; }
    __device__ int row(int query) const { return query / (heads / kv_heads()); }
    __device__ int head(int query) const {
        const int sharing = heads / kv_heads();
        return kv_head() * sharing + query % sharing;
    }

    __device__ Row last_row(Tile tile) const { return rows[row(tile.first_query + tile.queries - 1)]; }
    __device__ int first_block(Tile tile) const {
        return max(0, rows[row(tile.first_query)].position + 1 - window) / BLOCK_TOKENS;
    }
    __device__ int block_count(Tile tile) const {
        return last_row(tile).position / BLOCK_TOKENS + 1 - first_block(tile);
    }
    __device__ int splits(int block_count) const {
        const int wanted = max(fewest_splits, (block_count + BLOCKS_PER_SPLIT - 1) / BLOCKS_PER_SPLIT);
        return min(wanted, min(most_splits, block_count));
    }

    // A partial result is a query's unnormalised output, its highest score and its total weight.
    __device__ float* partial(int tile, int in_tile, int split, int head_size) const {
        const size_t query = (size_t(tile) * kv_heads() + kv_head()) * TILE_QUERIES + in_tile;
        return partials + (query * most_splits + split) * (head_size + 2);
    }
};

template <int HEAD_SIZE>
__device__ __forceinline__ void attend(const Attention& a) {
    constexpr int STEPS = HEAD_SIZE / 16;
    const int warp = blockIdx.x * (ATTENTION_THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    // Neighbouring warps take the same split, so that those with nothing to do leave together.
    const int tile_index = warp % a.tile_count, split = warp / a.tile_count;
    const Tile tile = a.tiles[tile_index];
    const Row last = a.last_row(tile);
    const int first_block = a.first_block(tile), block_count = a.block_count(tile), splits = a.splits(block_count);
    if (split >= splits) return;

    // A lane holds columns `column` and `column + 1` of every 8, for two of the tile's queries. A
    // short tile repeats its last query.
    const int column = lane % 4 * 2;
    int query[2], position[2];
    const float2* numbers[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        query[r] = tile.first_query + min(lane / 4 + 8 * r, tile.queries - 1);
        position[r] = a.rows[a.row(query[r])].position;
        const size_t head = size_t(a.row(query[r])) * (a.heads + 2 * a.kv_heads()) + a.head(query[r]);
        numbers[r] = reinterpret_cast<const float2*>(a.qkv + head * HEAD_SIZE + column);
    }
    const auto narrow = [](float2 pair) { return pack_bf16(pair.x, pair.y); };
    uint4 queries[STEPS];
#pragma unroll
    for (int s = 0; s < STEPS; s++)
        queries[s] = {narrow(numbers[0][8 * s]), narrow(numbers[1][8 * s]), narrow(numbers[0][8 * s + 4]),
                      narrow(numbers[1][8 * s + 4])};

    const int per_split = (block_count + splits - 1) / splits;
    const int end = first_block + min(block_count, (split + 1) * per_split);

    // Scores are kept in base 2. The highest starts finite, so that an empty split has weight zero.
    const float scale = 1.44269504f / sqrtf(float(HEAD_SIZE));
    float highest[2] = {-1e30f, -1e30f}, total[2] = {0.0f, 0.0f};
    float sums[2 * STEPS][4] = {};
    for (int block = first_block + split * per_split; block < end; block++) {
        const size_t offset = keys_offset(a.blocks[last.table + block], a.kv_head(), a.kv_heads(), HEAD_SIZE);
        const uint4* stored = reinterpret_cast<const uint4*>(a.kv + offset) + lane;
        // The whole block is asked for before any of it is used, to keep memory busy.
        uint4 keys[STEPS], values[STEPS];
#pragma unroll
        for (int s = 0; s < STEPS; s++) keys[s] = __ldg(stored + s * WARP);
#pragma unroll
        for (int s = 0; s < STEPS; s++) values[s] = __ldg(stored + (STEPS + s) * WARP);

        float scores[2][4] = {};
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            multiply_add(scores[0], queries[s], keys[s].x, keys[s].y);
            multiply_add(scores[1], queries[s], keys[s].z, keys[s].w);
        }

        unsigned weights[2][2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float own[4], top = highest[r];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int distance = position[r] - (block * BLOCK_TOKENS + i / 2 * 8 + column + i % 2);
                const bool visible = unsigned(distance) < unsigned(a.window);
                own[i] = visible ? scores[i / 2][2 * r + i % 2] * scale : -INFINITY;
                top = fmaxf(top, own[i]);
            }
            top = max_lanes<4>(top);
            const float shrink = exp2f(highest[r] - top);
            highest[r] = top;
#pragma unroll
            for (int i = 0; i < 4; i++) own[i] = exp2f(own[i] - top);
            // Spelled out, so that the compiler can't round the tile's two halves differently.
            total[r] = fmaf(total[r], shrink, (own[0] + own[1]) + (own[2] + own[3]));
            weights[r][0] = pack_bf16(own[0], own[1]);
            weights[r][1] = pack_bf16(own[2], own[3]);
            if (__all_sync(ALL_LANES, shrink == 1.0f)) continue;
#pragma unroll
            for (int n = 0; n < 2 * STEPS; n++) {
                sums[n][2 * r] *= shrink;
                sums[n][2 * r + 1] *= shrink;
            }
        }

        const uint4 left = {weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            multiply_add(sums[2 * s], left, values[s].x, values[s].y);
            multiply_add(sums[2 * s + 1], left, values[s].z, values[s].w);
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) total[r] = sum_lanes<4>(total[r]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int in_tile = lane / 4 + 8 * r;
        if (in_tile >= tile.queries) continue;
        if (splits == 1) {
            bf16* head = a.output + (size_t(a.row(query[r])) * a.heads + a.head(query[r])) * HEAD_SIZE;
            const float share = 1.0f / total[r];
#pragma unroll
            for (int n = 0; n < 2 * STEPS; n++)
                *reinterpret_cast<unsigned*>(head + 8 * n + column) =
                    pack_bf16(sums[n][2 * r] * share, sums[n][2 * r + 1] * share);
        } else {
            float2* partial = reinterpret_cast<float2*>(a.partial(tile_index, in_tile, split, HEAD_SIZE));
#pragma unroll
            for (int n = 0; n < 2 * STEPS; n++) partial[4 * n + column / 2] = {sums[n][2 * r], sums[n][2 * r + 1]};
            if (column == 0) partial[HEAD_SIZE / 2] = {highest[r], total[r]};
        }
    }
}

#define ATTENTION_PARAMETERS                                                                                \
    const Row *rows, const Tile *tiles, const int *blocks, const float *qkv, const bf16 *kv, int tile_count, \
        int fewest_splits, int most_splits, int heads, int window, float *partials, bf16 *output
#define ATTENTION_ARGUMENTS \
    Attention{rows, tiles, blocks, qkv, kv, tile_count, fewest_splits, most_splits, heads, window, partials, output}

// The grid is (warps / 4, KV heads). Three blocks must fit a multiprocessor: the host counts on it.
#define ATTEND(HEAD_SIZE)                                                                                         \
    extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, 3) attend_##HEAD_SIZE(ATTENTION_PARAMETERS) { \
        attend<HEAD_SIZE>(ATTENTION_ARGUMENTS);                                                                   \
    }
ATTEND(16)
ATTEND(32)
ATTEND(64)
ATTEND(80)
ATTEND(96)
ATTEND(128)

// The grid is (tiles, KV heads, queries in a tile), and a thread takes one dimension.
extern "C" __global__ void merge_splits(ATTENTION_PARAMETERS, int head_size) {
    const Attention a = ATTENTION_ARGUMENTS;
    const Tile tile = tiles[blockIdx.x];
    const int in_tile = blockIdx.z, dimension = threadIdx.x, stride = head_size + 2;
    const int splits = a.splits(a.block_count(tile));
    if (splits == 1 || in_tile >= tile.queries || dimension >= head_size) return;

    const float* first = a.partial(blockIdx.x, in_tile, 0, head_size);
    float highest = -INFINITY, sum = 0.0f, total = 0.0f;
#pragma unroll 8
    for (int split = 0; split < splits; split++) highest = fmaxf(highest, first[split * stride + head_size]);
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
        const float* partial = first + split * stride;
        const float share = exp2f(partial[head_size] - highest);
        sum += share * partial[dimension];
        total += share * partial[head_size + 1];
    }
    const int query = tile.first_query + in_tile;
    output[(size_t(a.row(query)) * heads + a.head(query)) * head_size + dimension] = to_bf16(sum / total);
}
