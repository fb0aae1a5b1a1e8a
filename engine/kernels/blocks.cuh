// Matrices of quantised weights, and how they are widened to bf16. src/gpu/blocks.rs packs them.
//
// A weight is its value times a scale, plus a shift. Both are bf16, so one instruction makes two weights.
// A matrix is bands of 16 outputs. With g = lane / 4 and t = lane % 4, a band holds these in turn:
//   codes   a tile for each 64 inputs. A lane has inputs 16t to 16t + 15 of output g, then of g + 8.
//           They fill one 16-byte word as nibbles, two as bytes and four as halves: [tile][word][lane].
//   scales  [span][g][2], for outputs g and g + 8
//   shifts  the same, if there are any
//   table   the signed values of 16 codes
// Halves are plain bf16, with no scales. Only experts are kept so, since cuBLAS takes other such matrices.
// A nibble is its value plus 8, or an index into the table. A byte is signed. Within 32 bits, even
// inputs fill the low half and odd ones the high half, so that one mask takes out a pair.
#pragma once

#include "warp.cuh"

constexpr int BAND_OUTPUTS = 16;
constexpr int TILE_INPUTS = 64;
constexpr int BAND_ALIGNMENT = 128;

// A matrix's `form` is these flags. Its second byte is log2 of a span's inputs.
enum { NIBBLES = 1, HAS_TABLE = 2, HAS_SHIFTS = 4, HALVES = 8 };

// Sixteen inputs of outputs g and g + 8, as they are stored. The default widens to zeros.
struct Packed {
    uint4 codes[4] = {};
    unsigned scales = 0, shifts = 0;
};

struct Band {
    int form, inputs, lane_words, span_shift, span_words;
    const uint4* codes;
    const unsigned* scales;
    uint4 table = {0, 0, 0, 0};

    __device__ __forceinline__ Band(const void* matrix, int form, int inputs, int index)
        : form(form), inputs(inputs), lane_words(form & NIBBLES ? 1 : form & HALVES ? 4 : 2), span_shift(form >> 8) {
        span_words = form & HALVES ? 0 : (((inputs - 1) >> span_shift) + 1) * 8;
        const int code_words = (inputs + TILE_INPUTS - 1) / TILE_INPUTS * WARP * lane_words;
        const int before_table = code_words + span_words / 4 * (form & HAS_SHIFTS ? 2 : 1);
        constexpr int ALIGNED = BAND_ALIGNMENT / 16;
        codes = static_cast<const uint4*>(matrix) + size_t(index) * ((before_table + ALIGNED) / ALIGNED * ALIGNED);
        scales = reinterpret_cast<const unsigned*>(codes + code_words);
        if (form & HAS_TABLE) table = __ldg(codes + before_table);
    }

    // Only loads, so that a caller can have several on their way at once. `column` is a multiple of 16.
    __device__ __forceinline__ Packed fetch(unsigned g, unsigned column) const {
        Packed packed;
        if (column >= unsigned(inputs)) return packed;
        const uint4* own = codes + column / TILE_INPUTS * WARP * lane_words + 4 * g + column / 16 % 4;
#pragma unroll
        for (int word = 0; word < 4; word++)
            if (word < lane_words) packed.codes[word] = read_once(own + word * WARP);
        if (form & HALVES) return packed;
        const unsigned* span = scales + (column >> span_shift) * 8 + g;
        packed.scales = __ldg(span);
        if (form & HAS_SHIFTS) packed.shifts = __ldg(span + span_words);
        return packed;
    }

    // The first or second eight weights of output g + 8 * side.
    __device__ __forceinline__ uint4 widen(const Packed& packed, int side, int half) const {
        if (form & HALVES) return packed.codes[2 * side + half];
        uint4 values;
        if (form & NIBBLES) {
            const uint4 words = packed.codes[0];
            const unsigned word = side ? (half ? words.w : words.z) : (half ? words.y : words.x);
            if (form & HAS_TABLE) {
                const unsigned even = look_up(word), odd = look_up(word >> 16);
                const auto pair = [&](int i) { return of_bytes(__byte_perm(even, odd, 0x400 + 0x101 * i)); };
                values = {pair(0), pair(1), pair(2), pair(3)};
            } else {
                values = {of_nibbles(word), of_nibbles(word >> 4), of_nibbles(word >> 8), of_nibbles(word >> 12)};
            }
        } else {
            const uint4 words = side ? packed.codes[1] : packed.codes[0];
            const unsigned low = half ? words.z : words.x, high = half ? words.w : words.y;
            values = {of_bytes(low), of_bytes(low >> 8), of_bytes(high), of_bytes(high >> 8)};
        }
        const auto twice = [&](unsigned pair) { return __byte_perm(pair, 0, side ? 0x3232 : 0x1010); };
        const unsigned scale = twice(packed.scales), shift = twice(packed.shifts);
        return {fma_pairs(values.x, scale, shift), fma_pairs(values.y, scale, shift),
                fma_pairs(values.z, scale, shift), fma_pairs(values.w, scale, shift)};
    }

   private:
    // Pairs of bf16. Seven bits in the mantissa of 128 count in ones, which spares a slow conversion.
    static constexpr unsigned ONES = 0x3f803f80, MINUS = 0x80008000, TWICE_128 = 0x43004300, TWICE_136 = 0x43084308;

    static __device__ __forceinline__ unsigned of_nibbles(unsigned bits) {
        return fma_pairs(mask_and_set(bits, 0x000f000f, TWICE_128), ONES, MINUS | TWICE_136);
    }

    // The sign bit turns the 128 that is taken off into 256.
    static __device__ __forceinline__ unsigned of_bytes(unsigned bits) {
        return fma_pairs(mask_and_set(bits, 0x00800080, TWICE_128), MINUS | ONES,
                         mask_and_set(bits, 0x007f007f, TWICE_128));
    }

    // The table's bytes for the four lowest nibbles.
    __device__ __forceinline__ unsigned look_up(unsigned nibbles) const {
        const unsigned within = nibbles & 0x7777;
        return __byte_perm(__byte_perm(table.x, table.y, within), __byte_perm(table.z, table.w, within),
                           0x3210 | (nibbles & 0x8888) >> 1);
    }
};

// Writes bands out as row-major bf16, for cuBLAS. blockIdx.x is the band, and a warp takes one tile.
extern "C" __global__ void widen_blocks(const void* matrix, int form, int inputs, bf16* output) {
    const int lane = threadIdx.x % WARP, tile = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const int g = lane / 4, column = tile * TILE_INPUTS + 16 * (lane % 4);
    const Band band(matrix, form & ~HALVES, inputs, blockIdx.x);
    const Packed packed = band.fetch(g, column);
    await_earlier_kernels();
    if (column >= inputs) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        bf16* to = output + (size_t(blockIdx.x) * BAND_OUTPUTS + g + i / 2 * 8) * inputs + column + i % 2 * 8;
        *reinterpret_cast<uint4*>(to) = band.widen(packed, i / 2, i % 2);
    }
}
