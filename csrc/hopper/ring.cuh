// The barriers of a ring of stages in shared memory, which loaders fill and warp groups read.
#pragma once

#include <cutlass/arch/barrier.h>

namespace te {

template <int kStages>
struct Ring {
  // Where a thread is after so many steps round the ring. Keeping one saves dividing at each step,
  // which costs the dense GEMM, with its 6 stages, about 3%.
  struct Place {
    uint32_t stage, phase;

    __device__ Place(uint32_t step = 0) : stage(step % kStages), phase(step / kStages % 2) {}

    __device__ void Next() {
      if (++stage == kStages) stage = 0, phase ^= 1;
    }
    __device__ void Skip(uint32_t count) {
      phase ^= (stage + count) / kStages % 2;
      stage = (stage + count) % kStages;
    }
  };

  cutlass::arch::ClusterTransactionBarrier filled[kStages];
  cutlass::arch::ClusterBarrier freed[kStages];

  // With how many threads fill a stage, and how many free it.
  __device__ void Init(int fillers, int freers) {
    for (auto& each : filled) each.init(fillers);
    for (auto& each : freed) each.init(freers);
  }

  // Waits until the stage may be written, and returns it.
  __device__ int Claim(Place place) {
    freed[place.stage].wait(place.phase ^ 1);
    return place.stage;
  }

  // The barrier that a copy into the stage reports to.
  __device__ uint64_t* Filled(int stage) { return reinterpret_cast<uint64_t*>(filled + stage); }

  // The same, once it is told how many bytes the copy engine will write.
  __device__ uint64_t* Expect(int stage, int bytes) {
    filled[stage].arrive_and_expect_tx(bytes);
    return Filled(stage);
  }

  // Waits until the stage may be read, and returns it.
  __device__ int Await(Place place) {
    filled[place.stage].wait(place.phase);
    return place.stage;
  }
};

}  // namespace te
