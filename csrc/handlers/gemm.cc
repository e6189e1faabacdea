// Handlers for one GEMM, and for several that run side by side.

#include <map>
#include <mutex>

#include "cublaslt.h"

namespace te {
namespace {

// The buffers of a Problem, in its order. The results are each problem's output, then a workspace.
constexpr size_t kOperands = 7;
constexpr size_t kMaxLanes = 4;
using Modes = ffi::Span<const int32_t>;

ffi::Error Failed(const std::string& what, cublasStatus_t status) {
  return ffi::Error::Internal("te_plugin: cuBLASLt could not " + what + ": " +
                              cublasLtGetStatusString(status) +
                              ". Run `te-plugin doctor`, or set te.backend=reference.");
}

ffi::Error Initialize(int32_t device, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  const cublasStatus_t status = StartCublasLt(device);
  return status == CUBLAS_STATUS_SUCCESS ? ffi::Error::Success() : Failed("start", status);
}

// Problem i goes to stream i % lanes, and uses that row of the workspace.
ffi::Error Enqueue(const cudaStream_t* streams, int32_t device, ffi::RemainingArgs& operands,
                   ffi::RemainingRets& results, Modes modes, bool fast_accumulation) {
  const size_t count = modes.size() / 2;
  if (operands.size() != kOperands * count || results.size() != count + 1) {
    return Invalid("the GEMMs' buffers do not match their number");
  }
  const Buffer workspace = Result(results, count);
  if (!IsMatrix(workspace, 256) ||
      size_t(workspace.dimensions()[0]) != std::min(count, kMaxLanes)) {
    return Invalid("the workspace needs a row for each lane");
  }
  const size_t bytes = workspace.dimensions()[1];
  for (size_t i = 0; i < count; ++i) {
    const auto operand = [&](size_t j) { return Operand(operands, i * kOperands + j); };
    const Problem p = {operand(0),
                       operand(1),
                       operand(2),
                       operand(3),
                       operand(4),
                       operand(5),
                       operand(6),
                       Result(results, i),
                       modes[2 * i],
                       modes[2 * i + 1],
                       fast_accumulation,
                       Data<char>(workspace) + i % kMaxLanes * bytes,
                       bytes};
    if (!IsMatrix(p.lhs, 16) || !IsMatrix(p.rhs, 16) || !IsMatrix(p.out, 16) ||
        p.lhs.dimensions()[1] != p.rhs.dimensions()[1]) {
      return Invalid("a GEMM takes [M, K] and [N, K], with K and N multiples of 16");
    }
    const cublasStatus_t status = RunGemm(device, p, streams[i % kMaxLanes]);
    if (status == CUBLAS_STATUS_SUCCESS) continue;
    return Failed("run a GEMM of M=" + std::to_string(p.m()) + " N=" + std::to_string(p.n()) +
                      " K=" + std::to_string(p.k()),
                  status);
  }
  return ffi::Error::Success();
}

ffi::Error Gemm(cudaStream_t stream, int32_t device, ffi::RemainingArgs operands,
                ffi::RemainingRets results, Modes modes, bool fast_accumulation) {
  if (modes.size() != 2) return Invalid("te_gemm takes one problem");
  return Enqueue(&stream, device, operands, results, modes, fast_accumulation);
}

// A device's side streams, kept until the process ends.
struct Lanes {
  cudaStream_t streams[kMaxLanes];
  cudaEvent_t event = nullptr;

  cudaError_t Create() {
    for (cudaStream_t& stream : streams) {
      if (const auto error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking))
        return error;
    }
    return cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  }

  cudaError_t Order(cudaStream_t first, cudaStream_t then) const {
    const cudaError_t error = cudaEventRecord(event, first);
    return error ? error : cudaStreamWaitEvent(then, event);
  }
};

ffi::Error ConcurrentGemms(cudaStream_t stream, int32_t device, ffi::RemainingArgs operands,
                           ffi::RemainingRets results, Modes modes, bool fast_accumulation) {
  static std::mutex mutex;
  static auto& by_device = *new std::map<int, Lanes>;
  const std::lock_guard lock(mutex);
  Lanes& lanes = by_device[device];
  cudaError_t error = lanes.event ? cudaSuccess : lanes.Create();
  for (cudaStream_t lane : lanes.streams) error = error ? error : lanes.Order(stream, lane);
  if (error) return Checked("concurrent GEMMs", error);
  const ffi::Error outcome =
      Enqueue(lanes.streams, device, operands, results, modes, fast_accumulation);
  for (cudaStream_t lane : lanes.streams) error = error ? error : lanes.Order(lane, stream);
  return outcome.success() ? Checked("concurrent GEMMs", error) : outcome;
}

auto BindGemms() {
  return ffi::Ffi::Bind()
      .Ctx<Stream>()
      .Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<Modes>("scale_modes")
      .Attr<bool>("fast_accumulation");
}

}  // namespace

TE_DEFINE_HANDLER(kGemmInitialize, Initialize,
                  ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                      .Ctx<ffi::DeviceOrdinal>()
                      .RemainingArgs()
                      .RemainingRets()
                      .Attrs());
TE_DEFINE_HANDLER(kGemm, Gemm, BindGemms());
// Not for command buffers: recording one would capture the side streams, which threads share.
XLA_FFI_DEFINE_HANDLER_SYMBOL(kConcurrentGemms, ConcurrentGemms, BindGemms());

}  // namespace te
