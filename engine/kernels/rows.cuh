// The operations that take each row by itself. blockIdx.x is the row. Widths are multiples of 16.
#pragma once

#include "blocks.cuh"
#include "experts.cuh"
#include "output.cuh"
#include "step.cuh"

// As Lookup in src/device.rs.
enum { BY_TOKEN, BY_POSITION, BY_TOKEN_TYPE };

// The table is row-major bf16 if `form` is zero, and bands if not. A thread takes eight columns at a time.
extern "C" __global__ void embed(const Row* rows, int by, const void* table, int form, int width, int mode,
                                 float* output) {
    const Row row = rows[blockIdx.x];
    const int token = by == BY_TOKEN ? row.token : by == BY_POSITION ? row.position : row.token_type;
    await_earlier_kernels();
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        uint4 eight;
        if (form) {
            const Band band(table, form & ~HALVES, width, token / BAND_OUTPUTS);
            eight = band.widen(band.fetch(token % 8, column / 16 * 16), token / 8 % 2, column / 8 % 2);
        } else {
            eight = static_cast<const uint4*>(table)[(size_t(token) * width + column) / 8];
        }
        float2* to = reinterpret_cast<float2*>(output + size_t(blockIdx.x) * width + column);
        const unsigned pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 pair = unpack_bf16(pairs[i]);
            if (mode == ADD_F32) pair.x += to[i].x, pair.y += to[i].y;
            to[i] = pair;
        }
    }
}

// RMS norm, fused with its gains, the choice of rows and the narrowing to bf16. With `samplers`,
// output row r comes from the row that sampler r names.
extern "C" __global__ void rms_norm(const float* input, const Sampler* samplers, const float4* gains, int width,
                                    float epsilon, bf16* output) {
    const size_t row = samplers ? samplers[blockIdx.x].row : blockIdx.x;
    const float4* from = reinterpret_cast<const float4*>(input + row * width);
    uint2* to = reinterpret_cast<uint2*>(output + size_t(blockIdx.x) * width);
    await_earlier_kernels();

    float squares = 0.0f;
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
        const float4 v = from[i];
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    const float scale = 1.0f / sqrtf(sum_block(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
        const float4 v = from[i], gain = gains[i];
        to[i] = {pack_bf16(v.x * scale * gain.x, v.y * scale * gain.y),
                 pack_bf16(v.z * scale * gain.z, v.w * scale * gain.w)};
    }
}

// A block takes one row's run blockIdx.y of `group` numbers.
extern "C" __global__ void norm_rows(const float* input, const float* gains, int group, float epsilon, int mode,
                                     float* output) {
    const size_t first = (size_t(blockIdx.x) * gridDim.y + blockIdx.y) * group;
    await_earlier_kernels();
    float squares = 0.0f;
    for (int i = threadIdx.x; i < group; i += blockDim.x) squares += input[first + i] * input[first + i];
    const float scale = 1.0f / sqrtf(sum_block(squares) / group + epsilon);
    for (int i = threadIdx.x; i < group; i += blockDim.x)
        write_product(output, first + i, mode, input[first + i] * scale * gains[i]);
}

// In this kernel and the next two, a thread takes one column.
extern "C" __global__ void take(const float* input, int stride, int width, bf16* output) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (column < width) output[size_t(blockIdx.x) * width + column] = to_bf16(input[size_t(blockIdx.x) * stride + column]);
}

// The bias may be null. With a cap above zero, the result goes through tanh, and an infinity becomes NaN.
extern "C" __global__ void scale_and_bias(float scale, const float* bias, float cap, int stride, int width, float* rows) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (column >= width) return;
    float& number = rows[size_t(blockIdx.x) * stride + column];
    const float value = number * scale + (bias ? bias[column] : 0.0f);
    number = cap > 0.0f ? cap * tanhf(value / cap) + 0.0f * value : value;
}

// As src/model/mod.rs defines it.
struct Activation {
    float linear, cubic, limit, offset;

    __device__ float operator()(float gate, float up) const {
        // Unlike fminf and fmaxf, these keep a NaN.
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        return gate * sigmoid(gate * (linear + cubic * gate * gate)) * (up + offset);
    }
};

// With `linear` at zero, the gate is a plain sigmoid. With `step` at zero, a row has one gate.
extern "C" __global__ void gate_values(const float* gates, int stride, int step, float linear, float cubic, float limit,
                                       float offset, int width, bf16* values) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (column >= width) return;
    bf16& number = values[size_t(blockIdx.x) * width + column];
    const float gate = gates[size_t(blockIdx.x) * stride + column * step], value = from_bf16(number);
    number = to_bf16(linear == 0.0f ? sigmoid(gate) * value : Activation{linear, cubic, limit, offset}(gate, value));
}

// Each input row holds the gates, then the values that they gate. A thread takes eight columns.
// If there are biases, each expert has a row of them, and `slots` says whose a row is.
extern "C" __global__ void gate(const bf16* input, const float* biases, const Slot* slots, float linear, float cubic,
                                float limit, float offset, int width, bf16* output) {
    const int i = blockIdx.y * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (i >= width / 8) return;
    const Activation activation = {linear, cubic, limit, offset};
    const uint4* from = reinterpret_cast<const uint4*>(input + size_t(blockIdx.x) * 2 * width);
    const float* bias = biases ? biases + size_t(slots[blockIdx.x].expert) * 2 * width + 8 * i : nullptr;
    const uint4 gates = from[i], values = from[width / 8 + i];
    const auto gated = [&](unsigned gate_pair, unsigned value_pair, int at) {
        float2 g = unpack_bf16(gate_pair), value = unpack_bf16(value_pair);
        if (bias) g.x += bias[at], g.y += bias[at + 1], value.x += bias[width + at], value.y += bias[width + at + 1];
        return pack_bf16(activation(g.x, value.x), activation(g.y, value.y));
    };
    reinterpret_cast<uint4*>(output + size_t(blockIdx.x) * width)[i] = {
        gated(gates.x, values.x, 0), gated(gates.y, values.y, 2), gated(gates.z, values.z, 4),
        gated(gates.w, values.w, 6)};
}
