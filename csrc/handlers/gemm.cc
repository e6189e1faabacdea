// FP8 GEMMs on cuBLASLt: out[M, N] = lhs[M, K] rhs[N, K]^T + bias[N] + addend[M, N].
//
// cuBLASLt is column-major, so its A is our rhs and its B our lhs, in the TN layout FP8 requires.

#include <cublasLt.h>

#include <array>
#include <map>
#include <mutex>

#include "gemm_tiles.h"
#include "handlers.h"

namespace te {
namespace {

#define TE_TRY(call) \
  if (const cublasStatus_t status = (call); status != CUBLAS_STATUS_SUCCESS) return status

cudaDataType CudaType(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F8E4M3FN:
      return CUDA_R_8F_E4M3;
    case ffi::F8E5M2:
      return CUDA_R_8F_E5M2;
    case ffi::BF16:
      return CUDA_R_16BF;
    case ffi::F16:
      return CUDA_R_16F;
    default:
      return CUDA_R_32F;
  }
}

struct Problem {
  Buffer lhs, rhs, lhs_scale, rhs_scale, bias, addend, out, workspace;
  bool fast_accumulation;

  int64_t m() const { return lhs.dimensions()[0]; }
  int64_t n() const { return rhs.dimensions()[0]; }
  int64_t k() const { return lhs.dimensions()[1]; }

  using Key = std::array<int64_t, 11>;
  Key key(int device) const {
    return {device,
            m(),
            n(),
            k(),
            CudaType(lhs),
            CudaType(rhs),
            CudaType(out),
            Data(bias) != nullptr,
            Data(addend) != nullptr,
            static_cast<int64_t>(workspace.size_bytes()),
            fast_accumulation};
  }
};

// They hold this call's pointers, so they live on its stack and threads share none.
struct Descriptors {
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t a, b, d;

  template <class T>
  cublasStatus_t Set(cublasLtMatmulDescAttributes_t attribute, T value) {
    return cublasLtMatmulDescSetAttribute(&matmul, attribute, &value, sizeof(value));
  }

  cublasStatus_t Describe(const Problem& p) {
    TE_TRY(cublasLtMatmulDescInit(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    TE_TRY(Set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
    TE_TRY(Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, Data(p.rhs_scale)));
    TE_TRY(Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, Data(p.lhs_scale)));
    TE_TRY(Set<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM, p.fast_accumulation));
    if (Data(p.bias)) {
      TE_TRY(Set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
      TE_TRY(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, Data(p.bias)));
      TE_TRY(Set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CudaType(p.bias)));
    }
    TE_TRY(cublasLtMatrixLayoutInit(&a, CudaType(p.rhs), p.k(), p.n(), p.k()));
    TE_TRY(cublasLtMatrixLayoutInit(&b, CudaType(p.lhs), p.k(), p.m(), p.k()));
    return cublasLtMatrixLayoutInit(&d, CudaType(p.out), p.n(), p.m(), p.n());
  }
};

// A handle for each device and an algorithm for each problem, kept until the process ends.
class Plans {
 public:
  static Plans& Shared() {
    static Plans* plans = new Plans;
    return *plans;
  }

  cublasStatus_t Handle(int device, cublasLtHandle_t& handle) {
    const std::lock_guard lock(mutex_);
    if (!handles_[device]) TE_TRY(cublasLtCreate(&handles_[device]));
    handle = handles_[device];
    return CUBLAS_STATUS_SUCCESS;
  }

  cublasStatus_t Algorithm(int device, cublasLtHandle_t handle, const Problem& problem,
                           Descriptors& of, cublasLtMatmulAlgo_t& algorithm) {
    const std::lock_guard lock(mutex_);
    const Problem::Key key = problem.key(device);
    if (!algorithms_.count(key)) {
      cublasLtMatmulPreferenceOpaque_t preference;
      const uint64_t workspace = problem.workspace.size_bytes();
      TE_TRY(cublasLtMatmulPreferenceInit(&preference));
      TE_TRY(cublasLtMatmulPreferenceSetAttribute(
          &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof(workspace)));
      cublasLtMatmulHeuristicResult_t best, checked;
      int found = 0;
      TE_TRY(cublasLtMatmulAlgoGetHeuristic(handle, &of.matmul, &of.a, &of.b, &of.d, &of.d,
                                            &preference, 1, &best, &found));
      if (found == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
      const auto variant =
          LowPowerVariant(best.algo, device, problem.m(), problem.n(), problem.k());
      const bool use_variant =
          problem.fast_accumulation && variant &&
          cublasLtMatmulAlgoCheck(handle, &of.matmul, &of.a, &of.b, &of.d, &of.d, &*variant,
                                  &checked) == CUBLAS_STATUS_SUCCESS &&
          checked.workspaceSize <= workspace;
      algorithms_[key] = use_variant ? *variant : best.algo;
    }
    algorithm = algorithms_[key];
    return CUBLAS_STATUS_SUCCESS;
  }

 private:
  std::mutex mutex_;
  std::map<int, cublasLtHandle_t> handles_;
  std::map<Problem::Key, cublasLtMatmulAlgo_t> algorithms_;
};

cublasStatus_t Run(int device, const Problem& p, cudaStream_t stream) {
  cublasLtHandle_t handle;
  Descriptors of;
  cublasLtMatmulAlgo_t algorithm;
  TE_TRY(Plans::Shared().Handle(device, handle));
  TE_TRY(of.Describe(p));
  TE_TRY(Plans::Shared().Algorithm(device, handle, p, of, algorithm));
  const float alpha = 1.f, beta = Data(p.addend) ? 1.f : 0.f;
  return cublasLtMatmul(handle, &of.matmul, &alpha, Data(p.rhs), &of.a, Data(p.lhs), &of.b, &beta,
                        Data(p.addend) ? Data(p.addend) : Data(p.out), &of.d, Data(p.out), &of.d,
                        &algorithm, Data(p.workspace), p.workspace.size_bytes(), stream);
}

ffi::Error Failed(const std::string& what, cublasStatus_t status) {
  return ffi::Error::Internal("te_plugin: cuBLASLt could not " + what + ": " +
                              cublasLtGetStatusString(status) +
                              ". Run `te-plugin doctor`, or set te.backend=reference.");
}

// Creating a handle allocates, so it happens before XLA records any command buffer.
ffi::Error Initialize(int32_t device, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  cublasLtHandle_t handle;
  const cublasStatus_t status = Plans::Shared().Handle(device, handle);
  return status == CUBLAS_STATUS_SUCCESS ? ffi::Error::Success() : Failed("start", status);
}

ffi::Error Gemm(cudaStream_t stream, int32_t device, Buffer lhs, Buffer rhs, Buffer lhs_scale,
                Buffer rhs_scale, Buffer bias, Buffer addend, Output out, Output workspace,
                bool fast_accumulation) {
  if (!IsMatrix(lhs, 16) || !IsMatrix(rhs, 16) || !IsMatrix(*out, 16) ||
      lhs.dimensions()[1] != rhs.dimensions()[1]) {
    return Invalid("a GEMM takes [M, K] and [N, K], with K and N multiples of 16");
  }
  const Problem problem = {lhs,    rhs,  lhs_scale,  rhs_scale,        bias,
                           addend, *out, *workspace, fast_accumulation};
  const cublasStatus_t status = Run(device, problem, stream);
  if (status == CUBLAS_STATUS_SUCCESS) return ffi::Error::Success();
  return Failed("run a GEMM of M=" + std::to_string(problem.m()) +
                    " N=" + std::to_string(problem.n()) + " K=" + std::to_string(problem.k()),
                status);
}

}  // namespace

TE_DEFINE_HANDLER(kGemmInitialize, Initialize,
                  ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                      .Ctx<ffi::DeviceOrdinal>()
                      .RemainingArgs()
                      .RemainingRets()
                      .Attrs());

TE_DEFINE_HANDLER(kGemm, Gemm,
                  ffi::Ffi::Bind()
                      .Ctx<Stream>()
                      .Ctx<ffi::DeviceOrdinal>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Attr<bool>("fast_accumulation"));

}  // namespace te
