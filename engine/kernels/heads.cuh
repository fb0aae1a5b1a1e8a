// What happens to queries, keys and values before attention. blockIdx.x is the row.
#pragma once

#include "kv.cuh"

// Adds a bias, which may be null, and then norms the first `normed` heads. A block is one warp, and takes head
// blockIdx.y. With `copies_keys`, a key's warp makes its value too.
extern "C" __global__ void adjust_heads(const float* bias, const float* norms, int normed, int copies_keys, int heads,
                                        int kv_heads, int head_size, float epsilon, bf16* qkv) {
    const int head = blockIdx.y, part = head < heads ? 0 : 1 + (head - heads) / kv_heads;
    bf16* numbers = qkv + (size_t(blockIdx.x) * (heads + 2 * kv_heads) + head) * head_size;
    const auto biased = [&](int i) { return from_bf16(numbers[i]) + (bias ? bias[head * head_size + i] : 0.0f); };
    await_earlier_kernels();
    float squares = 0.0f;
    for (int i = threadIdx.x; i < head_size; i += WARP) squares += biased(i) * biased(i);
    const float scale = 1.0f / sqrtf(sum_lanes(squares) / head_size + epsilon);
    for (int i = threadIdx.x; i < head_size; i += WARP) {
        const float value = biased(i);
        for (int copy = 0; copy <= (copies_keys && part == 1); copy++) {
            const bool is_normed = head + copy * kv_heads < normed;
            numbers[copy * kv_heads * head_size + i] =
                to_bf16(is_normed ? value * scale * norms[(part + copy) * head_size + i] : value);
        }
    }
}

// Rotates and scales queries in place, and stores rotated keys and plain values. A thread takes two dimensions
// of one head, of which the first `pairs` turn. A layer that stores nothing has a null `kv`.
extern "C" __global__ void rotate_and_store(const Row* rows, const float* frequencies, int pairs, float amplitude,
                                            float scale, float growth, int period, int heads, int kv_heads,
                                            int head_size, int pool, bf16* qkv, bf16* kv) {
    const int half = head_size / 2, all_heads = heads + 2 * kv_heads;
    const int pair = blockIdx.y * blockDim.x + threadIdx.x;
    const int head = pair / half, i = pair % half;
    const int position = rows[blockIdx.x].position, block = rows[blockIdx.x].blocks[pool];
    const bool is_value = head >= heads + kv_heads;
    // Before the wait, since it needs nothing that another kernel writes.
    float sine = 0.0f, cosine = 1.0f;
    if (i < pairs && !is_value) {
        sincosf(float(position) * frequencies[i], &sine, &cosine);
        sine *= amplitude, cosine *= amplitude;
    }
    const float query_scale = scale * (1.0f + growth * log1pf(float(position / period)));
    await_earlier_kernels();
    if (head >= (kv ? all_heads : heads)) return;

    bf16* numbers = qkv + (size_t(blockIdx.x) * all_heads + head) * head_size;
    const int dimensions[2] = {i < pairs ? i : 2 * i, i < pairs ? i + pairs : 2 * i + 1};
    const float low = from_bf16(numbers[dimensions[0]]), high = from_bf16(numbers[dimensions[1]]);
    const float two[2] = {low * cosine - high * sine, high * cosine + low * sine};
    const int slot = position % BLOCK_TOKENS;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const int dimension = dimensions[side];
        if (head < heads) {
            numbers[dimension] = to_bf16(two[side] * query_scale);
        } else {
            // Stored numbers are always finite: attention multiplies a block's stale slots by zero.
            const float finite = fminf(fmaxf(two[side], -1e30f), 1e30f);
            const int index = is_value ? value_index(slot, dimension, head_size) : key_index(slot, dimension);
            kv[keys_offset(block, (head - heads) % kv_heads, kv_heads, head_size) + index] = to_bf16(finite);
        }
    }
}
