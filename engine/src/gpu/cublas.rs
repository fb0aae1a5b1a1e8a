//! Matrix products through cuBLAS, and in FP8 through cuBLASLt.

use std::ffi::c_void;

use anyhow::{Context, Result};
use cudarc::cublas::{result as blas, sys as blas_sys};
use cudarc::cublaslt::{result as lt, sys as lt_sys};

use super::cuda::{Address, Cuda};

/// What cuBLAS's manual recommends for Hopper. It can't allocate its own during a capture.
const WORKSPACE_BYTES: usize = 32 << 20;
/// With less, cuBLAS's manual says that calls may fail.
const LEAST_WORKSPACE_BYTES: usize = 16 << 10;
/// Only Hopper has FP8 kernels that take a scale for each row.
const HAS_OUTER_SCALES: i32 = 90;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    Bf16,
}

impl Format {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

/// `c = transpose(a) * b`, or `c +=` that, as cuBLAS takes it. All are column-major: `a` is k × m, `b`
/// is k × n and `c` is m × n. The columns of `a` and `b` follow one another with no gap.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Address,
    pub b: Address,
    pub c: Address,
    /// Numbers from the start of one column of `c` to the next.
    pub c_stride: usize,
    pub c_format: Format,
    pub adds: bool,
}

/// One of the libraries' objects, and the call that destroys it.
struct Owned<T: Copy, E>(T, unsafe fn(T) -> Result<(), E>);

impl<T: Copy, E> Drop for Owned<T, E> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and nothing else destroys it. On a lost card this may fail.
        let _ = unsafe { self.1(self.0) };
    }
}

pub struct Blas {
    handle: Owned<blas_sys::cublasHandle_t, blas::CublasError>,
    lt_handle: Owned<lt_sys::cublasLtHandle_t, lt::CublasError>,
    workspace: Address,
    workspace_bytes: usize,
}

// SAFETY: a handle may move between threads that don't use it at once, and this isn't `Sync`.
unsafe impl Send for Blas {}

impl Blas {
    /// With `deterministic`, cuBLAS gets too little workspace for its kernels that split a sum
    /// among thread blocks.
    pub fn new(cuda: &mut Cuda, deterministic: bool) -> Result<Self> {
        #[cfg(not(feature = "candle-cuda"))]
        anyhow::ensure!(
            // SAFETY: these only try to load NVIDIA's libraries.
            unsafe { blas_sys::is_culib_present() && lt_sys::is_culib_present() },
            "libcublas of CUDA 13 is not on the library path; add its folder to LD_LIBRARY_PATH"
        );
        let workspace_bytes = match deterministic {
            true => LEAST_WORKSPACE_BYTES,
            false => WORKSPACE_BYTES,
        };
        let (workspace, stream) = (cuda.allocate(workspace_bytes)?, cuda.stream()?);
        let handle = Owned(blas::create_handle()?, blas::destroy_handle);
        // SAFETY: the handle is live. The stream and the workspace are `cuda`'s, which every product takes.
        unsafe {
            // In this order, since setting the stream resets the workspace.
            blas::set_stream(handle.0, stream.cast())?;
            blas_sys::cublasSetWorkspace_v2(handle.0, workspace.0 as *mut _, workspace_bytes)
                .result()?;
        }
        Ok(Self {
            handle,
            lt_handle: Owned(lt::create_handle()?, lt::destroy_handle),
            workspace,
            workspace_bytes,
        })
    }

    /// `a` and `b` are bf16, and sums are f32.
    ///
    /// # Safety
    /// `cuda` must be the one that this was made with, and the matrices inside its allocations.
    pub unsafe fn gemm(&mut self, cuda: &Cuda, gemm: Gemm) -> Result<()> {
        use blas_sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use blas_sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};

        cuda.stream()?;
        let (alpha, beta) = (1.0_f32, f32::from(gemm.adds));
        // SAFETY: passed on to the caller.
        unsafe {
            blas::gemm_ex(
                self.handle.0,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                gemm.m as i32,
                gemm.n as i32,
                gemm.k as i32,
                (&raw const alpha).cast(),
                gemm.a.0 as *const _,
                CUDA_R_16BF,
                gemm.k as i32,
                gemm.b.0 as *const _,
                CUDA_R_16BF,
                gemm.k as i32,
                (&raw const beta).cast(),
                gemm.c.0 as *mut _,
                match gemm.c_format {
                    Format::F32 => CUDA_R_32F,
                    Format::Bf16 => CUDA_R_16BF,
                },
                gemm.c_stride as i32,
                blas_sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                blas_sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .with_context(|| format!("cuBLAS refused {gemm:?}"))
    }

    /// `a` and `b` are E4M3. `scales` has an f32 for each column of `a`, and for each of `b`. Gives
    /// `false`, having done nothing, if this card has no kernel for that shape with such scales.
    ///
    /// # Safety
    /// As for [`Blas::gemm`].
    pub unsafe fn scaled_fp8_gemm(
        &mut self,
        cuda: &Cuda,
        gemm: Gemm,
        scales: [Address; 2],
    ) -> Result<bool> {
        if cuda.card.capability != HAS_OUTER_SCALES {
            return Ok(false);
        }
        let Ok(plan) = self.plan(cuda, gemm, Some(scales)) else {
            return Ok(false);
        };
        // SAFETY: passed on to the caller.
        unsafe { self.run(cuda, gemm, &plan) }.map(|()| true)
    }

    /// `a` and `b` are E4M3, with no scales.
    ///
    /// # Safety
    /// As for [`Blas::gemm`].
    pub unsafe fn fp8_gemm(&mut self, cuda: &Cuda, gemm: Gemm) -> Result<()> {
        let plan = (self.plan(cuda, gemm, None))
            .with_context(|| format!("cuBLASLt has no FP8 kernel for {gemm:?}"))?;
        // SAFETY: passed on to the caller.
        unsafe { self.run(cuda, gemm, &plan) }
    }

    /// cuBLASLt keeps its own cache of these choices.
    fn plan(&self, cuda: &Cuda, gemm: Gemm, scales: Option<[Address; 2]>) -> Result<Plan> {
        use lt_sys::cublasLtMatmulDescAttributes_t::*;
        use lt_sys::cublasLtMatmulMatrixScale_t::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F as OUTER;
        use lt_sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        use lt_sys::cudaDataType::{CUDA_R_8F_E4M3, CUDA_R_16BF, CUDA_R_32F};

        cuda.stream()?;
        let layout = |kind, rows: usize, columns: usize, stride: usize| {
            lt::create_matrix_layout(kind, rows as u64, columns as u64, stride as i64)
                .map(|layout| Owned(layout, lt::destroy_matrix_layout))
        };
        let a = layout(CUDA_R_8F_E4M3, gemm.k, gemm.m, gemm.k)?;
        let b = layout(CUDA_R_8F_E4M3, gemm.k, gemm.n, gemm.k)?;
        let c = match gemm.c_format {
            Format::F32 => layout(CUDA_R_32F, gemm.m, gemm.n, gemm.c_stride),
            Format::Bf16 => layout(CUDA_R_16BF, gemm.m, gemm.n, gemm.c_stride),
        }?;
        let sums = lt_sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let how = Owned(
            lt::create_matmul_desc(sums, CUDA_R_32F)?,
            lt::destroy_matmul_desc,
        );
        let preference = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        // SAFETY: the objects are live, and each attribute is given with its size.
        let choice = unsafe {
            let set = |attribute, value: &[u8]| {
                lt::set_matmul_desc_attribute(how.0, attribute, value.as_ptr().cast(), value.len())
            };
            let transposed = blas_sys::cublasOperation_t::CUBLAS_OP_T as i32;
            set(CUBLASLT_MATMUL_DESC_TRANSA, &transposed.to_ne_bytes())?;
            if let Some([a_scales, b_scales]) = scales {
                set(
                    CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                    &(OUTER as i32).to_ne_bytes(),
                )?;
                set(
                    CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                    &(OUTER as i32).to_ne_bytes(),
                )?;
                set(
                    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                    &a_scales.0.to_ne_bytes(),
                )?;
                set(
                    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                    &b_scales.0.to_ne_bytes(),
                )?;
            }
            let room = self.workspace_bytes as u64;
            lt::set_matmul_pref_attribute(
                preference.0,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                (&raw const room).cast(),
                size_of_val(&room),
            )?;
            lt::get_matmul_algo_heuristic(
                self.lt_handle.0,
                how.0,
                a.0,
                b.0,
                c.0,
                c.0,
                preference.0,
            )?
        };
        Ok(Plan {
            how,
            layouts: [a, b, c],
            algorithm: choice.algo,
        })
    }

    /// # Safety
    /// As for [`Blas::gemm`], and `plan` must be of `gemm`.
    unsafe fn run(&mut self, cuda: &Cuda, gemm: Gemm, plan: &Plan) -> Result<()> {
        let (alpha, beta) = (1.0_f32, f32::from(gemm.adds));
        let ([a, b, c], output) = (&plan.layouts, gemm.c.0 as *mut c_void);
        // SAFETY: passed on to the caller.
        unsafe {
            lt::matmul(
                self.lt_handle.0,
                plan.how.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                gemm.a.0 as *const _,
                a.0,
                gemm.b.0 as *const _,
                b.0,
                output,
                c.0,
                output,
                c.0,
                &raw const plan.algorithm,
                self.workspace.0 as *mut _,
                self.workspace_bytes,
                cuda.stream()?.cast(),
            )
        }
        .with_context(|| format!("cuBLASLt refused {gemm:?}"))
    }
}

/// An FP8 product as cuBLASLt describes it, and the kernel that it chose.
struct Plan {
    how: Owned<lt_sys::cublasLtMatmulDesc_t, lt::CublasError>,
    layouts: [Owned<lt_sys::cublasLtMatrixLayout_t, lt::CublasError>; 3],
    algorithm: lt_sys::cublasLtMatmulAlgo_t,
}
