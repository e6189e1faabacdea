// The handler for attention, and with the output's gradient, for its backward pass.

#include <algorithm>

#include "call.h"
#include "hopper/attention/launch.h"

namespace te {
namespace {

using Sizes = std::vector<int64_t>;

int Padded(int64_t tokens) {
  return (tokens + kAttentionTile - 1) / kAttentionTile * kAttentionTile;
}

// Reads buffers, and checks each against the sizes that the kernels will assume.
struct Reader {
  Call& call;

  Buffer Read(Word name, bool required, ffi::DataType type, const Sizes& sizes, size_t shared = 0) {
    const Buffer buffer = required ? call.Required(name) : call.Optional(name);
    const auto given = buffer.dimensions();
    bool fits = buffer.element_type() == type && given.size() == sizes.size();
    for (size_t i = 0; fits && i < sizes.size(); ++i) {
      fits = given[i] == sizes[i] || (i < shared && given[i] == 1);
    }
    if (Data(buffer) && !fits) {
      call.Require(false, "attention's '" + std::string(name) + "' has the wrong shape or type");
    }
    return buffer;
  }

  // Its first `shared` dimensions may have the size 1.
  template <class T>
  Strided<T> Broadcast(Word name, bool required, ffi::DataType type, const Sizes& sizes,
                       size_t shared) {
    const Buffer buffer = Read(name, required, type, sizes, shared);
    const auto given = buffer.dimensions();
    Strided<T> array = {Data<T>(buffer), {}};
    for (int64_t i = given.size() == 4 ? 3 : -1, stride = 1; i >= 0; stride *= given[i--]) {
      array.strides[i] = given[i] > 1 ? stride : 0;
    }
    return array;
  }

  Marks MarksOf(const std::string& side, const AttentionArgs& args, int tokens) {
    const Sizes values = {args.batch, args.relations, tokens};
    const Sizes ranges = {args.batch, args.relations, tokens / kGranule, 2};
    return {Data<int32_t>(Read(side + "_marks", args.relations, ffi::S32, values)),
            Data<int2>(Read(side + "_ranges", args.relations, ffi::S32, ranges))};
  }
};

void ReadTotals(Reader& reader, AttentionArgs& args) {
  const auto read = [&](Word name, bool required, int heads, int tokens, int width) {
    return Data<float>(reader.Read(name, required, ffi::F32, {args.batch, heads, tokens, width}));
  };
  args.totals.query = read("query_total", false, args.heads, args.padded_queries, args.width);
  if (!args.totals.query) return;
  const int group = args.heads / args.kv_heads, each = args.heads_per_block;
  reader.call.Require(each > 0 && group % each == 0 && args.sets_together > 0 &&
                          args.batch * args.heads / each % args.sets_together == 0,
                      "attention's sets of heads must be whole");
  reader.call.Require(std::max(args.width, args.value_width) <= kMaxOnePassWidth &&
                          !args.soft_cap && !args.bias.data && !args.kept.data,
                      "attention in one pass has narrow heads, and no cap, bias or dropout");
  if (each == group) return;
  args.totals.key = read("key_total", true, args.kv_heads, args.padded_keys, args.width);
  args.totals.value = read("value_total", true, args.kv_heads, args.padded_keys, args.value_width);
}

ffi::Error Attention(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     Word buffers, float scale, float soft_cap, int32_t min_behind,
                     int32_t max_behind, int32_t relations, int32_t heads_per_block,
                     int32_t sets_together) {
  Call call(stream, buffers, operands, results);
  // "joined" has the queries, keys and values side by side: [batch, tokens, 3, heads, width].
  const Buffer joined = call.Optional("joined");
  const bool is_joined = joined.dimensions().size() == 5;
  const Buffer query = is_joined ? joined : call.Required("query");
  const Buffer value = is_joined ? joined : call.Required("value");
  const auto sizes_of = [&](const Buffer& buffer) {
    Sizes sizes(buffer.dimensions().begin(), buffer.dimensions().end());
    if (is_joined) sizes.erase(sizes.begin() + 2);
    return sizes;
  };
  const Sizes q = sizes_of(query), v = sizes_of(value);
  const ffi::DataType type = query.element_type();
  if (q.size() != 4 || v.size() != 4 || !Data(query) || !Data(value) || q[2] % v[2] ||
      (q[3] | v[3]) % 8 || std::max(q[3], v[3]) > kMaxHeadWidth ||
      (type != ffi::BF16 && type != ffi::F16)) {
    return Invalid(
        "attention takes 16-bit [batch, tokens, heads, width], with widths in steps of " +
        std::string("8 up to ") + std::to_string(kMaxHeadWidth));
  }
  AttentionArgs args = {
      .float16 = type == ffi::F16,
      .batch = static_cast<int>(q[0]),
      .queries = static_cast<int>(q[1]),
      .keys = static_cast<int>(v[1]),
      .heads = static_cast<int>(q[2]),
      .kv_heads = static_cast<int>(v[2]),
      .width = static_cast<int>(q[3]),
      .value_width = static_cast<int>(v[3]),
      .padded_queries = Padded(q[1]),
      .padded_keys = Padded(v[1]),
      .scale = scale,
      .soft_cap = soft_cap,
      .min_behind = min_behind,
      .max_behind = max_behind,
      .relations = relations,
      .query = Data(query),
      .parts = is_joined ? 3 : 1,
      .heads_per_block = heads_per_block,
      .sets_together = sets_together,
  };
  const int queries = args.padded_queries, keys = args.padded_keys;
  const Sizes like_query = {q[0], q[1], q[2], q[3]}, like_out = {q[0], q[1], q[2], v[3]};
  const Sizes like_key = {q[0], v[1], v[2], q[3]}, like_value = {q[0], v[1], v[2], v[3]};
  const Sizes rows = {q[0], q[2], queries}, scores = {q[0], q[2], queries, keys};
  const Sizes words = {q[0], q[2], keys / kGranule, queries};
  const Sizes granules = {q[0], q[2], keys / kGranule, queries / kGranule};

  Reader reader = {call};
  // The part `place` of the buffer `whole`, or else a buffer of its own.
  const auto part = [&](Word whole, int place, Word own, const Sizes& sizes) -> void* {
    if (!is_joined) return Data(reader.Read(own, true, type, sizes));
    auto* data = Data<uint16_t>(reader.Read(whole, true, type, {q[0], q[1], 3, q[2], q[3]}));
    return data ? data + place * q[2] * q[3] : nullptr;
  };
  args.key = part("joined", 1, "key", like_key);
  args.value = part("joined", 2, "value", like_value);
  args.query_marks = reader.MarksOf("query", args, queries);
  args.key_marks = reader.MarksOf("key", args, keys);
  args.mask = reader.Broadcast<const uint32_t>("mask", false, ffi::U32, words, 2);
  args.mask_summary =
      reader.Broadcast<const uint8_t>("mask_summary", args.mask.data, ffi::U8, granules, 2);
  args.kept = reader.Broadcast<const uint32_t>("kept", false, ffi::U32, words, 2);
  args.bias = reader.Broadcast<const float>("bias", false, ffi::F32, scores, 3);
  args.bias_matters = Data<bool>(reader.Read("bias_matters", false, ffi::PRED, {1}));
  args.log2_sum = Data<float>(reader.Read("log2_sum", true, ffi::F32, rows));
  args.out_grad = Data(reader.Read("out_grad", false, type, like_out));
  if (args.out_grad) {
    args.out_dot_grad = Data<float>(reader.Read("out_dot_grad", true, ffi::F32, rows));
    args.query_grad = part("joined_grad", 0, "query_grad", like_query);
    args.key_grad = part("joined_grad", 1, "key_grad", like_key);
    args.value_grad = part("joined_grad", 2, "value_grad", like_value);
    ReadTotals(reader, args);
    if (args.bias.data) {
      args.scores_grad = reader.Broadcast<float>("scores_grad", false, ffi::F32, scores, 0);
    }
  } else {
    args.out = Data(reader.Read("out", true, type, like_out));
  }
  call.Require(!args.bias_matters || (args.bias.data && !args.scores_grad.data),
               "attention's 'bias_matters' is for a bias that needs no gradient");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  const auto launch = args.totals.query ? LaunchAttentionInOnePass
                      : args.out_grad   ? LaunchAttentionBackward
                                        : LaunchAttentionForward;
  cudaError_t error = launch(args, stream);
  if (args.bias_matters && !error) {
    args.bias = {};
    error = launch(args, stream);
  }
  return Checked("attention", error);
}

}  // namespace

TE_DEFINE_HANDLER(kAttention, Attention,
                  BindCall()
                      .Attr<float>("scale")
                      .Attr<float>("soft_cap")
                      .Attr<int32_t>("min_behind")
                      .Attr<int32_t>("max_behind")
                      .Attr<int32_t>("relations")
                      .Attr<int32_t>("heads_per_block")
                      .Attr<int32_t>("sets_together"));

}  // namespace te
