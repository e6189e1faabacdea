// A trial runs outside any XLA program, so unlike a handler it may allocate and wait.

#include "gemm_trial.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <deque>
#include <memory>
#include <stdexcept>

#include "cublaslt.h"
#include "kernels/trial_data.h"

namespace nb = nanobind;

namespace te {
namespace {

void Must(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or this thread's next launch would report it.
  throw std::runtime_error(cudaGetErrorString(error));
}

template <class T>
T Lookup(const std::string& name, std::initializer_list<std::pair<std::string_view, T>> known) {
  for (const auto& [each, value] : known) {
    if (each == name) return value;
  }
  throw std::invalid_argument("a GEMM trial does not know '" + name + "'");
}

// The deviation is what a cast leaves of normal values. A kernel's power depends on their bits.
struct Format {
  XLA_FFI_DataType dtype;
  TrialType type;
  size_t bytes;
  float deviation;
};

Format FormatNamed(const std::string& name) {
  return Lookup<Format>(name,
                        {{"float8_e4m3fn", {XLA_FFI_DataType_F8E4M3FN, TrialType::kE4M3, 1, 80}},
                         {"float8_e5m2", {XLA_FFI_DataType_F8E5M2, TrialType::kE5M2, 1, 10000}},
                         {"bfloat16", {XLA_FFI_DataType_BF16, TrialType::kBF16, 2, 1}},
                         {"float16", {XLA_FFI_DataType_F16, TrialType::kF16, 2, 1}},
                         {"float32", {XLA_FFI_DataType_F32, TrialType::kF32, 4, 1}}});
}

// A stream and its memory. Nothing here waits for the whole device, which may be in a collective.
class Scratch {
 public:
  explicit Scratch(int device) {
    Must(cudaSetDevice(device));
    Must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  Scratch(const Scratch&) = delete;

  ~Scratch() {
    for (void* block : blocks_) cudaFreeAsync(block, stream_);
    // This is when CUDA's pool gives the memory back.
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }

  cudaStream_t stream() const { return stream_; }

  void* Allocate(size_t bytes) {
    void* block = nullptr;
    Must(cudaMallocAsync(&block, bytes, stream_));
    return blocks_.emplace_back(block);
  }

  // With no rows, it stands for an absent buffer.
  Buffer Matrix(const Format& format, int64_t rows, int64_t columns) {
    Entry& entry = entries_.emplace_back(Entry{{rows, columns}});
    void* data = rows ? Allocate(rows * columns * format.bytes) : nullptr;
    entry.buffer = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, format.dtype, data, 2, entry.shape};
    return Buffer(&entry.buffer);
  }

 private:
  struct Entry {
    int64_t shape[2];
    XLA_FFI_Buffer buffer;
  };

  cudaStream_t stream_;
  std::vector<void*> blocks_;
  std::deque<Entry> entries_;
};

// It sets its thread's device, so make it, use it and drop it on a thread that XLA does not use.
class GemmTrial {
 public:
  GemmTrial(int device, int64_t m, int64_t n, int64_t k, const std::string& lhs,
            const std::string& rhs, const std::string& out, const std::string& lhs_mode,
            const std::string& rhs_mode, bool bias, const std::string& addend,
            bool fast_accumulation, size_t workspace)
      : device_(device), scratch_(device), out_format_(FormatNamed(out)) {
    const Format a = FormatNamed(lhs), b = FormatNamed(rhs), f32 = FormatNamed("float32");
    const bool apart = Lookup<bool>(addend, {{"none", 0}, {"in_place", 0}, {"apart", 1}});
    uint64_t seed = 0;
    const auto random = [&](const Format& format, int64_t rows, int64_t columns) {
      return Filled(scratch_.Matrix(format, rows, columns), format, 0, format.deviation, ++seed);
    };
    // Enough for every mode. They bring the results near 1, so that the bias and addend show.
    const auto scales = [&](const Format& of, int64_t rows) {
      const float mean = 1 / (of.deviation * std::pow(k, 0.25f));
      return Filled(scratch_.Matrix(f32, rows, k / 128 + 4), f32, mean, mean / 8, ++seed);
    };
    const Buffer result = scratch_.Matrix(out_format_, m, n);
    problem_.emplace(Problem{
        .lhs = random(a, m, k),
        .rhs = random(b, n, k),
        .lhs_scale = scales(a, m),
        .rhs_scale = scales(b, n),
        .bias = random(out_format_, bias, n),
        .addend = addend == "in_place" ? result : random(out_format_, apart ? m : 0, n),
        .coefficients = scratch_.Matrix(f32, 0, 0),
        .out = result,
        .lhs_mode = Lookup(lhs_mode, kScaleModes),
        .rhs_mode = Lookup(rhs_mode, kScaleModes),
        .fast_accumulation = fast_accumulation,
        .workspace = scratch_.Allocate(workspace),
        .workspace_bytes = workspace,
    });
    digest_ = static_cast<uint64_t*>(scratch_.Allocate(sizeof(uint64_t)));
    Filled(result, out_format_, 0, 1, 0);
  }

  std::vector<std::string> Others() const { return Candidates(device_, *problem_); }

  // Of the result's bits, or nothing if cuBLASLt will not run that choice.
  std::optional<uint64_t> Digest(const std::string& choice) {
    // An addend in place starts alike each time, and what a kernel leaves unwritten shows.
    const Buffer out = Filled(problem_->out, out_format_, 0, 1, 0);
    const cudaStream_t stream = scratch_.stream();
    if (RunGemm(device_, *problem_, choice, stream)) return std::nullopt;
    const int64_t words = out.element_count() * out_format_.bytes / sizeof(uint64_t);
    uint64_t digest = 0;
    Must(cudaMemsetAsync(digest_, 0, sizeof(digest), stream));
    Must(LaunchDigest(Data<uint64_t>(out), words, digest_, stream));
    Must(cudaMemcpyAsync(&digest, digest_, sizeof(digest), cudaMemcpyDeviceToHost, stream));
    Must(cudaStreamSynchronize(stream));
    return digest;
  }

  // Runs each choice so many times, with no pause anywhere. Gives the milliseconds of one GEMM,
  // which are infinite if cuBLASLt will not run it.
  std::vector<float> Time(const std::vector<std::pair<std::string, int>>& bursts) {
    std::vector<std::shared_ptr<CUevent_st>> marks;
    const auto mark = [&] {
      cudaEvent_t event;
      Must(cudaEventCreate(&event));
      marks.emplace_back(event, cudaEventDestroy);
      Must(cudaEventRecord(event, scratch_.stream()));
    };
    std::vector<int> done;
    mark();
    for (const auto& [choice, count] : bursts) {
      int i = 0;
      while (i < count && !RunGemm(device_, *problem_, choice, scratch_.stream())) ++i;
      done.push_back(i);
      mark();
    }
    Must(cudaStreamSynchronize(scratch_.stream()));
    std::vector<float> times(bursts.size());
    for (size_t i = 0; i < times.size(); ++i) {
      Must(cudaEventElapsedTime(&times[i], marks[i].get(), marks[i + 1].get()));
      times[i] = done[i] == bursts[i].second ? times[i] / done[i] : INFINITY;
    }
    return times;
  }

 private:
  Buffer Filled(Buffer buffer, const Format& format, float mean, float deviation, uint64_t seed) {
    Must(LaunchNormal(Data(buffer), format.type, buffer.element_count(), mean, deviation, seed,
                      scratch_.stream()));
    return buffer;
  }

  int device_;
  Scratch scratch_;
  Format out_format_;
  std::optional<Problem> problem_;
  uint64_t* digest_;
};

}  // namespace

void DefineGemmTrial(nb::module_& module) {
  using namespace nb::literals;
  using Name = const std::string&;
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def("gemm_platform", &Platform, "device"_a);
  nb::class_<GemmTrial>(module, "GemmTrial")
      .def(nb::init<int, int64_t, int64_t, int64_t, Name, Name, Name, Name, Name, bool, Name, bool,
                    size_t>(),
           "device"_a, "m"_a, "n"_a, "k"_a, "lhs"_a, "rhs"_a, "out"_a, "lhs_mode"_a, "rhs_mode"_a,
           "bias"_a, "addend"_a, "fast_accumulation"_a, "workspace"_a)
      .def("others", &GemmTrial::Others, unlocked)
      .def("digest", &GemmTrial::Digest, unlocked)
      .def("time", &GemmTrial::Time, unlocked);
}

}  // namespace te
