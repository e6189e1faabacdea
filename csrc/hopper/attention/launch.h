// Flash attention for any mask, on sm_90a. It skips the tiles in which nothing is visible.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace te {

// Masks are summarized in squares of this many tokens, and a word of bits has this many keys.
constexpr int kGranule = 32;
// All but the queries, keys, values and their gradients are padded to a multiple of this in tokens.
constexpr int kAttentionTile = 128;
constexpr int kMaxHeadWidth = 256, kMaxOnePassWidth = 128;

// An array of four dimensions that may be broadcast, by a stride of zero.
template <class T>
struct Strided {
  T* data;
  int64_t strides[4];
};

// One side of the relations: a key is visible where each of its marks is at most the query's.
struct Marks {
  const int32_t* values;  // [batch, relations, tokens]
  const int2* ranges;     // [batch, relations, granules]: the least and the greatest value
};

struct AttentionArgs {
  bool float16;
  int batch, queries, keys, heads, kv_heads, width, value_width;
  int padded_queries, padded_keys;
  float scale;
  float soft_cap;  // 0 for none

  // A key is visible where all that are given allow it.
  int min_behind, max_behind;  // Bounds on the query's index minus the key's.
  int relations;
  Marks query_marks, key_marks;
  Strided<const uint32_t> mask;  // [batch, heads, key granules, queries], a bit for each key
  // [batch, heads, key granules, query granules]: 1 if some key is visible, plus 2 if some is not.
  Strided<const uint8_t> mask_summary;

  Strided<const uint32_t> kept;  // What dropout keeps, laid out as the mask is.
  Strided<const float> bias;     // [batch, heads, queries, keys]
  // If given, it says whether the bias does more than the mask. The call is then launched with the
  // bias and without, and the launch that is not needed ends at once.
  const bool* bias_matters;

  const void *query, *key, *value;  // [batch, tokens, heads, width]
  // 3 if those lie side by side in [batch, tokens, 3, heads, width], as their gradients then do.
  int parts;
  void* out;
  float* log2_sum;  // [batch, heads, queries]: the log-sum-exp, to base 2

  // The backward pass reads log2_sum, and these.
  const void* out_grad;
  const float* out_dot_grad;  // [batch, heads, queries]
  void *query_grad, *key_grad, *value_grad;
  Strided<float> scores_grad;  // [batch, heads, queries, keys], if a bias wants it

  // The backward pass in one walk adds up gradients in these: [batch, heads, tokens, width].
  // Those of the keys and values are null if each block serves a whole group of heads.
  struct {
    float *query, *key, *value;
  } totals;
  // How many query heads a block serves, and how many such sets are walked side by side.
  int heads_per_block, sets_together;
};

cudaError_t LaunchAttentionForward(const AttentionArgs& args, cudaStream_t stream);
cudaError_t LaunchAttentionBackward(const AttentionArgs& args, cudaStream_t stream);
// For heads up to kMaxOnePassWidth, with no soft cap, bias or dropout.
cudaError_t LaunchAttentionInOnePass(const AttentionArgs& args, cudaStream_t stream);

}  // namespace te
