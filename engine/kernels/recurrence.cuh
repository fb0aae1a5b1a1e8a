// Gated DeltaNet, one position after another, so that a result doesn't depend on where chunks end.
//
// A row of `projected` holds queries, keys, values and gates, in f32. `states` is this layer's part of the
// first state: each value head's matrix, and then the convolution's earlier inputs.
#pragma once

#include "step.cuh"
#include "warp.cuh"

constexpr int CONVOLUTION = 4;
constexpr int MOST_KEY_SIZE = 128;
// A matrix's columns don't affect one another. Four lanes share one, and a block takes this many.
constexpr int STRIP_COLUMNS = 16;

// In place, with its activation. blockIdx.x is the chunk, and a thread takes one channel.
extern "C" __global__ void convolve(const Chunk* chunks, const Save* saves, const float* weights, int channels,
                                    int stride, int state_len, float* kept, float* projected) {
    constexpr int ROWS_AHEAD = 8;
    const Chunk chunk = chunks[blockIdx.x];
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (channel >= channels || chunk.saves == 0) return;
    const auto earlier = [&](int state, int i) -> float& { return kept[size_t(state) * state_len + i * channels + channel]; };
    float taps[CONVOLUTION], inputs[CONVOLUTION];
#pragma unroll
    for (int i = 0; i < CONVOLUTION; i++) {
        taps[i] = weights[i * channels + channel];
        inputs[i] = i == 0 || chunk.state < 0 ? 0.0f : earlier(chunk.state, i - 1);
    }
    for (int s = 0, row = chunk.first_row; s < chunk.saves; s++) {
        const Save save = saves[chunk.first_save + s];
        for (; row < save.end_row; row = min(row + ROWS_AHEAD, save.end_row)) {
            float* const first = projected + size_t(row) * stride + channel;
            float ahead[ROWS_AHEAD];
#pragma unroll
            for (int r = 0; r < ROWS_AHEAD; r++) ahead[r] = row + r < save.end_row ? first[size_t(r) * stride] : 0.0f;
#pragma unroll
            for (int r = 0; r < ROWS_AHEAD; r++) {
                if (row + r >= save.end_row) break;
                float sum = 0.0f;
#pragma unroll
                for (int i = 0; i < CONVOLUTION; i++) {
                    inputs[i] = i + 1 < CONVOLUTION ? inputs[(i + 1) % CONVOLUTION] : ahead[r];
                    sum = fmaf(taps[i], inputs[i], sum);
                }
                first[size_t(r) * stride] = sum * sigmoid(sum);
            }
        }
#pragma unroll
        for (int i = 1; i < CONVOLUTION; i++) earlier(save.state, i - 1) = inputs[i];
    }
}

__device__ __forceinline__ float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Replaces values by outputs. The grid is (chunks x value heads, strips), and a strip stays in registers.
extern "C" __global__ void __launch_bounds__(4 * STRIP_COLUMNS)
    recur(const Chunk* chunks, const Save* saves, const float* controls, int controls_stride, const float* decay_rates,
          const float* decay_biases, int key_heads, int value_heads, int key_size, int is_tiled, int stride,
          int state_len, float* states, float* projected) {
    constexpr int WORDS = MOST_KEY_SIZE / 16;
    const Chunk chunk = chunks[blockIdx.x / value_heads];
    const int head = blockIdx.x % value_heads, part = threadIdx.x % 4, words = key_size / 16;
    const int key_head = is_tiled ? head % key_heads : head / (value_heads / key_heads);
    const int first_column = (head * gridDim.y + blockIdx.y) * STRIP_COLUMNS;
    const float rate = decay_rates[head], bias = decay_biases[head];
    await_earlier_kernels();
    if (chunk.saves == 0) return;
    const auto strip = [&](int state) {
        return reinterpret_cast<float4*>(states + size_t(state) * state_len + first_column * key_size) + threadIdx.x;
    };
    float4 matrix[WORDS] = {};
#pragma unroll
    for (int w = 0; w < WORDS; w++)
        if (w < words && chunk.state >= 0) matrix[w] = strip(chunk.state)[w * 4 * STRIP_COLUMNS];

    for (int s = 0, row = chunk.first_row; s < chunk.saves; s++) {
        const Save save = saves[chunk.first_save + s];
        for (; row < save.end_row; row++) {
            float* const own = projected + size_t(row) * stride;
            float& value = own[2 * key_heads * key_size + first_column + threadIdx.x / 4];
            const float4* queries = reinterpret_cast<const float4*>(own + key_head * key_size) + part;
            const float* control = controls + size_t(row) * controls_stride + head;
            const float given = value, strength = sigmoid(control[0]), time = control[value_heads] + bias;
            float4 keys[WORDS] = {};
            float query_squares = 0.0f, key_squares = 0.0f, overlap = 0.0f, recalled = 0.0f, read = 0.0f;
#pragma unroll
            for (int w = 0; w < WORDS; w++) {
                const float4 query = w < words ? queries[4 * w] : float4{};
                if (w < words) keys[w] = queries[4 * w + key_heads * key_size / 4];
                query_squares = add_dot(query_squares, query, query);
                key_squares = add_dot(key_squares, keys[w], keys[w]);
                overlap = add_dot(overlap, query, keys[w]);
                recalled = add_dot(recalled, matrix[w], keys[w]);
                read = add_dot(read, matrix[w], query);
            }
            const float decay = expf(-rate * (fmaxf(time, 0.0f) + log1pf(expf(-fabsf(time)))));
            // Queries and keys count as if they had length 1.
            const float key_scale = 1.0f / sqrtf(sum_lanes<4>(key_squares) + 1e-6f);
            const float query_scale = 1.0f / sqrtf((sum_lanes<4>(query_squares) + 1e-6f) * key_size);
            const float change = fmaf(-decay * key_scale, sum_lanes<4>(recalled), given) * strength * key_scale;
            const float output = fmaf(sum_lanes<4>(overlap), change, decay * sum_lanes<4>(read)) * query_scale;
            if (part == 0) value = output;
#pragma unroll
            for (int w = 0; w < WORDS; w++) {
                const float4 old = matrix[w], key = keys[w];
                matrix[w] = {fmaf(key.x, change, old.x * decay), fmaf(key.y, change, old.y * decay),
                             fmaf(key.z, change, old.z * decay), fmaf(key.w, change, old.w * decay)};
            }
        }
#pragma unroll
        for (int w = 0; w < WORDS; w++)
            if (w < words) strip(save.state)[w * 4 * STRIP_COLUMNS] = matrix[w];
    }
}

// A block is one warp, and takes head blockIdx.y of row blockIdx.x. The gates follow the outputs in a row.
extern "C" __global__ void norm_and_gate(const float* outputs, int stride, const float* gains, int size, float epsilon,
                                         bf16* gated) {
    const int width = gridDim.y * size;
    const float* own = outputs + size_t(blockIdx.x) * stride + blockIdx.y * size;
    await_earlier_kernels();
    float squares = 0.0f;
    for (int i = threadIdx.x; i < size; i += WARP) squares += own[i] * own[i];
    const float scale = 1.0f / sqrtf(sum_lanes(squares) / size + epsilon);
    for (int i = threadIdx.x; i < size; i += WARP) {
        const float gate = own[width + i];
        gated[size_t(blockIdx.x) * width + blockIdx.y * size + i] = to_bf16(own[i] * scale * gains[i] * gate * sigmoid(gate));
    }
}
