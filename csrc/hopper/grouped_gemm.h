// GEMMs over groups of rows whose sizes stay on the device. They run on sm_90a only.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace te {

enum class Element { kE4M3, kE5M2, kBF16 };

// Group g has the rows from starts[g] to ends[g], and a [k, n] matrix of its own.
enum class GroupedKind : int32_t {
  kProject,       // out[rows, n] = lhs[rows, k] rhs[g]. In FP8, rhs is [n, groups, k].
  kProjectBack,   // out[rows, k] = lhs[rows, n] rhs[g]^T, with rhs as [groups, k, n].
  kOuterProduct,  // out[g] = lhs[rows, k]^T rhs[rows, n]. In FP8, they are [k, rows] and [n, rows].
};

struct GroupedGemmArgs {
  GroupedKind kind;
  Element lhs_type, rhs_type;
  bool fast_accumulation;
  int64_t groups, rows, k, n;
  const int32_t *starts, *ends;  // In order, with no row between two groups unless it is an FP8
                                 // outer product, whose starts are multiples of 16.
  const void *lhs, *rhs;
  const float* scale;
  void* out;  // bfloat16. Rows in no group, and the matrices of empty groups, become zero.
  void* workspace;
  int64_t workspace_bytes;
};

// An entry for each group. A pitch is the one stride of a matrix that is not 1.
struct Problems {
  struct Size {
    int m, n, k;
  };
  int count;
  Size* sizes;
  const void **a, **b;
  void** out;
  int64_t *a_pitch, *b_pitch, *out_pitch;
};

// Each is in a file of its own, as they are slow to compile. `args` has CUTLASS's workspace.
cudaError_t LaunchBF16(const GroupedGemmArgs& args, const Problems& problems, cudaStream_t stream);
cudaError_t LaunchFP8(const GroupedGemmArgs& args, const Problems& problems, cudaStream_t stream);

cudaError_t LaunchGroupedGemm(const GroupedGemmArgs& args, cudaStream_t stream);

}  // namespace te
