// Products with experts and with quantised weights, which are widened in registers for the tensor cores.
#pragma once

#include "blocks.cuh"
#include "experts.cuh"
#include "output.cuh"

constexpr int PRODUCT_WARPS = 8;

// A block takes BANDS bands, and ROW_TILES times 8 rows. Warp w sums tiles w, w + 8 and so on, and the warps
// are then added in order, so a row's result depends on neither the other rows nor those two sizes.
// A warp keeps AHEAD tiles on their way, the first of them while the kernel before it still runs.
//
// With `groups`, the matrix is a stack of experts, and blockIdx.y picks a group of slots. With `slots` too,
// each slot's input is its row's.
template <int BANDS, int ROW_TILES, int AHEAD>
__device__ __forceinline__ void multiply(const void* matrix, int form, int inputs, int bands, const bf16* input,
                                         int rows, const Group* groups, const Slot* slots, int mode, void* output,
                                         int stride) {
    __shared__ float partial[PRODUCT_WARPS][BANDS * ROW_TILES * 4][WARP];
    constexpr int STEP = PRODUCT_WARPS * TILE_INPUTS;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const int first_band = blockIdx.x * BANDS;
    int first_row = blockIdx.y * 8 * ROW_TILES, before = 0;
    if (groups) {
        await_earlier_kernels();
        const Group group = groups[blockIdx.y];
        if (group.slots == 0) return;
        first_row = group.first_slot, rows = first_row + group.slots, before = group.expert * bands;
    }
    // Past the end, the last band or row stands in, and its results are dropped.
    const Band own[2] = {{matrix, form, inputs, before + first_band},
                         {matrix, form, inputs, before + min(first_band + 1, bands - 1)}};
    static_assert(BANDS <= 2);

    Packed packed[AHEAD][BANDS];
#pragma unroll
    for (int i = 0; i < AHEAD * BANDS; i++)
        packed[i / BANDS][i % BANDS] = own[i % BANDS].fetch(g, warp * TILE_INPUTS + i / BANDS * STEP + 16 * t);
    await_earlier_kernels();

    // In 16-byte words. A step's inputs are far fewer than 2^32 of those.
    unsigned sources[ROW_TILES];
#pragma unroll
    for (int n = 0; n < ROW_TILES; n++) {
        const int row = min(first_row + 8 * n + g, rows - 1);
        sources[n] = unsigned(slots ? slots[row].row : row) * (inputs / 8);
    }
    float sums[BANDS][ROW_TILES][4] = {};
    for (int start = warp * TILE_INPUTS; start < inputs; start += AHEAD * STEP) {
#pragma unroll
        for (int a = 0; a < AHEAD; a++) {
            if (start + a * STEP >= inputs) break;
            const int column = start + a * STEP + 16 * t;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint4 x[ROW_TILES] = {};
#pragma unroll
                for (int n = 0; n < ROW_TILES; n++)
                    if (column < inputs) x[n] = reinterpret_cast<const uint4*>(input)[sources[n] + column / 8 + half];
#pragma unroll
                for (int b = 0; b < BANDS; b++) {
                    const uint4 upper = own[b].widen(packed[a][b], 0, half), lower = own[b].widen(packed[a][b], 1, half);
#pragma unroll
                    for (int n = 0; n < ROW_TILES; n++) {
                        // Weights and inputs are taken in the same shuffled order.
                        multiply_add(sums[b][n], {upper.x, lower.x, upper.y, lower.y}, x[n].x, x[n].y);
                        multiply_add(sums[b][n], {upper.z, lower.z, upper.w, lower.w}, x[n].z, x[n].w);
                    }
                }
            }
#pragma unroll
            for (int b = 0; b < BANDS; b++) packed[a][b] = own[b].fetch(g, column + AHEAD * STEP);
        }
    }

#pragma unroll
    for (int i = 0; i < BANDS * ROW_TILES * 4; i++)
        partial[warp][i][lane] = sums[i / 4 / ROW_TILES][i / 4 % ROW_TILES][i % 4];
    __syncthreads();
    for (int item = warp; item < BANDS * ROW_TILES * 4; item += PRODUCT_WARPS) {
        const int band = first_band + item / 4 / ROW_TILES, i = item % 4;
        const int row = first_row + item / 4 % ROW_TILES * 8 + 2 * t + i % 2;
        if (row >= rows || band >= bands) continue;
        float sum = 0.0f;
        for (int w = 0; w < PRODUCT_WARPS; w++) sum += partial[w][item][lane];
        write_product(output, size_t(row) * stride + band * BAND_OUTPUTS + g + i / 2 * 8, mode, sum);
    }
}

// Each fixes the kind of code, so that the other kinds' branches compile away. The number is a block's rows.
#define MULTIPLY(NAME, CODES, BANDS, ROW_TILES, AHEAD, RESIDENT)                                                  \
    extern "C" __global__ void __launch_bounds__(PRODUCT_WARPS * WARP, RESIDENT)                                  \
        NAME(const void* matrix, int form, int inputs, int bands, const bf16* input, int rows,                    \
             const Group* groups, const Slot* slots, int mode, void* output, int stride) {                        \
        multiply<BANDS, ROW_TILES, AHEAD>(matrix, (form & ~(NIBBLES | HAS_TABLE | HALVES)) | (CODES), inputs,     \
                                          bands, input, rows, groups, slots, mode, output, stride);               \
    }
MULTIPLY(multiply_halves_8, HALVES, 1, 1, 2, 3)
MULTIPLY(multiply_halves_32, HALVES, 2, 4, 1, 2)
MULTIPLY(multiply_bytes_8, 0, 1, 1, 2, 4)
MULTIPLY(multiply_bytes_32, 0, 2, 4, 1, 2)
MULTIPLY(multiply_nibbles_8, NIBBLES, 1, 1, 4, 4)
MULTIPLY(multiply_nibbles_32, NIBBLES, 2, 4, 2, 2)
MULTIPLY(multiply_table_8, NIBBLES | HAS_TABLE, 1, 1, 2, 4)
MULTIPLY(multiply_table_32, NIBBLES | HAS_TABLE, 2, 4, 1, 2)
