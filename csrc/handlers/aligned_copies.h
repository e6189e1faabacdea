// Kernels read 16 bytes at a time, but XLA may pass a slice of a larger buffer that starts
// anywhere, such as one weight of a flat vector of parameters. A kernel then reads a copy.
#pragma once

#include <atomic>
#include <forward_list>
#include <vector>

#include "handlers.h"

namespace te {

inline bool IsAligned(const Buffer& buffer) {
  constexpr size_t kBytes = 16;
  return buffer.size_bytes() < kBytes || reinterpret_cast<uintptr_t>(Data(buffer)) % kBytes == 0;
}

// The copies of one call. They last until the work that was enqueued in its lifetime has run, or as
// long as the command buffer that recorded that work.
class AlignedCopies {
 public:
  explicit AlignedCopies(cudaStream_t stream) : stream_(stream) {}
  AlignedCopies(const AlignedCopies&) = delete;
  ~AlignedCopies();

  // Enqueues a copy of the operand, and makes `operand` refer to it.
  cudaError_t Replace(Buffer& operand);

 private:
  cudaStream_t stream_;
  std::forward_list<XLA_FFI_Buffer> buffers_;
  std::vector<std::atomic<int>*> users_;  // Of each block of memory that the call holds.
};

}  // namespace te
