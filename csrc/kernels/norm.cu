// LayerNorm and RMSNorm. A group of threads holds a row in registers, so each tensor is read once.

#include "row_group.cuh"

namespace te {
namespace {

constexpr int kBlockThreads = 256;
constexpr int kMaxThreads = 512;
constexpr int kMaxVectors = kMaxNormWidth / kLanes / kMaxThreads;

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 2)
    NormForwardKernel(const __grid_constant__ NormForwardArgs args) {
  __shared__ RowGroup::Scratch scratch;
  __shared__ uint32_t amax_scratch[32];
  RowGroup group(scratch);
  const int cols = args.cols;
  const float share = 1.f / cols;
  float amax = 0.f;

  // Backwards: the end of the tensor was written last, and the cast reads its start first.
  for (int64_t top = args.rows - 1 - blockIdx.x * blockDim.y; top >= 0;
       top -= gridDim.x * blockDim.y) {
    const bool active = top >= threadIdx.y;
    const int64_t row = active ? top - threadIdx.y : 0;
    Vec<T> inputs[kMaxVectors] = {};
#pragma unroll
    for (int v = 0; v < kMaxVectors; ++v) {
      if (RowGroup::Column(v) < cols)
        inputs[v] = Vec<T>::Load(args.x, row * cols + RowGroup::Column(v));
    }

    Floats x;
    float mean = 0.f, squares = 0.f;
    if (args.mean) {
#pragma unroll
      for (int v = 0; v < kMaxVectors; ++v) {
        inputs[v].Unpack(x);
#pragma unroll
        for (int i = 0; i < kLanes; ++i) mean += x[i];
      }
      mean = group.Sum(mean) * share;
    }
#pragma unroll
    for (int v = 0; v < kMaxVectors; ++v) {
      if (RowGroup::Column(v) >= cols) continue;
      inputs[v].Unpack(x);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    }
    const float rstd = rsqrtf(group.Sum(squares) * share + args.epsilon);
    if (active && threadIdx.x == 0) {
      if (args.mean) args.mean[row] = mean;
      args.rstd[row] = rstd;
    }

    if (!active || !(args.y || args.partial_amax)) continue;
#pragma unroll
    for (int v = 0; v < kMaxVectors; ++v) {
      if (RowGroup::Column(v) >= cols) continue;
      Floats gamma, beta;
      LoadOr(args.gamma, RowGroup::Column(v), 1.f, gamma);
      LoadOr(args.beta, RowGroup::Column(v), 0.f, beta);
      inputs[v].Unpack(x);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) x[i] = Normalize(x[i], mean, rstd, gamma[i], beta[i]);
      if (args.y) Vec<T>::Pack(x).Store(args.y, row * cols + RowGroup::Column(v));
      UpdateAmax(amax, x);
    }
  }

  if (!args.partial_amax) return;
  // Rounding is monotonic, so rounding the maximum gives the maximum of the rounded values.
  Floats rounded = {amax};
  Round<T>(args.round_to, rounded);
  WritePartialAmax(rounded[0], args.partial_amax, amax_scratch);
}

template <class T, int kVectors>
struct BackwardRow {
  Vec<T> dy[kVectors] = {}, x[kVectors] = {};
  float mean = 0.f, rstd = 0.f;

  __device__ BackwardRow(const NormBackwardArgs& args, int64_t row) {
    if (row >= args.rows) return;
    if (args.mean) mean = __ldg(args.mean + row);
    rstd = __ldg(args.rstd + row);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (RowGroup::Column(v) >= args.cols) continue;
      dy[v] = Vec<T>::Load(args.dy, row * args.cols + RowGroup::Column(v));
      x[v] = Vec<T>::Load(args.x, row * args.cols + RowGroup::Column(v));
    }
  }

  __device__ void Unpack(int v, Floats& grad, Floats& unit) const {
    dy[v].Unpack(grad);
    x[v].Unpack(unit);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) unit[i] = (unit[i] - mean) * rstd;
  }
};

// A thread keeps its columns from row to row, and sums their parameter gradients in registers.
template <class T, int kVectors>
__global__ void __launch_bounds__(kMaxThreads)
    NormBackwardKernel(const __grid_constant__ NormBackwardArgs args) {
  __shared__ RowGroup::Scratch scratch;
  RowGroup group(scratch);
  const int cols = args.cols;
  const float share = 1.f / cols;
  const int64_t first = blockIdx.x * blockDim.y, groups = gridDim.x * blockDim.y;
  Floats dgamma[kVectors] = {}, dbeta[kVectors] = {};

  BackwardRow<T, kVectors> next(args, first + threadIdx.y);
  for (int64_t top = first; top < args.rows; top += groups) {
    const int64_t row = top + threadIdx.y;
    const BackwardRow<T, kVectors> current = next;
    Vec<T> residual[kVectors] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (args.residual_grad && row < args.rows && RowGroup::Column(v) < cols) {
        residual[v] = Vec<T>::Load(args.residual_grad, row * cols + RowGroup::Column(v));
      }
    }
    next = BackwardRow<T, kVectors>(args, row + groups);

    Floats grad, unit, gamma;
    float2 sums = {0.f, 0.f};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (RowGroup::Column(v) >= cols) continue;
      current.Unpack(v, grad, unit);
      LoadOr(args.gamma, RowGroup::Column(v), 1.f, gamma);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        dgamma[v][i] = fmaf(grad[i], unit[i], dgamma[v][i]);
        dbeta[v][i] += grad[i];
        sums.x += grad[i] * gamma[i];
        sums.y += grad[i] * gamma[i] * unit[i];
      }
    }
    sums = group.Sum(sums);
    const float shift = args.mean ? sums.x * share : 0.f, stretch = sums.y * share;

#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (row >= args.rows || RowGroup::Column(v) >= cols) continue;
      Floats dx;
      residual[v].Unpack(dx);
      current.Unpack(v, grad, unit);
      LoadOr(args.gamma, RowGroup::Column(v), 1.f, gamma);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        dx[i] += current.rstd * (grad[i] * gamma[i] - shift - unit[i] * stretch);
      }
      Vec<T>::Pack(dx).Store(args.dx, row * cols + RowGroup::Column(v));
    }
  }

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (RowGroup::Column(v) >= cols) continue;
    const int64_t offset = (first + threadIdx.y) * cols + RowGroup::Column(v);
    if (args.dgamma) Vec<float>::Pack(dgamma[v]).Store(args.partial_sums, offset);
    if (args.dbeta) {
      Vec<float>::Pack(dbeta[v]).Store(args.partial_sums, args.partial_rows * cols + offset);
    }
  }
}

template <class T, int kVectors>
cudaError_t Backward(const NormBackwardArgs& args, cudaStream_t stream) {
  const auto kernel = NormBackwardKernel<T, kVectors>;
  const dim3 block = RowGroup::Block(args.cols / kLanes, kVectors, kBlockThreads);
  const int blocks =
      ResidentBlocks(kernel, block.x * block.y,
                     std::min(CeilDiv(args.rows, block.y), args.partial_rows / block.y));
  kernel<<<blocks, block, 0, stream>>>(args);
  if (const cudaError_t error = cudaGetLastError()) return error;
  return LaunchColumnSums({args.partial_sums, args.dgamma},
                          {args.partial_sums + args.partial_rows * args.cols, args.dbeta},
                          blocks * block.y, args.cols, stream);
}

}  // namespace

cudaError_t LaunchNormForward(const NormForwardArgs& args, cudaStream_t stream) {
  return WithType(args.dtype, [&](auto element) {
    const auto kernel = NormForwardKernel<decltype(element)>;
    const dim3 block = RowGroup::Block(args.cols / kLanes, kMaxVectors, kBlockThreads);
    const int blocks = ResidentBlocks(kernel, block.x * block.y,
                                      std::min<int64_t>(CeilDiv(args.rows, block.y), kAmaxSlots));
    kernel<<<blocks, block, 0, stream>>>(args);
    return cudaGetLastError();
  });
}

cudaError_t LaunchNormBackward(const NormBackwardArgs& args, cudaStream_t stream) {
  return WithType(args.dtype, [&](auto element) {
    using T = decltype(element);
    return args.cols <= kMaxNormWidth / 2 ? Backward<T, kMaxVectors / 2>(args, stream)
                                          : Backward<T, kMaxVectors>(args, stream);
  });
}

}  // namespace te
