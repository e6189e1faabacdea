// The launcher of rotary positions, with or without an RMSNorm over each head before them.
#pragma once

#include "launch.h"

namespace te {

// A head is held by the threads of one warp, eight elements each.
constexpr int kMaxRotaryWidth = 256;

// The arrays are [outer, heads, inner, width], and the tables [table_outer, inner, sides, pairs].
// All heads share a row of the tables, and `outer` cycles through `table_outer`.
struct RotaryArgs {
  DType dtype;
  int64_t outer, heads, inner, table_outer;
  int width;
  int start, pairs;  // the columns [start, start + 2 * pairs) are turned
  int sides;         // 2 if the first and the second of a pair have entries of their own
  bool interleaved;
  bool normalized;
  float epsilon;
  const void* x;   // the backward pass reads it only if `normalized`
  const void* dy;  // null in the forward pass
  const float* cos;
  const float* sin;
  const float* gain;  // [width], or null
  void* output;       // y, or dx
  float* dgain;
  float* partial_sums;  // [partial_rows, width], with `dgain`
  int64_t partial_rows;
};

cudaError_t LaunchRotary(const RotaryArgs& args, cudaStream_t stream);

}  // namespace te
