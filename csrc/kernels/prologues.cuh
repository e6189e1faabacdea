// Prologues compute a source's values from its inputs, eight columns at a time.
// They mirror te_plugin/quant/sources.py.
#pragma once

#include "common.cuh"
#include "logits.cuh"

namespace te {

struct ValueAndSlope {
  float value, slope;
};

__device__ inline float Sigmoid(float x) {
  float sigmoid;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.f + FastExp(-x)));
  return sigmoid;
}

// x * sigmoid(t), given t and dt/dx.
__device__ inline ValueAndSlope SelfGated(float x, float t, float dt) {
  const float s = Sigmoid(t), value = x * s;
  return {value, fmaf(value * (1.f - s), dt, s)};
}

template <Activation kind>
__device__ ValueAndSlope Activate(float x) {
  if constexpr (kind == Activation::kGelu) {
    // (1 + tanh(z)) / 2 is sigmoid(2 z). The cap keeps 0 * inf out of the slope.
    constexpr float kLinear = 1.5957691216057308f, kCubic = kLinear * 0.044715f;
    const float square = x * x;
    return SelfGated(x, x * fmaf(kCubic, square, kLinear),
                     fmaf(3.f * kCubic, fminf(square, 1e4f), kLinear));
  } else if constexpr (kind == Activation::kGeluErf) {
    const float cdf = fmaf(0.5f, erff(x * 0.7071067811865476f), 0.5f);
    return {x * cdf, fmaf(x * 0.3989422804014327f, __expf(-0.5f * x * x), cdf)};
  } else if constexpr (kind == Activation::kQuickGelu) {
    return SelfGated(x, 1.702f * x, 1.702f);
  } else if constexpr (kind == Activation::kSilu) {
    return SelfGated(x, x, 1.f);
  } else {
    const float positive = x < 0.f ? 0.f : x;
    if constexpr (kind == Activation::kSquaredRelu) return {positive * positive, 2.f * positive};
    const float at_zero = kind == Activation::kMaximum ? 0.5f : 0.f;
    return {positive, x > 0.f ? 1.f : x == 0.f ? at_zero : 0.f};
  }
}

template <Activation kind>
__device__ void ActivateAll(const Floats& x, ValueAndSlope (&out)[kLanes]) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) out[i] = Activate<kind>(x[i]);
}

// The branch is uniform, and spares a copy of every kernel for every activation.
__device__ __forceinline__ void Activate(Activation kind, const Floats& x,
                                         ValueAndSlope (&out)[kLanes]) {
  if (kind == Activation::kGelu) return ActivateAll<Activation::kGelu>(x, out);
  if (kind == Activation::kSilu) return ActivateAll<Activation::kSilu>(x, out);
  if (kind == Activation::kGeluErf) return ActivateAll<Activation::kGeluErf>(x, out);
  if (kind == Activation::kQuickGelu) return ActivateAll<Activation::kQuickGelu>(x, out);
  if (kind == Activation::kRelu) return ActivateAll<Activation::kRelu>(x, out);
  if (kind == Activation::kSquaredRelu) return ActivateAll<Activation::kSquaredRelu>(x, out);
  ActivateAll<Activation::kMaximum>(x, out);
}

template <class T>
struct Unchanged {
  using Element = T;
  static constexpr int kInputs = 1, kOutputs = 1;

  __device__ Unchanged(const Source&, int64_t) {}
  __device__ void operator()(const Source& source, int64_t row, const Vec<T> (&in)[1],
                             Floats (&out)[1]) const {
    (source.keep && !__ldg(source.keep + row) ? Vec<T>{} : in[0]).Unpack(out[0]);
  }
};

template <class T>
struct Normalized {
  using Element = T;
  static constexpr int kInputs = 1, kOutputs = 1;
  Floats gamma, beta;

  __device__ Normalized(const Source& source, int64_t col) {
    LoadOr(source.gamma, col, 1.f, gamma);
    LoadOr(source.beta, col, 0.f, beta);
  }
  __device__ void operator()(const Source& source, int64_t row, const Vec<T> (&in)[1],
                             Floats (&out)[1]) const {
    const float mean = source.mean ? __ldg(source.mean + row) : 0.f;
    const float rstd = __ldg(source.rstd + row);
    in[0].Unpack(out[0]);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      out[0][i] = Normalize(out[0][i], mean, rstd, gamma[i], beta[i]);
    }
    Round<T>(source.round_to, out[0]);
  }
};

template <class T>
struct LogitsGradient {
  using Element = T;
  static constexpr int kInputs = 1, kOutputs = 1;
  Squash squash;
  int col, words;

  __device__ LogitsGradient(const Source& source, int64_t col)
      : squash(*source.squash), col(col), words(*source.words - col) {}
  __device__ __forceinline__ void operator()(const Source& source, int64_t row,
                                             const Vec<T> (&in)[1], Floats (&out)[1]) const {
    const auto [shift, softmax, at_label, everywhere] =
        __ldg(reinterpret_cast<const float4*>(source.terms) + row);
    const int label = __ldg(source.labels + row) - col;
    Floats slopes;
    in[0].Unpack(out[0]);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) out[0][i] = __fmul_rn(out[0][i], squash.scale);
    if (squash.cap) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const float tanh = FastTanh(out[0][i]);
        out[0][i] = __fmul_rn(tanh, squash.cap);
        slopes[i] = fmaf(-tanh, tanh, 1.f);
      }
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      out[0][i] = fmaf(FastExp(out[0][i] - shift), softmax, everywhere);
    }
    // Few threads hold their row's label, or any padding.
    if (unsigned(label) < kLanes || words < kLanes) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        out[0][i] = i >= words ? 0.f : i == label ? out[0][i] + at_label : out[0][i];
      }
    }
    if (squash.cap) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) out[0][i] *= slopes[i];
    }
  }
};

// Inputs: x, then the linear factor if gated, then the cotangent if this is the gradient.
template <class T, bool kGated, bool kGradient>
struct Activated {
  using Element = T;
  static constexpr int kInputs = 1 + kGated + kGradient, kOutputs = 1 + (kGated && kGradient);

  __device__ Activated(const Source&, int64_t) {}
  __device__ __forceinline__ void operator()(const Source& source, int64_t,
                                             const Vec<T> (&in)[kInputs],
                                             Floats (&out)[kOutputs]) const {
    Floats values[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) in[i].Unpack(values[i]);
    ValueAndSlope activated[kLanes];
    Activate(source.activation, values[0], activated);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      out[0][i] = kGradient ? activated[i].slope : activated[i].value;
#pragma unroll
      for (int factor = 1; factor < kInputs; ++factor) out[0][i] *= values[factor][i];
      if constexpr (kOutputs == 2) out[1][i] = activated[i].value * values[2][i];
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) Round<T>(source.round_to, out[i]);
  }
};

template <class P>
struct Tag {
  using Type = P;
};

// Calls `launch` with a Tag of the source's prologue, which must be an activation.
template <class Launch>
cudaError_t WithActivation(const Source& source, Launch launch) {
  return WithType(source.dtype, [&](auto element) {
    using T = decltype(element);
    switch (source.prologue) {
      case Prologue::kActivation:
        return launch(Tag<Activated<T, false, false>>{});
      case Prologue::kGated:
        return launch(Tag<Activated<T, true, false>>{});
      case Prologue::kActivationGrad:
        return launch(Tag<Activated<T, false, true>>{});
      case Prologue::kGatedGrad:
        return launch(Tag<Activated<T, true, true>>{});
      default:
        return cudaErrorInvalidValue;
    }
  });
}

// The same for any prologue.
template <class Launch>
cudaError_t WithPrologue(const Source& source, Launch launch) {
  if (source.prologue >= Prologue::kActivation) return WithActivation(source, launch);
  return WithType(source.dtype, [&](auto element) {
    using T = decltype(element);
    if (source.prologue == Prologue::kLogitsGrad) return launch(Tag<LogitsGradient<T>>{});
    return source.prologue == Prologue::kNorm ? launch(Tag<Normalized<T>>{})
                                              : launch(Tag<Unchanged<T>>{});
  });
}

}  // namespace te
