// bf16, reductions, copies into shared memory, the tensor-core product, and the wait for earlier kernels.
#pragma once

#include <cuda_bf16.h>

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

using bf16 = unsigned short;

__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const unsigned*>(&pair);
}

__device__ __forceinline__ float2 unpack_bf16(unsigned pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// The emulator has its own of these.
#ifdef __CUDACC__
__device__ __forceinline__ uint4* dynamic_shared() {
    extern __shared__ uint4 words[];
    return words;
}

// From Hopper on, a kernel may start while those before it still run, which hides its launch. So every kernel
// calls this before it returns, writes, or reads what another kernel wrote. No pointer to such data may be
// `__restrict__`, or the compiler could move a read above the wait.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For weights, which would only push the inputs out of the first cache.
__device__ __forceinline__ uint4 read_once(const uint4* from) {
    uint4 word;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(from));
    return word;
}

// a * b + c, on pairs of bf16.
__device__ __forceinline__ unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// bits & mask | set, which the compiler would make two instructions.
__device__ __forceinline__ unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
}

// From global to shared memory, past the registers. The word is there after `await_copies`.
__device__ __forceinline__ void copy_async(uint4* to, const uint4* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from)
                 : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// c (16 x 8) += a (16 x 16) * b (16 x 8), spread over a warp. With g = lane / 4 and t = lane % 4:
//   a.x, a.y: rows g and g + 8, columns 2t and 2t + 1;  a.z, a.w: the same, 8 columns on
//   b0: rows 2t and 2t + 1 of column g;  b1: the same, 8 rows on
//   c[0], c[1]: row g, columns 2t and 2t + 1;  c[2], c[3]: the same for row g + 8
__device__ __forceinline__ void multiply_add(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

__device__ __forceinline__ bf16 to_bf16(float value) { return bf16(pack_bf16(value, 0.0f)); }

__device__ __forceinline__ float from_bf16(bf16 value) { return __uint_as_float(unsigned(value) << 16); }

__device__ __forceinline__ float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

// Every lane gets the sum over its group of LANES neighbours, added in one fixed order.
template <int LANES = WARP>
__device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES = WARP>
__device__ __forceinline__ float max_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Gives lane i the value of warp i's first lane, or `absent` if the block has no such warp.
__device__ __forceinline__ float from_each_warp(float value, float absent) {
    __shared__ float values[WARP];
    const unsigned lane = threadIdx.x % WARP;
    __syncthreads();  // the last call's values have been read
    if (lane == 0) values[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane < blockDim.x / WARP ? values[lane] : absent;
}

__device__ __forceinline__ float sum_block(float value) { return sum_lanes(from_each_warp(sum_lanes(value), 0.0f)); }

__device__ __forceinline__ float max_block(float value) {
    return max_lanes(from_each_warp(max_lanes(value), -INFINITY));
}
