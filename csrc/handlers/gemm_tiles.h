// Which of cuBLASLt's FP8 kernels to run on Hopper.
//
// Its heuristic picks the kernel that is fastest at a fixed clock. In training the card is at its
// power limit, where the kernels whose two warp groups take turns do more work per joule.
// docs/architecture.md has the measurements.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>

namespace te {

// A variant of the heuristic's choice for out[m, n] with fast accumulation, which cuBLASLt must
// still accept. There is none on other GPUs or cuBLASLt releases, which were not measured.
inline std::optional<cublasLtMatmulAlgo_t> LowPowerVariant(cublasLtMatmulAlgo_t algorithm,
                                                           int device, int64_t m, int64_t n,
                                                           int64_t k) {
  constexpr size_t kMeasuredRelease = 1301;
  constexpr uint32_t kTakeTurns = 1;
  constexpr uint16_t kCluster = CUBLASLT_CLUSTER_SHAPE_2x1x1;
  constexpr int64_t kTileColumns = 128, kMinWaves = 4, kMinDepth = 1024, kRowsOfOverhead = 4;
  constexpr struct {
    int64_t rows;
    uint32_t id;
  } kTiles[] = {
      {128, CUBLASLT_MATMUL_TILE_128x128}, {136, CUBLASLT_MATMUL_TILE_128x136},
      {144, CUBLASLT_MATMUL_TILE_128x144}, {152, CUBLASLT_MATMUL_TILE_128x152},
      {160, CUBLASLT_MATMUL_TILE_128x160}, {168, CUBLASLT_MATMUL_TILE_128x168},
      {176, CUBLASLT_MATMUL_TILE_128x176},
  };

  int major = 0, multiprocessors = 1;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  const auto waves = [&](int64_t rows) {
    const int64_t tiles = ((m - 1) / rows + 1) * ((n - 1) / kTileColumns + 1);
    return (tiles - 1) / multiprocessors + 1;
  };
  const auto cost = [&](int64_t rows) { return waves(rows) * (rows + kRowsOfOverhead); };
  if (major != 9 || cublasLtGetVersion() / 100 != kMeasuredRelease) return std::nullopt;
  if (k < kMinDepth || waves(kTiles[0].rows) < kMinWaves) return std::nullopt;

  auto best = kTiles[0];
  for (const auto& tile : kTiles) {
    if (cost(tile.rows) < cost(best.rows)) best = tile;
  }
  const auto set = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
    return cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, sizeof(value)) ==
           CUBLAS_STATUS_SUCCESS;
  };
  const bool accepted = set(CUBLASLT_ALGO_CONFIG_TILE_ID, best.id) &&
                        set(CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, kTakeTurns) &&
                        set(CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, kCluster);
  return accepted ? std::optional(algorithm) : std::nullopt;
}

}  // namespace te
