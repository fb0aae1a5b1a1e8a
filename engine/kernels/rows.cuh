// The operations that take each row by itself. blockIdx.x is the row. Widths are multiples of 16.
#pragma once

#include "blocks.cuh"
#include "kv.cuh"

// The table is row-major bf16 if `form` is zero, and bands if not. A thread takes eight columns at a time.
extern "C" __global__ void embed(const Row* rows, const void* table, int form, int width, float* output) {
    const int token = rows[blockIdx.x].token;
    await_earlier_kernels();
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        uint4 eight;
        if (form) {
            const Band band(table, form, width, token / BAND_OUTPUTS);
            eight = band.widen(band.fetch(token % 8, column / 16 * 16), token / 8 % 2, column / 8 % 2);
        } else {
            eight = static_cast<const uint4*>(table)[(size_t(token) * width + column) / 8];
        }
        float2* to = reinterpret_cast<float2*>(output + size_t(blockIdx.x) * width + column);
        to[0] = unpack_bf16(eight.x);
        to[1] = unpack_bf16(eight.y);
        to[2] = unpack_bf16(eight.z);
        to[3] = unpack_bf16(eight.w);
    }
}

// RMS norm, fused with its gains, the choice of rows and the narrowing to bf16. With `samplers`,
// output row r comes from the row that sampler r names.
extern "C" __global__ void rms_norm(const float* input, const Sampler* samplers, const float4* gains, int width,
                                    float epsilon, bf16* output) {
    const size_t row = samplers ? samplers[blockIdx.x].row : blockIdx.x;
    const float4* from = reinterpret_cast<const float4*>(input + row * width);
    uint2* to = reinterpret_cast<uint2*>(output + size_t(blockIdx.x) * width);
    await_earlier_kernels();

    float squares = 0.0f;
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
        const float4 v = from[i];
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    const float scale = 1.0f / sqrtf(sum_block(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
        const float4 v = from[i], gain = gains[i];
        to[i] = {pack_bf16(v.x * scale * gain.x, v.y * scale * gain.y),
                 pack_bf16(v.z * scale * gain.z, v.w * scale * gain.w)};
    }
}

// Each input row holds the gates, then the values that they gate. A thread takes eight columns.
extern "C" __global__ void gate(const bf16* input, int width, bf16* output) {
    const int i = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (i >= width / 8) return;
    const uint4* from = reinterpret_cast<const uint4*>(input + size_t(blockIdx.x) * 2 * width);
    const uint4 gates = from[i], values = from[width / 8 + i];
    const auto gated = [](unsigned gate_pair, unsigned value_pair) {
        const float2 g = unpack_bf16(gate_pair), value = unpack_bf16(value_pair);
        return pack_bf16(g.x / (1.0f + expf(-g.x)) * value.x, g.y / (1.0f + expf(-g.y)) * value.y);
    };
    reinterpret_cast<uint4*>(output + size_t(blockIdx.x) * width)[i] = {
        gated(gates.x, values.x), gated(gates.y, values.y), gated(gates.z, values.z), gated(gates.w, values.w)};
}

// Adds a bias, and then norms the heads of queries and keys. Either may be null. A block is one warp,
// and takes head blockIdx.y.
extern "C" __global__ void adjust_heads(const float* bias, const float* norms, int heads, int kv_heads,
                                        int head_size, float epsilon, bf16* qkv) {
    const int head = blockIdx.y;
    bf16* numbers = qkv + (size_t(blockIdx.x) * gridDim.y + head) * head_size;
    const auto biased = [&](int i) { return from_bf16(numbers[i]) + (bias ? bias[head * head_size + i] : 0.0f); };
    await_earlier_kernels();
    const bool is_normed = norms && head < heads + kv_heads;
    float squares = 0.0f;
    for (int i = threadIdx.x; i < head_size; i += WARP) squares += biased(i) * biased(i);
    const float scale = 1.0f / sqrtf(sum_lanes(squares) / head_size + epsilon);
    for (int i = threadIdx.x; i < head_size; i += WARP)
        numbers[i] = to_bf16(is_normed ? biased(i) * scale * norms[(head >= heads) * head_size + i] : biased(i));
}

// Rotates queries in place, and stores rotated keys and plain values. A thread takes one pair of
// dimensions of one head.
extern "C" __global__ void rotate_and_store(const Row* rows, const float* frequencies, int heads, int kv_heads,
                                            int head_size, bf16* qkv, bf16* kv) {
    const int half = head_size / 2, all_heads = heads + 2 * kv_heads;
    const int pair = blockIdx.y * blockDim.x + threadIdx.x;
    const int head = pair / half, i = pair % half;
    await_earlier_kernels();
    if (head >= all_heads) return;

    const Row row = rows[blockIdx.x];
    bf16* numbers = qkv + (size_t(blockIdx.x) * all_heads + head) * head_size;
    float two[2] = {from_bf16(numbers[i]), from_bf16(numbers[i + half])};
    const bool is_value = head >= heads + kv_heads;
    if (!is_value) {
        float sine, cosine;
        sincosf(float(row.position) * frequencies[i], &sine, &cosine);
        const float low = two[0] * cosine - two[1] * sine;
        two[1] = two[1] * cosine + two[0] * sine;
        two[0] = low;
    }

    const int slot = row.position % BLOCK_TOKENS;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const int dimension = i + side * half;
        if (head < heads) {
            numbers[dimension] = to_bf16(two[side]);
        } else {
            // Stored numbers are always finite: attention multiplies a block's stale slots by zero.
            const float finite = fminf(fmaxf(two[side], -1e30f), 1e30f);
            const int index = is_value ? value_index(slot, dimension, head_size) : key_index(slot, dimension);
            kv[keys_offset(row.block, (head - heads) % kv_heads, kv_heads, head_size) + index] = to_bf16(finite);
        }
    }
}
