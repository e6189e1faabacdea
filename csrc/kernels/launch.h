// What the handlers may ask of the kernels. Every launcher only enqueues work on `stream`.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace te {

enum class DType : int32_t { kBF16, kF16, kF32 };
enum class Activation : int32_t {
  kGelu,
  kGeluErf,
  kQuickGelu,
  kSilu,
  kRelu,
  kSquaredRelu,
  kMaximum,
};
enum class Prologue : int32_t {
  kNone,
  kNorm,
  kModulatedNorm,
  kGateGrad,
  kLogitsGrad,
  kActivation,
  kGated,
  kActivationGrad,
  kGatedGrad,
};

constexpr int kMaxInputs = 3;
constexpr int kMaxOutputs = 2;
constexpr int kCastTile = 128;
// A measured tensor is described by this many partial maxima, so that no buffer needs zeroing.
constexpr int kAmaxSlots = 1024;
// What a guess is taken from. See te_plugin/quant/guesses.py.
constexpr int kSampleRows = 256, kTokenSampleCols = 64;
constexpr int kMaxNormWidth = 16384;
constexpr int kMaxSoftmaxKeys = 32768;

// A logit is cap * tanh(scale * product), or with a cap of 0, scale * product.
struct Squash {
  float scale, cap;
};

// See Clamps in te_plugin/quant/sources.py.
struct Clamps {
  float x_max, linear_min, linear_max, linear_offset;
};

// One or two [rows, cols] matrices that a kernel computes on the fly. cols is a multiple of 8.
struct Source {
  Prologue prologue;
  Activation activation;
  DType dtype;
  DType round_to;
  int64_t rows, cols;
  const void* inputs[kMaxInputs];
  const float *mean, *rstd, *gamma, *beta;  // Norms only; all but rstd may be null.
  const uint8_t* keep;  // With no prologue: rows where it is 0 read as zero. May be null.
  // The logits' gradient only. See LogitsGradient in te_plugin/quant/sources.py.
  const float* terms;  // [rows, 4]
  const int32_t *labels, *words;
  const Squash* squash;
  // The rest are for experts, in bfloat16 only, and may be null.
  bool clamped;
  Clamps clamps;
  const float* factor;  // [rows], which multiplies an activation.
  float* factor_grad;   // [column tiles, rows]: the parts of the factor's gradient.
  // Block casts only. Row i is made from the inputs' row index[i], and is zero if that is negative.
  const int32_t* index;
  // Each run of this many rows has its own gamma and beta, or gate. With 0, all share one.
  // kNorm needs a multiple of kCastTile, and kModulatedNorm takes any.
  uint32_t example_rows;
  // The gate's gradient only. See GateGradient in te_plugin/quant/sources.py.
  const float* gate;
  float* gate_grad;  // [row tiles, cols], or null. It needs examples that are whole tiles.
};

inline bool IsForExperts(const Source& source) {
  return source.clamped || source.factor || source.index;
}

// How a tensor gets its one scale.
struct ScaleRule {
  bool e5m2, power_of_two;
  float least;  // A guess must bring the amax at least this high. With 0, none is checked.
};

// Where one matrix of a source goes. Null outputs are skipped.
struct CastTarget {
  const float* stored_scale;  // Delayed scaling; null or zero asks for the current scale.
  float* partial_amax;        // [kAmaxSlots], of the finite elements.
  // With this, the cast starts from a guess, and finds the finite amax as it goes. The guess is the
  // stored scale, or else comes from `partial_amax`, which is then that of a sample.
  float* seen;
  uint8_t* rowwise;     // [rows, cols]
  uint8_t* columnwise;  // [cols, columnwise_pitch]
  float* scale_inv;     // Null, to measure and not cast.
  float* amax;          // Of all the elements, so that a history can drop a bad step.
  float* partial_sums;  // [row tiles, cols]
  float* column_sum;    // [cols]
};

// A repair casts again if a guess was wrong. Shards run it apart, once they have pooled `seen`.
enum class Passes : int32_t { kAll, kUntilRepair, kRepair };

struct CastArgs {
  Source source;
  CastTarget targets[kMaxOutputs];
  int64_t columnwise_pitch;
  ScaleRule rule;
  bool measured;  // partial_amax is already filled.
  Passes passes;
};

// A cast to E4M3 with a scale for each row. Every pointer but `data` is to an entry for each row.
struct TokenCastArgs {
  Source source;
  bool sampled;           // Whether a guess from the row's first columns stands if the row fits it.
  const float* measured;  // If set, the amaxes to cast by.
  const uint8_t* only;    // If set, rows where it is 0 may be left as they are.
  float* amax;            // If set, the rows are only measured.
  uint8_t* data;
  float* scale_inv;
};

enum class ScaleFormat : int32_t { kF32, kE8M0, kE4M3 };

// How a matrix is cut into blocks that each have a scale. See te_plugin/quant/formats.py.
struct BlockRule {
  int32_t length;            // Along the contraction: 16, 32 or 128, or 0 for whole vectors.
  bool square;               // Whether a block is as many vectors wide. Lengths 16 and 128 only.
  ScaleFormat scale_format;  // E4M3 scales mean E2M1 elements, which are stored as E4M3.
  bool e5m2, power_of_two, hadamard, stochastic;
};

// One layout of a block cast, which is skipped if it has no `data` and no `amax`.
struct BlockLayout {
  uint8_t* data;
  void* scales;  // float32 [blocks, vectors], or bytes [vectors, blocks].
  float* amax;   // [vectors] for whole vectors, and [1] under E4M3 scales.
};

struct BlockCastArgs {
  Source source;
  BlockRule rule;
  struct {
    BlockLayout rowwise, columnwise;
    const uint32_t* key;  // Of stochastic rounding.
    float *partial_sums, *column_sum;
  } targets[kMaxOutputs];
  int64_t columnwise_pitch;
  bool measure;  // Writes each amax and nothing else. Otherwise each is read.
};

// Up to 128 rows of one group.
struct RowTile {
  int32_t group, first, end;
};

// Turns a byte matrix [rows, cols] into [cols, pitch]. With `tiles`, the rows of tile i go to the
// columns from 128 i, with zeros after them. With an `index` too, row r is read from index[r].
// With `scale_inv`, which has a power of two for each row of E4M3, all get the scale `common`.
struct TransposeArgs {
  const uint8_t* from;
  uint8_t* to;
  int64_t rows, cols, pitch;
  const RowTile* tiles;
  const int32_t* index;
  const float *scale_inv, *common;
};

struct NormForwardArgs {
  DType dtype, round_to;
  int64_t rows, cols;
  float epsilon;
  const void* x;
  const float *gamma, *beta;
  float *mean, *rstd;  // A null mean means RMSNorm.
  void* y;
  float* partial_amax;
  uint32_t example_rows;  // As in a Source.
  const void* residual;   // It is added to y. May be null.
  // With a branch, the norm is of x + gate * branch, which is written to `total`.
  const void* branch;
  const float* gate;
  uint32_t gate_rows;  // The gate's own example_rows.
  void* total;
  // If set, the result is cast as TokenCastArgs describes, with no guess.
  uint8_t* data;
  float* scale_inv;
};

struct NormBackwardArgs {
  DType dtype;
  int64_t rows, cols;
  const void *dy, *x, *residual_grad;
  const float *mean, *rstd, *gamma;
  void* dx;
  float *dgamma, *dbeta;
  float* partial_sums;  // [2, partial_rows, examples, cols]
  int64_t partial_rows;
  int64_t examples;  // Equal runs of rows, each with its own gamma, dgamma and dbeta.
};

// With a cotangent this is the backward pass, and `input` is the forward pass's output.
struct SoftmaxArgs {
  DType dtype;
  int64_t rows, queries, keys;
  int64_t rows_per_mask;  // Consecutive rows that share one [queries, keys] mask.
  float scale;
  bool causal;
  const void *input, *cotangent;
  const uint8_t* mask;
  void* output;
};

// Only the first *words columns are words. The labels and every result are [rows].
struct LogitStatisticsArgs {
  DType dtype;
  int64_t rows, cols;
  Squash squash;
  const void* products;
  const int32_t *labels, *words;
  float *peak, *total, *picked, *sum;
  int32_t* argmax;
};

// totals[ids[i]] is the addend's row plus each rows[order[i]] times factors[order[i]]. The ids are
// sorted, and those outside the segments are skipped. The addend and the factors may be null.
struct SegmentSumArgs {
  DType dtype, total_dtype;
  int64_t count, segments, cols;
  const void *rows, *addend;
  const int32_t *ids, *order;
  const float* factors;
  void* totals;
};

struct ColumnSum {
  const float* partial;  // [rows, cols]
  float* total;          // [cols], or null to skip
};

struct Segment {
  const float* from;
  float* to;
  int64_t count;
};

cudaError_t LaunchCast(const CastArgs& args, cudaStream_t stream);
// Zeroes what a cast with stored guesses then raises: each `amax` and `seen`.
cudaError_t LaunchReset(const CastTarget* const (&targets)[3], cudaStream_t stream);
cudaError_t LaunchTokenCast(const TokenCastArgs& args, cudaStream_t stream);
cudaError_t LaunchBlockCast(const BlockCastArgs& args, cudaStream_t stream);
cudaError_t LaunchTranspose(const TransposeArgs& args, cudaStream_t stream);
cudaError_t LaunchActivation(const Source& source, void* const (&outputs)[kMaxOutputs],
                             cudaStream_t stream);
cudaError_t LaunchNormForward(const NormForwardArgs& args, cudaStream_t stream);
cudaError_t LaunchNormBackward(const NormBackwardArgs& args, cudaStream_t stream);
cudaError_t LaunchSoftmax(const SoftmaxArgs& args, cudaStream_t stream);
cudaError_t LaunchLogitStatistics(const LogitStatisticsArgs& args, cudaStream_t stream);
cudaError_t LaunchShortSegmentSum(const SegmentSumArgs& args, cudaStream_t stream);
// It adds to what the totals hold, and reads no addend and no factors.
cudaError_t LaunchLongSegmentSum(const SegmentSumArgs& args, cudaStream_t stream);
cudaError_t LaunchColumnSums(ColumnSum first, ColumnSum second, int64_t rows, int64_t cols,
                             cudaStream_t stream);
cudaError_t LaunchCopies(const Segment* segments, int64_t count, cudaStream_t stream);

}  // namespace te
