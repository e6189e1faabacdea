// Vectors that all of a matrix's rows share, or that each example, a run of rows, has its own of.
#pragma once

#include <algorithm>

#include "call.h"

namespace te {

// The rows of each example, or 0 if the vectors are shared. Absent ones do not count.
inline uint32_t ExampleRows(Call& call, int64_t rows, int64_t cols,
                            std::initializer_list<Buffer> vectors) {
  int64_t size = 0;
  for (const Buffer& vector : vectors) {
    const int64_t own = vector.element_count();
    call.Require(!own || (vector.element_type() == ffi::F32 && (!size || own == size)),
                 "a matrix's vectors are float32, and of one size");
    size = std::max(size, own);
  }
  if (size == 0 || size == cols) return 0;
  const bool fits = cols && size % cols == 0 && rows % (size / cols) == 0 && rows <= UINT32_MAX;
  call.Require(fits, "there is one vector for all rows, or one for each of some equal runs");
  return fits ? rows / (size / cols) : 0;
}

}  // namespace te
