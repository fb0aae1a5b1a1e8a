// The column-major product behind the fake libcublas and libcublasLt.
#pragma once

#include <cublas_api.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "card.h"

struct Matrix {
    cudaDataType type;
    // As it is stored, before any transposition.
    int64_t rows, columns, leading;
    const void* data = nullptr;

    size_t number_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_8F_E4M3 ? 1 : 2; }
    bool is_in_memory() const { return is_on_card(data, ((columns - 1) * leading + rows) * number_bytes()); }

    float get(int64_t row, int64_t column) const {
        const int64_t index = column * leading + row;
        switch (type) {
            case CUDA_R_32F: return static_cast<const float*>(data)[index];
            case CUDA_R_16F: return static_cast<const __half*>(data)[index];
            case CUDA_R_16BF: return static_cast<const __nv_bfloat16*>(data)[index];
            default: return float(static_cast<const __nv_fp8_e4m3*>(data)[index]);
        }
    }

    void set(int64_t row, int64_t column, float value) const {
        void* to = const_cast<void*>(data);
        const int64_t index = column * leading + row;
        switch (type) {
            case CUDA_R_32F: static_cast<float*>(to)[index] = value; break;
            case CUDA_R_16F: static_cast<__half*>(to)[index] = value; break;
            default: static_cast<__nv_bfloat16*>(to)[index] = value;
        }
    }

    // Each column in turn, or each row.
    std::vector<float> lines(bool of_columns) const {
        std::vector<float> numbers;
        for (int64_t line = 0; line < (of_columns ? columns : rows); line++)
            for (int64_t i = 0; i < (of_columns ? rows : columns); i++)
                numbers.push_back(of_columns ? get(i, line) : get(line, i));
        return numbers;
    }
};

// d = alpha * scales * op(a) * op(b) + beta * c
struct Product {
    Matrix a, b, c, d;
    bool transposes_a, transposes_b;
    float alpha, beta;
    // One for each row of d and one for each column, or null.
    const float *a_scales = nullptr, *b_scales = nullptr;

    const char* operator()() const {
        const int64_t m = d.rows, n = d.columns, k = transposes_a ? a.rows : a.columns;
        if (!a.is_in_memory() || !b.is_in_memory() || !d.is_in_memory() || (beta != 0 && !c.is_in_memory()) ||
            (a_scales && !(is_on_card(a_scales, 4 * m) && is_on_card(b_scales, 4 * n))))
            return "a product reaches outside its allocations";
        const std::vector<float> left = a.lines(transposes_a), right = b.lines(!transposes_b);
        const bool is_variant = is_staged("batch_variant");
        for (int64_t column = 0; column < n; column++) {
            // cuBLAS picks its kernel, and so its order of summation, by the shape.
            const int64_t first = (n + is_variant * column) % k;
            for (int64_t row = 0; row < m; row++) {
                float sum = 0;
                for (int64_t i = first; i < k; i++) sum += left[row * k + i] * right[column * k + i];
                for (int64_t i = 0; i < first; i++) sum += left[row * k + i] * right[column * k + i];
                sum *= a_scales ? alpha * a_scales[row] * b_scales[column] : alpha;
                d.set(row, column, beta == 0 ? sum : sum + beta * c.get(row, column));
            }
        }
        return nullptr;
    }
};

inline bool is_aligned(const void* pointer, size_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

inline cublasStatus_t submit(CUstream stream, const Product& product) {
    if (is_staged("blas_memory")) return CUBLAS_STATUS_ALLOC_FAILED;
    return enter(stream) || enqueue(stream, product) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
