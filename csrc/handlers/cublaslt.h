// A GEMM on cuBLASLt: out[M, N] = alpha * lhs[M, K] rhs[N, K]^T + bias[N] + addend[M, N].
#pragma once

#include <cublasLt.h>

#include "handlers.h"

namespace te {

// Operands of uint8 hold two E2M1 values in each byte. 16-bit operands have no scales.
struct Problem {
  Buffer lhs, rhs, lhs_scale, rhs_scale, bias, addend;
  Buffer coefficients;  // Alpha at its start and beta in its middle. Without it alpha is 1.
  Buffer out;
  int32_t lhs_mode, rhs_mode;  // cublasLtMatmulMatrixScale_t
  bool fast_accumulation;
  void* workspace;
  size_t workspace_bytes;

  int64_t m() const { return lhs.dimensions()[0]; }
  int64_t n() const { return rhs.dimensions()[0]; }
  int64_t k() const { return lhs.dimensions()[1] * (lhs.element_type() == ffi::U8 ? 2 : 1); }
};

// It allocates, so it must come before XLA records any command buffer.
cublasStatus_t StartCublasLt(int device);
cublasStatus_t RunGemm(int device, const Problem& problem, cudaStream_t stream);

}  // namespace te
