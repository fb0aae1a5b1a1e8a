// The fake libcublasLt. It has only the FP8 kernels, with the manual's conditions on them.

#include <cublasLt.h>

#include "product.h"

struct cublasLtContext {};

namespace {

struct Description {
    cublasComputeType_t compute;
    cudaDataType scale_type;
    int32_t on_a = CUBLAS_OP_N, on_b = CUBLAS_OP_N;
    int32_t a_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, b_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    const float *a_scales = nullptr, *b_scales = nullptr;
};

struct Preference {
    uint64_t workspace_bytes = 0;
};

// What the heuristic's choice asks for.
constexpr size_t WORKSPACE_BYTES = 4096;
// The heuristic takes this for granted unless a preference says otherwise.
constexpr size_t ASSUMED_ALIGNMENT = 256;

const Matrix& layout(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Matrix*>(handle); }
Description& description(cublasLtMatmulDesc_t handle) { return *reinterpret_cast<Description*>(handle); }

template <typename T>
cublasStatus_t set(T& field, const void* value, size_t bytes) {
    if (!value || bytes != sizeof field) return refuse(CUBLAS_STATUS_INVALID_VALUE, "an attribute has the wrong size");
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t create(Handle* handle, T value) {
    *handle = reinterpret_cast<Handle>(new T(value));
    return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t destroy(Handle handle) {
    delete reinterpret_cast<T*>(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t check(const Description& how, const Matrix& a, const Matrix& b, const Matrix& c, const Matrix& d) {
    const auto unsupported = [](const char* why) { return refuse(CUBLAS_STATUS_NOT_SUPPORTED, why); };
    if (capability() < 89) return unsupported("FP8 needs compute capability 8.9");
    if (a.type != CUDA_R_8F_E4M3 || b.type != a.type || c.type != d.type || how.compute != CUBLAS_COMPUTE_32F ||
        how.scale_type != CUDA_R_32F || (d.type != CUDA_R_32F && d.type != CUDA_R_16BF && d.type != CUDA_R_16F))
        return unsupported("cublasLtMatmul has no such combination of types");
    if (how.on_a != CUBLAS_OP_T || how.on_b != CUBLAS_OP_N) return unsupported("FP8 needs A transposed, and B not");
    if (a.rows != b.rows || a.columns != d.rows || b.columns != d.columns || c.rows != d.rows || c.columns != d.columns)
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "the matrices' sizes don't agree");
    for (const Matrix& matrix : {a, b, c, d}) {
        if (matrix.leading < matrix.rows) return refuse(CUBLAS_STATUS_INVALID_VALUE, "a leading dimension is too small");
        if (matrix.rows * matrix.number_bytes() % 16 || matrix.leading * matrix.number_bytes() % 16)
            return unsupported("FP8 needs columns of whole 16 bytes");
    }
    if (how.a_mode != how.b_mode) return unsupported("A and B must have the same scaling mode");
    if (how.a_mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F)
        return how.a_scales || how.b_scales ? unsupported("scalar scales are not emulated") : CUBLAS_STATUS_SUCCESS;
    if (how.a_mode != CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F) return unsupported("that mode is not emulated");
    if (!how.a_scales || !how.b_scales || !is_aligned(how.a_scales, 16) || !is_aligned(how.b_scales, 16))
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "vectors of scales must be set, and aligned to 16 bytes");
    // Only Hopper has these kernels, and not for every shape. Asking is no fault.
    return capability() == 90 && !is_staged("no_outer_scales") ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    return enter() ? CUBLAS_STATUS_NOT_INITIALIZED : create(handle, cublasLtContext{});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    return create(handle, Matrix{type, int64_t(rows), int64_t(columns), leading});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute, cudaDataType_t scale) {
    return create(handle, Description{compute, scale});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) { return create(handle, Preference{}); }

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<cublasLtContext>(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return destroy<Matrix>(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return destroy<Description>(handle); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) { return destroy<Preference>(handle); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    Description& how = description(handle);
    switch (attribute) {
        case CUBLASLT_MATMUL_DESC_TRANSA: return set(how.on_a, value, bytes);
        case CUBLASLT_MATMUL_DESC_TRANSB: return set(how.on_b, value, bytes);
        case CUBLASLT_MATMUL_DESC_A_SCALE_MODE: return set(how.a_mode, value, bytes);
        case CUBLASLT_MATMUL_DESC_B_SCALE_MODE: return set(how.b_mode, value, bytes);
        case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return set(how.a_scales, value, bytes);
        case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return set(how.b_scales, value, bytes);
        default: return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "that attribute is not emulated");
    }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
    if (attribute != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "that attribute is not emulated");
    return set(reinterpret_cast<Preference*>(handle)->workspace_bytes, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t how, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
    *found = 0;
    if (enter()) return CUBLAS_STATUS_NOT_INITIALIZED;
    if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
    TRY(check(description(how), layout(a), layout(b), layout(c), layout(d)));
    if (reinterpret_cast<Preference*>(preference)->workspace_bytes < WORKSPACE_BYTES) return CUBLAS_STATUS_NOT_SUPPORTED;
    results[0] = {};
    results[0].workspaceSize = WORKSPACE_BYTES;
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    if (enter(stream)) return CUBLAS_STATUS_EXECUTION_FAILED;
    const Description& how = description(handle);
    Product product = {layout(a_layout), layout(b_layout), layout(c_layout), layout(d_layout), true, false,
                       *static_cast<const float*>(alpha), *static_cast<const float*>(beta), how.a_scales, how.b_scales};
    TRY(check(how, product.a, product.b, product.c, product.d));
    product.a.data = a, product.b.data = b, product.c.data = c, product.d.data = d;
    for (const void* pointer : {a, b, c, static_cast<const void*>(d), static_cast<const void*>(workspace)})
        if (!is_aligned(pointer, ASSUMED_ALIGNMENT))
            return refuse(CUBLAS_STATUS_INVALID_VALUE, "a matrix or the workspace is not aligned to 256 bytes");
    if (workspace_bytes < WORKSPACE_BYTES || !is_on_card(workspace, workspace_bytes))
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "the workspace is smaller than the heuristic asked for");
    note(how.a_scales ? "scaled_fp8_gemm" : "fp8_gemm");
    return submit(stream, product);
}
