// The handler of rotary positions. A call with the buffer "dy" is the backward pass.

#include "kernels/rotary.h"

#include <algorithm>

#include "call.h"

namespace te {
namespace {

bool Alike(const Buffer& a, const Buffer& b) {
  return a.element_type() == b.element_type() && std::ranges::equal(a.dimensions(), b.dimensions());
}

bool HoldsFloats(const Buffer& buffer, int64_t count) {
  return buffer.element_type() == ffi::F32 && static_cast<int64_t>(buffer.element_count()) == count;
}

ffi::Error Rotary(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  Word buffers, int32_t start, bool interleaved, bool normalized, float epsilon) {
  Call call(stream, buffers, operands, results);
  const Buffer output = call.Required("output"), dy = call.Optional("dy");
  const Buffer cos = call.Required("cos"), sin = call.Required("sin");
  const bool backward = Data(dy), reads_x = normalized || !backward;
  const Buffer x = reads_x ? call.Required("x") : dy, gain = call.Optional("gain");
  const Buffer dgain = call.Optional("dgain"), partial_sums = call.Optional("partial_sums");
  const auto shape = output.dimensions(), table = cos.dimensions();
  call.Require(shape.size() == 4 && table.size() == 4 && Data(output) && Data(cos),
               "a rotation takes arrays and tables of four dimensions");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;

  const int64_t width = shape[3], pairs = table[3];
  call.Require(IsFloat(output) && Alike(x, output) && (!backward || Alike(dy, output)),
               "a rotation's arrays must be floats of one type and shape");
  call.Require(cos.element_type() == ffi::F32 && Alike(cos, sin) && shape[0] % table[0] == 0 &&
                   table[1] == shape[2] && table[2] <= 2,
               "a rotation's tables must be float32, and fit its tokens");
  call.Require(width % 8 == 0 && width <= kMaxRotaryWidth && start >= 0 && start % 8 == 0 &&
                   pairs % (interleaved ? 4 : 8) == 0 && start + 2 * pairs <= width,
               "a rotation's columns must come in eights, and fit a head of at most 256");
  call.Require(!Data(gain) || (normalized && HoldsFloats(gain, width)),
               "a gain needs a norm, and a float32 for each column");
  const int64_t partial_rows = partial_sums.element_count() / width;
  call.Require(!Data(dgain) || (backward && normalized && HoldsFloats(dgain, width) &&
                                partial_rows && HoldsFloats(partial_sums, partial_rows * width)),
               "a gain's gradient needs a norm's backward pass, and room for partial sums");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;

  const RotaryArgs args = {
      .dtype = TypeOf(output),
      .outer = shape[0],
      .heads = shape[1],
      .inner = shape[2],
      .table_outer = table[0],
      .width = static_cast<int>(width),
      .start = start,
      .pairs = static_cast<int>(pairs),
      .sides = static_cast<int>(table[2]),
      .interleaved = interleaved,
      .normalized = normalized,
      .epsilon = epsilon,
      .x = Data(x),
      .dy = Data(dy),
      .cos = Data<float>(cos),
      .sin = Data<float>(sin),
      .gain = Data<float>(gain),
      .output = Data(output),
      .dgain = Data<float>(dgain),
      .partial_sums = Data<float>(partial_sums),
      .partial_rows = partial_rows,
  };
  return Checked("rotary", LaunchRotary(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kRotary, Rotary,
                  BindCall()
                      .Attr<int32_t>("start")
                      .Attr<bool>("interleaved")
                      .Attr<bool>("normalized")
                      .Attr<float>("epsilon"));

}  // namespace te
