// Products with quantised weights, which are widened in registers for the tensor cores. Inputs stay bf16.
#pragma once

#include "blocks.cuh"
#include "output.cuh"

constexpr int PRODUCT_WARPS = 8;
constexpr int ROW_TILES = 4;    // of 8 rows, in one block
constexpr int TILES_AHEAD = 4;  // that a warp fetches before it uses the first

// A block takes one band and up to 32 rows. Warp w sums tiles w, w + 8 and so on, and the warps are
// then added in order, so a row's result doesn't depend on the others.
__device__ __forceinline__ void multiply_band(const Band& band, const bf16* __restrict__ input, int rows, int mode,
                                              void* output, int stride) {
    __shared__ float partial[PRODUCT_WARPS][ROW_TILES][4][WARP];
    constexpr int STEP = PRODUCT_WARPS * TILE_INPUTS;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const int inputs = band.inputs, first_row = blockIdx.y * 8 * ROW_TILES;

    float sums[ROW_TILES][4] = {};
    for (int start = warp * TILE_INPUTS; start < inputs; start += TILES_AHEAD * STEP) {
        Packed packed[TILES_AHEAD];
#pragma unroll
        for (int k = 0; k < TILES_AHEAD; k++) packed[k] = band.fetch(g, start + k * STEP + 8 * t);
#pragma unroll
        for (int k = 0; k < TILES_AHEAD; k++) {
            if (start + k * STEP >= inputs) break;
            const int column = start + k * STEP + 8 * t;
            const uint4 upper = band.widen(packed[k], 0), lower = band.widen(packed[k], 1);
#pragma unroll
            for (int n = 0; n < ROW_TILES; n++) {
                if (first_row + 8 * n >= rows) break;
                const int row = first_row + 8 * n + g;
                uint4 x = {0, 0, 0, 0};
                if (row < rows && column < inputs)
                    x = *reinterpret_cast<const uint4*>(input + size_t(row) * inputs + column);
                // Weights and inputs are taken in the same shuffled order.
                multiply_add(sums[n], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
                multiply_add(sums[n], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
            }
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
        write_product(output, size_t(row) * stride + blockIdx.x * BAND_OUTPUTS + g + i / 2 * 8, mode, sum);
    }
}

// Each of these fixes the width of a code, so that the other width's branches compile away.
extern "C" __global__ void __launch_bounds__(PRODUCT_WARPS * WARP)
    multiply_bytes(const void* __restrict__ matrix, int form, int inputs, const bf16* __restrict__ input, int rows,
                   int mode, void* output, int stride) {
    multiply_band(Band(matrix, form & ~(NIBBLES | HAS_TABLE), inputs, blockIdx.x), input, rows, mode, output, stride);
}

extern "C" __global__ void __launch_bounds__(PRODUCT_WARPS * WARP)
    multiply_nibbles(const void* __restrict__ matrix, int form, int inputs, const bf16* __restrict__ input, int rows,
                     int mode, void* output, int stride) {
    multiply_band(Band(matrix, form | NIBBLES, inputs, blockIdx.x), input, rows, mode, output, stride);
}
