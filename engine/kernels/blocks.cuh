// Matrices of quantised weights, and how they are widened to bf16. src/gpu/blocks.rs packs them.
//
// A matrix is bands of 16 outputs. With g = lane / 4 and t = lane % 4, a band holds these in turn:
//   codes         a tile for each 32 inputs. A lane has inputs 8t to 8t + 7 of output g, then of g + 8.
//   scales        [span][g][2], for outputs g and g + 8, in f16 or f32
//   mins          the same, if there are any
//   group scales  [group][g][2] signed bytes, if there are any
//   group mins    the same but unsigned, if there are both mins and group scales
//   table         the values of 16 codes, each plus 128
// A code is a byte or a nibble. A word's nibbles are its inputs in order if they index the table.
// If not, byte i holds inputs i and i + 4, so that two masks part them.
#pragma once

#include <cuda_fp16.h>

#include "warp.cuh"

constexpr int BAND_OUTPUTS = 16;
constexpr int TILE_INPUTS = 32;
constexpr int BAND_ALIGNMENT = 128;

// A matrix's `form` is these flags. Its second byte is log2 of a span's inputs, and its third is taken off each code.
enum { NIBBLES = 1, HAS_TABLE = 2, HAS_MINS = 4, HAS_GROUP_SCALES = 8, F16_SCALES = 16, GROUPS_OF_16 = 32 };

// Eight inputs of outputs g and g + 8, as they are stored. The default widens to zeros.
struct Packed {
    uint4 codes = {0, 0, 0, 0};
    uint2 scales = {0, 0}, mins = {0, 0};
    unsigned group_scales = 0x0101, group_mins = 0x0101;
};

struct Band {
    int form, inputs, span_shift, group_shift;
    const char *codes, *scales, *mins, *group_scales, *group_mins;
    uint4 table = {0, 0, 0, 0};

    __device__ __forceinline__ Band(const void* matrix, int form, int inputs, int index)
        : form(form), inputs(inputs), span_shift(form >> 8 & 0xff), group_shift(form & GROUPS_OF_16 ? 4 : 5) {
        const auto count = [&](int shift) { return ((inputs - 1) >> shift) + 1; };
        const int code_bytes = count(5) * WARP * (form & NIBBLES ? 8 : 16);
        const int span_bytes = count(span_shift) * BAND_OUTPUTS * (form & F16_SCALES ? 2 : 4);
        const int group_bytes = form & HAS_GROUP_SCALES ? count(group_shift) * BAND_OUTPUTS : 0;
        const int terms = form & HAS_MINS ? 2 : 1, before_table = code_bytes + terms * (span_bytes + group_bytes);
        const int bytes = (before_table + 16 + BAND_ALIGNMENT - 1) / BAND_ALIGNMENT * BAND_ALIGNMENT;
        codes = static_cast<const char*>(matrix) + size_t(index) * bytes;
        scales = codes + code_bytes;
        mins = scales + span_bytes;
        group_scales = scales + terms * span_bytes;
        group_mins = group_scales + group_bytes;
        if (form & HAS_TABLE) table = read<uint4>(codes + before_table, 0);
    }

    // Only loads, so that a caller can have several on their way at once. `column` is a multiple of 8.
    __device__ __forceinline__ Packed fetch(int g, int column) const {
        Packed packed;
        if (column >= inputs) return packed;
        const int lane = column / TILE_INPUTS * WARP + 4 * g + column / 8 % 4;
        if (form & NIBBLES) {
            const uint2 words = read<uint2>(codes, lane);
            packed.codes = {words.x, 0, words.y, 0};
        } else {
            packed.codes = read<uint4>(codes, lane);
        }
        const int span = (column >> span_shift) * 8 + g, group = (column >> group_shift) * 8 + g;
        packed.scales = read_pair(scales, span);
        if (form & HAS_MINS) packed.mins = read_pair(mins, span);
        if (form & HAS_GROUP_SCALES) {
            packed.group_scales = read<unsigned short>(group_scales, group);
            if (form & HAS_MINS) packed.group_mins = read<unsigned short>(group_mins, group);
        }
        return packed;
    }

    // The eight weights of output g + 8 * side, worked out in f32 and then rounded to bf16.
    __device__ __forceinline__ uint4 widen(const Packed& packed, int side) const {
        const unsigned word = side ? packed.codes.z : packed.codes.x;
        unsigned low = word, high = side ? packed.codes.w : packed.codes.y;
        if (form & NIBBLES) {
            if (form & HAS_TABLE) {
                low = look_up(word);
                high = look_up(word >> 16);
            } else {
                low = word & 0x0f0f0f0f;
                high = word >> 4 & 0x0f0f0f0f;
            }
        }
        const float scale = of_pair(packed.scales, side) * byte_less(packed.group_scales ^ 0x8080, side, 128);
        const float least = of_pair(packed.mins, side) * byte_less(packed.group_mins, side, 0);
        const auto weight = [&](unsigned bytes, int i) { return scale * byte_less(bytes, i, form >> 16) - least; };
        return {pack_bf16(weight(low, 0), weight(low, 1)), pack_bf16(weight(low, 2), weight(low, 3)),
                pack_bf16(weight(high, 0), weight(high, 1)), pack_bf16(weight(high, 2), weight(high, 3))};
    }

   private:
    template <typename T>
    static __device__ __forceinline__ T read(const char* from, int index) {
        return __ldg(reinterpret_cast<const T*>(from) + index);
    }

    __device__ __forceinline__ uint2 read_pair(const char* from, int index) const {
        return form & F16_SCALES ? uint2{read<unsigned>(from, index), 0} : read<uint2>(from, index);
    }

    __device__ __forceinline__ float of_pair(uint2 pair, int side) const {
        if (form & F16_SCALES) return __half2float(__ushort_as_half(static_cast<unsigned short>(pair.x >> 16 * side)));
        return __uint_as_float(side ? pair.y : pair.x);
    }

    // The byte goes into the low bits of 2^23, since a card converts integers slowly.
    static __device__ __forceinline__ float byte_less(unsigned bytes, int i, int offset) {
        return __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7650 + i)) - __uint_as_float(0x4b000000 + offset);
    }

    // The table's bytes for the four lowest nibbles.
    __device__ __forceinline__ unsigned look_up(unsigned nibbles) const {
        const unsigned within = nibbles & 0x7777;
        return __byte_perm(__byte_perm(table.x, table.y, within), __byte_perm(table.z, table.w, within),
                           0x3210 | (nibbles & 0x8888) >> 1);
    }
};

// Writes bands out as row-major bf16, for cuBLAS. blockIdx.x is the band, and a warp takes one tile.
extern "C" __global__ void widen_blocks(const void* __restrict__ matrix, int form, int inputs,
                                        bf16* __restrict__ output) {
    const int lane = threadIdx.x % WARP, tile = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const int g = lane / 4, column = tile * TILE_INPUTS + 8 * (lane % 4);
    if (column >= inputs) return;
    const Band band(matrix, form, inputs, blockIdx.x);
    const Packed packed = band.fetch(g, column);
#pragma unroll
    for (int side = 0; side < 2; side++) {
        bf16* to = output + (size_t(blockIdx.x) * BAND_OUTPUTS + g + 8 * side) * inputs + column;
        *reinterpret_cast<uint4*>(to) = band.widen(packed, side);
    }
}
