// The layout of one layer's KV cache: [block][KV head][keys, values], in bf16.
//
// Keys and values are stored in the order that the tensor cores take them, as
// [16 dimensions][lane][8 numbers], so attention copies a block into shared memory as it is, and
// reads each operand from there with one 16-byte load for each lane and no bank conflict.
#pragma once

#include "step.cuh"
#include "warp.cuh"

__device__ __forceinline__ size_t keys_offset(int block, int kv_head, int kv_heads, int head_size) {
    return (size_t(block) * kv_heads + kv_head) * 2 * BLOCK_TOKENS * head_size;
}

// The place of one number in a 16 x 16 right-hand operand, held as two of 8 columns.
__device__ __forceinline__ int operand_index(int summed, int column) {
    const int lane = column % 8 * 4 + summed % 8 / 2;
    return lane * 8 + column / 8 * 4 + summed / 8 * 2 + summed % 2;
}

// Scores sum over dimensions.
__device__ __forceinline__ int key_index(int slot, int dimension) {
    return dimension / 16 * 256 + operand_index(dimension % 16, slot);
}

// Outputs sum over positions.
__device__ __forceinline__ int value_index(int slot, int dimension, int head_size) {
    return BLOCK_TOKENS * head_size + dimension / 16 * 256 + operand_index(slot, dimension % 16);
}
