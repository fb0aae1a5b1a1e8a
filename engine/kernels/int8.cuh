// Products with 8-bit weights, which are widened in registers. Inputs stay bf16.
//
// A matrix is tiles of 16 outputs by a group of 32 inputs, as [outputs / 16][groups]. A tile is one
// uint4 for each lane: with g = lane / 4 and t = lane % 4, inputs 8t to 8t + 7 of output g, then of
// output g + 8. Its scales are one word for each g, holding those two outputs' in bf16.
#pragma once

#include "output.cuh"

constexpr int GROUP = 32;
constexpr int PRODUCT_WARPS = 8;
constexpr int ROW_TILES = 4;  // of 8 rows, in one block

// Bytes 2 * pair and 2 * pair + 1 of a word.
__device__ __forceinline__ unsigned widen_pair(unsigned word, int pair, float scale) {
    const auto byte = [&](int i) { return float(static_cast<signed char>(word >> 8 * i)) * scale; };
    return pack_bf16(byte(2 * pair), byte(2 * pair + 1));
}

// A block takes 16 outputs and up to 32 rows. Warp w sums groups w, w + 8 and so on, and the warps are
// then added in order, so a row's result doesn't depend on the others.
extern "C" __global__ void __launch_bounds__(PRODUCT_WARPS * WARP)
    multiply_bytes(const uint4* __restrict__ tiles, const unsigned* __restrict__ scales,
                   const bf16* __restrict__ input, int inputs, int rows, int mode, void* output, int stride) {
    __shared__ float partial[PRODUCT_WARPS][ROW_TILES][4][WARP];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const int groups = (inputs + GROUP - 1) / GROUP, first_row = blockIdx.y * 8 * ROW_TILES;

    float sums[ROW_TILES][4] = {};
#pragma unroll 4
    for (int group = warp; group < groups; group += PRODUCT_WARPS) {
        const size_t tile = size_t(blockIdx.x) * groups + group;
        const uint4 w = __ldg(tiles + tile * WARP + lane);
        const unsigned both = __ldg(scales + tile * 8 + g);
        // Whole numbers up to 127 are exact in bf16. Inputs are taken in the same shuffled order.
        const uint4 first = {widen_pair(w.x, 0, 1.0f), widen_pair(w.z, 0, 1.0f), widen_pair(w.x, 1, 1.0f),
                             widen_pair(w.z, 1, 1.0f)};
        const uint4 second = {widen_pair(w.y, 0, 1.0f), widen_pair(w.w, 0, 1.0f), widen_pair(w.y, 1, 1.0f),
                              widen_pair(w.w, 1, 1.0f)};
        const int column = group * GROUP + 8 * t;
#pragma unroll
        for (int n = 0; n < ROW_TILES; n++) {
            if (first_row + 8 * n >= rows) break;
            const int row = first_row + 8 * n + g;
            uint4 x = {0, 0, 0, 0};
            if (row < rows && column < inputs) x = *reinterpret_cast<const uint4*>(input + size_t(row) * inputs + column);
            float c[4] = {};
            multiply_add(c, first, x.x, x.y);
            multiply_add(c, second, x.z, x.w);
#pragma unroll
            for (int i = 0; i < 4; i++) sums[n][i] += c[i] * from_bf16(bf16(i < 2 ? both : both >> 16));
        }
    }

#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; i++) partial[warp][i / 4][i % 4][lane] = sums[i / 4][i % 4];
    __syncthreads();
    for (int item = warp; item < 4 * ROW_TILES; item += PRODUCT_WARPS) {
        const int n = item / 4, i = item % 4, row = first_row + 8 * n + 2 * t + i % 2;
        if (row >= rows) continue;
        float sum = 0.0f;
        for (int w = 0; w < PRODUCT_WARPS; w++) sum += partial[w][n][i][lane];
        write_product(output, size_t(row) * stride + blockIdx.x * 16 + g + i / 2 * 8, mode, sum);
    }
}

// Writes tiles out as row-major bf16, for cuBLAS. blockIdx.x is 16 outputs, and a warp takes one tile.
extern "C" __global__ void widen_bytes(const uint4* __restrict__ tiles, const unsigned* __restrict__ scales,
                                       int inputs, bf16* __restrict__ output) {
    const int lane = threadIdx.x % WARP, group = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const int column = group * GROUP + 8 * (lane % 4);
    if (column >= inputs) return;
    const size_t tile = size_t(blockIdx.x) * ((inputs + GROUP - 1) / GROUP) + group;
    const uint4 w = tiles[tile * WARP + lane];
    const unsigned both = scales[tile * 8 + lane / 4];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const float scale = from_bf16(bf16(both >> 16 * side));
        const unsigned low = side ? w.z : w.x, high = side ? w.w : w.y;
        bf16* to = output + (size_t(blockIdx.x) * 16 + lane / 4 + 8 * side) * inputs + column;
        *reinterpret_cast<uint4*>(to) = {widen_pair(low, 0, scale), widen_pair(low, 1, scale),
                                         widen_pair(high, 0, scale), widen_pair(high, 1, scale)};
    }
}
