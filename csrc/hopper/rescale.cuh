// Lets the tensor cores add up products that have different scales.
#pragma once

#include <cfloat>

namespace te {

// Puts sums in the units of the next product, and returns those. The bound keeps them finite.
template <class... Sums>
__device__ __forceinline__ float Rescale(float from, float to, Sums&... sums) {
  const float least = fmaxf(fabsf(from) * 0x1p-80f, FLT_MIN);
  to = fabsf(to) < least ? copysignf(least, to) : to;
  const float ratio = __fdividef(from, to);
  const auto multiply = [ratio](auto& each) {
#pragma unroll
    for (float& sum : each) sum *= ratio;
  };
  (multiply(sums), ...);
  return to;
}

}  // namespace te
