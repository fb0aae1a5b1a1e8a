// What encoders and poolers need beyond a decoder. blockIdx.x is the row of the output.
#pragma once

#include "step.cuh"
#include "warp.cuh"

// As PoolingMethod in proto/step, and Function in src/device.rs.
enum { POOL_CLS, POOL_MEAN, POOL_LAST };
enum { GELU, TANH };

// Each thread reads back only the numbers that it wrote.
extern "C" __global__ void layer_norm(const float* shift, const float* gains, const float* biases, int width,
                                      float epsilon, float* rows, bf16* output) {
    float* row = rows + size_t(blockIdx.x) * width;
    await_earlier_kernels();
    float sum = 0.0f, squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) sum += row[i] += shift[i];
    const float mean = sum_block(sum) / width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) squares += (row[i] - mean) * (row[i] - mean);
    const float scale = 1.0f / sqrtf(sum_block(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        row[i] = (row[i] - mean) * scale * gains[i] + biases[i];
        output[size_t(blockIdx.x) * width + i] = to_bf16(row[i]);
    }
}

// A thread takes one column, here and below. Each sampler names a prompt's last row.
extern "C" __global__ void pool(const Row* rows, const Sampler* samplers, int method, const float* input, int width,
                                float* means, bf16* output) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x, last = samplers[blockIdx.x].row;
    const int first = method == POOL_LAST ? last : last - rows[last].position;
    const int count = method == POOL_MEAN ? last - first + 1 : 1;
    await_earlier_kernels();
    if (column >= width) return;
    float sum = 0.0f;
#pragma unroll 8
    for (int row = first; row < first + count; row++) sum += input[size_t(row) * width + column];
    means[size_t(blockIdx.x) * width + column] = sum / count;
    output[size_t(blockIdx.x) * width + column] = to_bf16(sum / count);
}

extern "C" __global__ void activate(const float* input, const float* bias, int function, int width, bf16* output) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (column >= width) return;
    const size_t at = size_t(blockIdx.x) * width + column;
    const float x = input[at] + bias[column];
    output[at] = to_bf16(function == GELU ? 0.5f * x * (1.0f + erff(0.70710678f * x)) : tanhf(x));
}
