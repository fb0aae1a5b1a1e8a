// What goes before and after an FP8 product. Weights and inputs are row-major E4M3, and each row has
// an f32 scale of its own, so no row's rounding depends on another's.
#pragma once

#include <cuda_fp8.h>

#include "output.cuh"

constexpr float LARGEST_FP8 = 448.0f;

// A block takes one row, and a thread eight numbers at a time.
extern "C" __global__ void quantise_rows(const bf16* input, int width, uint2* output, float* scales) {
    await_earlier_kernels();
    const uint4* from = reinterpret_cast<const uint4*>(input + size_t(blockIdx.x) * width);
    // Not zero, so that a row of zeros has a scale to divide by.
    float largest = 1e-30f;
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        const uint4 eight = from[i];
        const auto take = [&](unsigned pair) {
            const float2 two = unpack_bf16(pair);
            largest = fmaxf(largest, fmaxf(fabsf(two.x), fabsf(two.y)));
        };
        take(eight.x), take(eight.y), take(eight.z), take(eight.w);
    }
    const float scale = max_block(largest) / LARGEST_FP8, inverse = 1.0f / scale;
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    const auto narrow = [&](unsigned pair) {
        const float2 two = unpack_bf16(pair);
        return unsigned(__nv_cvt_float2_to_fp8x2({two.x * inverse, two.y * inverse}, __NV_SATFINITE, __NV_E4M3));
    };
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        const uint4 eight = from[i];
        output[size_t(blockIdx.x) * (width / 8) + i] = {narrow(eight.x) | narrow(eight.y) << 16,
                                                        narrow(eight.z) | narrow(eight.w) << 16};
    }
}

// Applies the scales where cuBLASLt can't. `products` has the output's type and stride, and may be the
// output itself. blockIdx.x is the row.
extern "C" __global__ void scale_products(const void* products, const float* row_scales, const float* output_scales,
                                          int outputs, int stride, int mode, void* output) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (column >= outputs) return;
    const size_t index = size_t(blockIdx.x) * stride + column;
    const float product = mode == REPLACE_BF16 ? from_bf16(static_cast<const bf16*>(products)[index])
                                               : static_cast<const float*>(products)[index];
    write_product(output, index, mode, product * (row_scales[blockIdx.x] * output_scales[column]));
}
