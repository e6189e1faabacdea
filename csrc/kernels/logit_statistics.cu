// What a cross-entropy needs to know of each row of logits, from one read of it.
//
// A block takes a row. Each thread sums exponentials relative to the largest logit that it has met,
// and rescales its sum when it meets a larger one, so the maximum needs no pass of its own.

#include <climits>

#include "logits.cuh"
#include "row_group.cuh"

namespace te {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kLoadsAhead = 4;
// SUM_UNIT of te_plugin/ops/cross_entropy/types.py.
constexpr float kSumUnit = 0x1p-24f;

// Integers that order as floats do, with NaN on top as in argmax, and the two zeros equal.
__device__ int Rank(float x) {
  const int bits = __float_as_int(x + 0.f);
  return isnan(x) ? INT_MAX : bits < 0 ? bits ^ INT_MAX : bits;
}

// Keeps inf - inf out of the exponents.
__device__ float Shift(float peak) { return fminf(fmaxf(peak, -FLT_MAX), FLT_MAX); }

struct Running {
  int rank = INT_MIN, place = INT_MAX;
  float shift = -FLT_MAX, total = 0.f, sum = 0.f;

  // The first `count` of these products are words, from the column `col`.
  __device__ __forceinline__ void Add(const Squash& squash, const Floats& products, int col,
                                      int count) {
    // Products that differ can be equal logits, where a soft cap saturates.
    Floats logits;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) logits[i] = Logit(squash, products[i]);
    float largest = logits[0];
#pragma unroll
    for (int i = 1; i < kLanes; ++i) {
      if (i < count) asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(logits[i]));
    }
    if (Rank(largest) > rank) {
      rank = Rank(largest);
#pragma unroll
      for (int i = kLanes - 1; i >= 0; --i) {
        if (i < count && (logits[i] == largest || isnan(logits[i]))) place = col + i;
      }
      const float raised = fmaxf(shift, Shift(largest));
      total *= FastExp(shift - raised);
      shift = raised;
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (i >= count) continue;
      total += FastExp(logits[i] - shift);
      sum = fmaf(logits[i], kSumUnit, sum);
    }
  }
};

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads)
    LogitStatisticsKernel(const __grid_constant__ LogitStatisticsArgs args) {
  __shared__ RowGroup::Scratch scratch;
  __shared__ uint32_t maxima[2][kMaxThreads / 32];
  if constexpr (kCapped) __builtin_assume(args.squash.cap != 0.f);
  const Squash squash = {args.squash.scale, kCapped ? args.squash.cap : 0.f};
  const int64_t row = blockIdx.x;
  const T* products = static_cast<const T*>(args.products) + row * args.cols;
  const int words = *args.words, whole = words / kLanes * kLanes, stride = blockDim.x * kLanes;

  Running own;
  Floats values;
  for (int first = threadIdx.x * kLanes; first < whole; first += kLoadsAhead * stride) {
    Vec<T> loaded[kLoadsAhead];
#pragma unroll
    for (int i = 0; i < kLoadsAhead; ++i) {
      loaded[i] = Vec<T>::Load(products, min(first + i * stride, whole - kLanes));
    }
#pragma unroll
    for (int i = 0; i < kLoadsAhead; ++i) {
      if (first + i * stride >= whole) continue;
      loaded[i].Unpack(values);
      own.Add(squash, values, first + i * stride, kLanes);
    }
  }
  if (threadIdx.x == 0 && whole < words) {
    Vec<T>::Load(products, whole).Unpack(values);
    own.Add(squash, values, whole, words - whole);
  }

  RowGroup group(scratch);
  const float shift = group.Max(own.shift);
  const float2 sums = group.Sum({own.total * FastExp(own.shift - shift), own.sum});
  const uint32_t rank = uint32_t(own.rank) ^ 0x80000000u;
  const bool leads = rank == BlockMax(rank, maxima[0]);
  const int place = INT_MAX - BlockMax(leads ? INT_MAX - own.place : 0, maxima[1]);
  if (threadIdx.x != 0) return;
  const int label = args.labels[row];
  args.peak[row] = words ? Logit(squash, float(products[place])) : -INFINITY;
  args.argmax[row] = words ? place : 0;
  args.total[row] = sums.x;
  args.sum[row] = sums.y;
  args.picked[row] = 0 <= label && label < words ? Logit(squash, float(products[label])) : 0.f;
}

}  // namespace

cudaError_t LaunchLogitStatistics(const LogitStatisticsArgs& args, cudaStream_t stream) {
  const int threads =
      std::min<int64_t>(kMaxThreads, CeilDiv(args.cols, 32 * kLanes * kLoadsAhead) * 32);
  return WithType(args.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel =
        args.squash.cap ? LogitStatisticsKernel<T, true> : LogitStatisticsKernel<T, false>;
    kernel<<<args.rows, threads, 0, stream>>>(args);
    return cudaGetLastError();
  });
}

}  // namespace te
