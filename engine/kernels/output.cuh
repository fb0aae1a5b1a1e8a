// How a product reaches its output. The modes have twins in src/gpu/product.rs.
#pragma once

#include "warp.cuh"

enum { REPLACE_F32, ADD_F32, REPLACE_BF16 };

__device__ __forceinline__ void write_product(void* output, size_t index, int mode, float product) {
    if (mode == REPLACE_BF16) {
        static_cast<bf16*>(output)[index] = to_bf16(product);
    } else {
        float* to = static_cast<float*>(output) + index;
        *to = mode == ADD_F32 ? *to + product : product;
    }
}
