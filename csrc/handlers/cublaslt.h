// A GEMM on cuBLASLt: out[M, N] = alpha * lhs[M, K] rhs[N, K]^T + bias[N] + addend[M, N].
#pragma once

#include <cublasLt.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "handlers.h"

namespace te {

inline const std::initializer_list<std::pair<std::string_view, int32_t>> kScaleModes = {
    {"tensor", CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F},
    {"16_e4m3", CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3},
    {"32_e8m0", CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0},
    {"vector", CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F},
    {"128", CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F},
    {"128x128", CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F}};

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

// The GPU's model and cuBLASLt's release.
std::string Platform(int device);

// A choice is a platform and the name of an algorithm. An empty one is the heuristic's first.
cublasStatus_t RunGemm(int device, const Problem& problem, std::string_view choice,
                       cudaStream_t stream);
// Whether the choice was made for this platform, has no known fault, and cuBLASLt accepts it.
bool CanChoose(int device, const Problem& problem, std::string_view choice);
// The choices that are worth timing against the heuristic's first.
std::vector<std::string> Candidates(int device, const Problem& problem);

}  // namespace te
