// The fake libcublas.

#include <cublas_v2.h>

#include <algorithm>

#include "product.h"

struct cublasContext {
    CUcontext context;
    CUstream stream = nullptr;
    bool has_workspace = false;
};

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    if (enter()) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext{current_context()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

// The manual says that this resets the workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {handle->context, stream, false};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
    if (!is_aligned(workspace, 256) || !is_on_card(workspace, bytes))
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "the workspace must be on the card, and aligned to 256 bytes");
    handle->has_workspace = bytes >= 16 << 10;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                            const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t) {
    if (enter(handle->context)) return CUBLAS_STATUS_EXECUTION_FAILED;
    // The manual's rows for real floating-point types with f32 sums. The other rows are not emulated.
    const bool is_16_bit = a_type == CUDA_R_16BF || a_type == CUDA_R_16F;
    if (compute != CUBLAS_COMPUTE_32F || a_type != b_type || !(is_16_bit || a_type == CUDA_R_32F) ||
        !(c_type == a_type || c_type == CUDA_R_32F))
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "cublasGemmEx has no such combination of types");
    if (a_type == CUDA_R_16BF && capability() < 80) return CUBLAS_STATUS_ARCH_MISMATCH;

    const bool transposes_a = on_a != CUBLAS_OP_N, transposes_b = on_b != CUBLAS_OP_N;
    const Matrix left = {a_type, transposes_a ? k : m, transposes_a ? m : k, lda, a};
    const Matrix right = {b_type, transposes_b ? n : k, transposes_b ? k : n, ldb, b};
    const Matrix output = {c_type, m, n, ldc, c};
    if (std::min({m, n, k}) < 0 || !alpha || !beta) return refuse(CUBLAS_STATUS_INVALID_VALUE, "a size is negative");
    for (const Matrix& matrix : {left, right, output})
        if (matrix.leading < std::max<int64_t>(1, matrix.rows) || !is_aligned(matrix.data, matrix.number_bytes()))
            return refuse(CUBLAS_STATUS_INVALID_VALUE, "a leading dimension is too small, or a matrix is misaligned");
    if (m == 0 || n == 0) return CUBLAS_STATUS_SUCCESS;
    // A card would put allocations in the graph, which may fail, so here they always do.
    if (!handle->has_workspace && handle->stream && outside_capture(handle->stream, "a capture needs cuBLAS's workspace"))
        return CUBLAS_STATUS_EXECUTION_FAILED;
    note("gemm");
    return submit(handle->stream, {left, right, output, output, transposes_a, transposes_b,
                                   *static_cast<const float*>(alpha), *static_cast<const float*>(beta)});
}
