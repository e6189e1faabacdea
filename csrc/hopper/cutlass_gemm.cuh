// CUTLASS's grouped GEMM, out[m, n] = scale * a[m, k] b[k, n], on problems described on the device.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "grouped_gemm.h"

namespace te {

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using ProblemSize = cute::Shape<int, int, int>;
static_assert(sizeof(ProblemSize) == sizeof(Problems::Size));

template <int kM, int kN, int kK, class MainLoop, class Store, int kClusterM = 2, int kClusterN = 1>
struct Tiling {
  using Tile = cute::Shape<cute::Int<kM>, cute::Int<kN>, cute::Int<kK>>;
  using Cluster = cute::Shape<cute::Int<kClusterM>, cute::Int<kClusterN>, cute::_1>;
  using MainLoopSchedule = MainLoop;
  using StoreSchedule = Store;
};

template <class A, class LayoutA, class B, class LayoutB, class T>
struct CutlassGemm {
  using Out = cutlass::bfloat16_t;
  template <class E>
  static constexpr int kAlignment = 16 / sizeof(E);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename T::Tile, typename T::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*,
      kAlignment<Out>, Out, RowMajor*, kAlignment<Out>, typename T::StoreSchedule>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, LayoutA*, kAlignment<A>, B, LayoutB*,
      kAlignment<B>, float, typename T::Tile, typename T::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename T::MainLoopSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<ProblemSize>,
                                                      MainLoop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  template <class Stride>
  static Stride* AsStrides(int64_t* pitches) {
    static_assert(sizeof(Stride) == sizeof(int64_t));
    return reinterpret_cast<Stride*>(pitches);
  }

  static cudaError_t Launch(const GroupedGemmArgs& given, const Problems& p, cudaStream_t stream) {
    typename Gemm::Arguments args = {};
    args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    args.problem_shape = {p.count, reinterpret_cast<ProblemSize*>(p.sizes), nullptr};
    args.mainloop.ptr_A = reinterpret_cast<const A**>(p.a);
    args.mainloop.dA = AsStrides<typename Kernel::InternalStrideA>(p.a_pitch);
    args.mainloop.ptr_B = reinterpret_cast<const B**>(p.b);
    args.mainloop.dB = AsStrides<typename Kernel::InternalStrideB>(p.b_pitch);
    args.epilogue.ptr_D = reinterpret_cast<Out**>(p.out);
    args.epilogue.dD = AsStrides<typename Kernel::InternalStrideD>(p.out_pitch);
    args.epilogue.thread.alpha_ptr = given.scale;
    args.scheduler.raster_order = decltype(args.scheduler.raster_order)::AlongN;
    cudaGetDevice(&args.hw_info.device_id);
    cudaDeviceGetAttribute(&args.hw_info.sm_count, cudaDevAttrMultiProcessorCount,
                           args.hw_info.device_id);
    if (static_cast<int64_t>(Gemm::get_workspace_size(args)) > given.workspace_bytes) {
      return cudaErrorMemoryAllocation;
    }
    const cutlass::Status status = Gemm().run(args, given.workspace, stream);
    return status == cutlass::Status::kSuccess ? cudaSuccess : cudaErrorLaunchFailure;
  }
};

}  // namespace te
