// Enough of CUDA C++ to compile the kernels for a CPU. A block's threads run as fibers that switch
// at barriers and warp operations. This checks indexing and arithmetic, not speed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)

using std::max;
using std::min;

inline uint3 threadIdx, blockIdx, blockDim, gridDim;

struct Offer { unsigned words[6]; };

void __syncthreads();
uint4* dynamic_shared();
void copy_async(uint4* to, const uint4* from);
void await_copies();
void await_earlier_kernels();
// Waits for the whole warp, and gives what each of its lanes offered.
const Offer* exchange_in_warp(Offer own);

inline float __uint_as_float(unsigned bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned __float_as_uint(float value) {
    unsigned bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

template <typename T>
T __ldg(const T* from) { return *from; }

// A block's threads take turns, so any change is atomic.
inline int atomicAdd(int* to, int value) { return (*to += value) - value; }

inline uint4 read_once(const uint4* from) { return *from; }

inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) { return (bits & mask) | set; }

inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    const auto one = [&](int shift) {
        const auto of = [&](unsigned pair) { return __uint_as_float(pair >> shift << 16); };
        const unsigned bits = __float_as_uint(of(a) * of(b) + of(c));
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16 << shift;
    };
    return one(0) | one(16);
}

// Each nibble of `selector` picks one of the eight bytes of x and then y.
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    const unsigned long long both = static_cast<unsigned long long>(y) << 32 | x;
    const auto pick = [&](int i) { return unsigned(both >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

inline float __shfl_sync(unsigned, float value, int lane) {
    return __uint_as_float(exchange_in_warp({{__float_as_uint(value)}})[lane].words[0]);
}

inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline bool __all_sync(unsigned, bool vote) {
    const Offer* offers = exchange_in_warp({{vote}});
    return std::all_of(offers, offers + 32, [](const Offer& offer) { return offer.words[0]; });
}

// mma.m16n8k16 for bf16, with each number where the PTX manual puts it.
inline void multiply_add(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
    const Offer* offers = exchange_in_warp({{a.x, a.y, a.z, a.w, b0, b1}});
    const auto element = [&](int group, int k, int word) {
        return __uint_as_float(offers[group * 4 + k % 8 / 2].words[word] >> k % 2 * 16 << 16);
    };
    const int group = threadIdx.x % 32 >> 2, in_group = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++)
            c[i] += element(group, k, k / 8 * 2 + i / 2) * element(in_group * 2 + i % 2, k, 4 + k / 8);
}
