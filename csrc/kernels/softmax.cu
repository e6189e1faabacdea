// Scaled and masked softmax. A group of threads holds a row in registers.

#include <cmath>

#include "row_group.cuh"

namespace te {
namespace {

constexpr int kMaxThreads = 512;

// One row of the arguments. Rows that are not a whole number of vectors go element by element.
template <class T, bool kAligned>
struct Row {
  int64_t index;
  int keys, visible;
  bool active;

  __device__ explicit Row(const SoftmaxArgs& args) : keys(args.keys) {
    index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    active = index < args.rows;
    visible = args.causal ? min(args.keys, index % args.queries + 1) : keys;
    if (!active) visible = 0;
  }

  // What lies past the last visible vector is never read.
  __device__ Vec<T> Load(const void* from, int col) const {
    Vec<T> v = {};
    if (col >= visible) return v;
    if constexpr (kAligned) return Vec<T>::Load(from, index * keys + col);
    const uint16_t* elements = static_cast<const uint16_t*>(from) + index * keys + col;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (col + i < keys) v.words[i / 2] |= uint32_t{elements[i]} << (i % 2 * 16);
    }
    return v;
  }

  // A byte for each key, non-zero if the mask hides it.
  __device__ uint64_t LoadMask(const SoftmaxArgs& args, int col) const {
    if (!args.mask || col >= visible) return 0;
    const int64_t mask_row = index / args.rows_per_mask * args.queries + index % args.queries;
    const uint8_t* bytes = args.mask + mask_row * keys + col;
    if constexpr (kAligned) return __ldg(reinterpret_cast<const uint64_t*>(bytes));
    uint64_t packed = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (col + i < keys) packed |= uint64_t{bytes[i]} << (8 * i);
    }
    return packed;
  }

  __device__ void Store(void* to, int col, const Floats& values) const {
    if (!active || col >= keys) return;
    const Vec<T> v = Vec<T>::Pack(values);
    if constexpr (kAligned) return v.Store(to, index * keys + col);
    uint16_t* elements = static_cast<uint16_t*>(to) + index * keys + col;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (col + i < keys) elements[i] = v.words[i / 2] >> (i % 2 * 16);
    }
  }
};

template <class T, int kVectors, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads)
    SoftmaxForwardKernel(const __grid_constant__ SoftmaxArgs args) {
  __shared__ RowGroup::Scratch scratch;
  RowGroup group(scratch);
  const Row<T, kAligned> row(args);
  Vec<T> logits[kVectors];
  uint64_t masks[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    logits[v] = row.Load(args.input, RowGroup::Column(v));
    masks[v] = row.LoadMask(args, RowGroup::Column(v));
  }

  Floats x[kVectors];
  float peak = -INFINITY, sum = 0.f;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    logits[v].Unpack(x[v]);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const bool hidden = RowGroup::Column(v) + i >= row.visible || (masks[v] >> (8 * i) & 0xff);
      x[v][i] = hidden ? -INFINITY : x[v][i] * args.scale;
      peak = fmaxf(peak, x[v][i]);
    }
  }
  peak = group.Max(peak);
  if (args.mask && peak == -INFINITY) peak = 0.f;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sum += x[v][i] = __expf(x[v][i] - peak);
  }
  sum = group.Sum(sum);
  const float share = sum == 0.f ? 0.f : 1.f / sum;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) x[v][i] *= share;
    row.Store(args.output, RowGroup::Column(v), x[v]);
  }
}

template <class T, int kVectors, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads)
    SoftmaxBackwardKernel(const __grid_constant__ SoftmaxArgs args) {
  __shared__ RowGroup::Scratch scratch;
  RowGroup group(scratch);
  const Row<T, kAligned> row(args);
  Vec<T> weights[kVectors], cotangents[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    weights[v] = row.Load(args.input, RowGroup::Column(v));
    cotangents[v] = row.Load(args.cotangent, RowGroup::Column(v));
  }

  Floats y, dy;
  float inner = 0.f;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    weights[v].Unpack(y);
    cotangents[v].Unpack(dy);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) inner = fmaf(y[i], dy[i], inner);
  }
  inner = group.Sum(inner);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    weights[v].Unpack(y);
    cotangents[v].Unpack(dy);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) y[i] *= args.scale * (dy[i] - inner);
    row.Store(args.output, RowGroup::Column(v), y);
  }
}

template <class T, int kVectors, bool kAligned>
cudaError_t Launch(const SoftmaxArgs& args, cudaStream_t stream) {
  const dim3 block = RowGroup::Block(CeilDiv(args.keys, kLanes), kVectors, 128);
  const auto kernel = args.cotangent ? SoftmaxBackwardKernel<T, kVectors, kAligned>
                                     : SoftmaxForwardKernel<T, kVectors, kAligned>;
  kernel<<<CeilDiv(args.rows, block.y), block, 0, stream>>>(args);
  return cudaGetLastError();
}

template <class T>
cudaError_t Launch(const SoftmaxArgs& args, cudaStream_t stream) {
  constexpr int kMaxVectors = kMaxSoftmaxKeys / kLanes / kMaxThreads;
  if (args.keys % kLanes) return Launch<T, kMaxVectors, false>(args, stream);
  if (args.keys <= 512) return Launch<T, 2, true>(args, stream);
  return args.keys <= kMaxSoftmaxKeys / 2 ? Launch<T, kMaxVectors / 2, true>(args, stream)
                                          : Launch<T, kMaxVectors, true>(args, stream);
}

}  // namespace

cudaError_t LaunchSoftmax(const SoftmaxArgs& args, cudaStream_t stream) {
  return args.dtype == DType::kBF16 ? Launch<__nv_bfloat16>(args, stream)
                                    : Launch<__half>(args, stream);
}

}  // namespace te
