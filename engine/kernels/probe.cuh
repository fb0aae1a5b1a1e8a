// Kernels that measure the card's ceilings.
#pragma once

#include "warp.cuh"

// Zeros would draw less power and let the card run faster than it does on real weights.
extern "C" __global__ void fill_noise(bf16* numbers, int count) {
    await_earlier_kernels();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const unsigned mixed = unsigned(i) * 0x9e3779b1u;
        // With these bits clear it is finite as one bf16, and as two FP8 numbers.
        numbers[i] = to_bf16(float((mixed ^ mixed >> 15) * 0x85ebca6bu >> 16) / 65536.0f - 0.5f) & ~0x4040;
    }
}

// The store can't be ruled out, which keeps the reads from being optimised away.
extern "C" __global__ void read_all(const uint4* memory, int count, unsigned* sink) {
    await_earlier_kernels();
    unsigned bits = 0;
#pragma unroll 8
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const uint4 four = memory[i];
        bits ^= four.x ^ four.y ^ four.z ^ four.w;
    }
    if (bits == 0x12345678u) *sink = bits;
}
