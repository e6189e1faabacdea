// Handlers for our dense GEMM: products that share a launch, and products with an activation.

#include "activations.h"
#include "call.h"
#include "hopper/gemm/launch.h"

namespace te {
namespace {

bool Has(const Buffer& buffer, ffi::DataType type, int64_t elements) {
  return buffer.element_type() == type && int64_t(buffer.element_count()) == elements;
}

Factor ReadFactor(Call& call, const std::string& side, size_t i, bool& e5m2) {
  const Buffer data = call.Required(side, i);
  const bool is_e5m2 = data.element_type() == ffi::F8E5M2;
  const bool fits = (is_e5m2 || data.element_type() == ffi::F8E4M3FN) &&
                    IsMatrix(data, kGemmMultiple) && data.dimensions()[0] % kGemmMultiple == 0;
  call.Require(fits, "a factor is an FP8 matrix whose sizes are multiples of 32");
  call.Require(i == 0 || e5m2 == is_e5m2, "the factors of one side have one format");
  e5m2 = is_e5m2;
  const float* scale_inv = Data<float>(call.Required(side + "_scale", i));
  if (!fits) return {};
  return {Data(data), scale_inv, int32_t(data.dimensions()[0]), int32_t(data.dimensions()[1])};
}

Products ReadProducts(Call& call, bool summed) {
  Products products = {.summed = summed};
  for (int& i = products.count; i < kMaxFactors && (i == 0 || Data(call.Optional("rhs", i))); ++i) {
    Factor &lhs = products.lhs[i], &rhs = products.rhs[i];
    lhs = i == 0 || summed ? ReadFactor(call, "lhs", i, products.lhs_e5m2) : products.lhs[0];
    bool rhs_e5m2 = false;
    rhs = ReadFactor(call, "rhs", i, rhs_e5m2);
    call.Require(!rhs_e5m2, "an rhs is in E4M3");
    call.Require(lhs.depth == rhs.depth, "a product's factors have one depth");
    call.Require(!summed || (lhs.vectors == products.lhs[0].vectors &&
                             rhs.vectors == products.rhs[0].vectors),
                 "summed products have one shape");
    if (summed) continue;
    const Buffer bias = call.Optional("bias", i);
    products.bias[i] = Data(bias);
    call.Require(!Data(bias) || Has(bias, ffi::BF16, rhs.vectors), "a bias is a bfloat16 row");
  }
  return products;
}

// An array of the product's size, or null if it is absent.
void* ReadMatrix(Call& call, const Buffer& buffer, const Products& products, int product) {
  const int64_t size = int64_t{products.lhs[0].vectors} * products.rhs[product].vectors;
  call.Require(!Data(buffer) || Has(buffer, ffi::BF16, size),
               "a matrix has the wrong size or type");
  return Data(buffer);
}

ffi::Error Gemms(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 Word buffers, bool summed) {
  Call call(stream, buffers, operands, results);
  GemmsArgs args = {.products = ReadProducts(call, summed)};
  const Products& products = args.products;
  if (summed) args.addend = ReadMatrix(call, call.Optional("addend"), products, 0);
  for (int i = 0; i < (summed ? 1 : products.count); ++i) {
    args.out[i] = ReadMatrix(call, call.Required("out", i), products, i);
  }
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("GEMMs", LaunchGemms(args, stream));
}

GemmValue ReadValue(Call& call, const std::string& name, Word format, Word power_of_two,
                    bool measured) {
  const auto floats = [&](const char* part) { return Data<float>(call.Optional(name + part)); };
  const auto bytes = [&](const char* part) { return Data<uint8_t>(call.Optional(name + part)); };
  const Buffer slots = call.Required(name + (measured ? ".measured" : ".partial_amax"));
  call.Require(Has(slots, ffi::F32, kAmaxSlots), "partial amaxes are 1024 floats");
  return {
      .target = {.stored_scale = floats(".stored_scale"),
                 .partial_amax = Data<float>(slots),
                 .rowwise = bytes(".rowwise"),
                 .columnwise = bytes(".columnwise"),
                 .scale_inv = floats(".scale_inv"),
                 .amax = floats(".amax"),
                 .partial_sums = floats(".partial_sums"),
                 .column_sum = floats(".column_sum")},
      .e5m2 = IsE5M2(call, format),
      .power_of_two =
          call.Choose<bool>("power_of_two", power_of_two, {{"false", false}, {"true", true}}),
  };
}

// `formats` and `powers_of_two` have a word for each value: the gradients, and then the result.
ffi::Error ActivatedGemm(cudaStream_t stream, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, Word buffers, Word activation, Word formats,
                         Word powers_of_two) {
  Call call(stream, buffers, operands, results);
  ActivatedGemmArgs args = {.products = ReadProducts(call, false),
                            .activation = ChooseActivation(call, activation)};
  const Products& products = args.products;
  size_t inputs = 0;
  for (int i = 0; i < 2; ++i) {
    args.inputs[i] = ReadMatrix(call, call.Optional("input", i), products, 0);
    inputs += args.inputs[i] != nullptr;
    if (i < products.count) {
      const Buffer out = i && args.out[0] ? call.Required("out", i) : call.Optional("out", i);
      args.out[i] = ReadMatrix(call, out, products, 0);
    }
  }
  const bool pairs = products.count == 2 && products.rhs[0].vectors == products.rhs[1].vectors;
  call.Require(inputs ? args.inputs[0] && products.count == 1 && !products.bias[0]
                      : (products.count == 1 || pairs) && !products.lhs_e5m2,
               "an activation has one or two like inputs, and one cotangent");
  const auto words = Split(formats), powers = Split(powers_of_two);
  const bool fits = words.size() == powers.size() && !words.empty() && words.size() <= inputs + 1;
  call.Require(fits, "each value has one format");
  const std::string first = inputs ? "gradient0" : "result";
  args.measured = Data(call.Optional(first + ".measured"));
  args.casts = Data(call.Optional(first + ".scale_inv"));
  for (size_t i = 0; fits && i < words.size(); ++i) {
    const std::string name = i < inputs ? "gradient" + std::to_string(i) : "result";
    GemmValue& value = args.values[i < inputs ? 1 + i : 0];
    value = ReadValue(call, name, words[i], powers[i], args.measured);
    call.Require(args.casts == bool(value.target.scale_inv), "all the values are cast, or none");
  }
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  cudaError_t error = (inputs ? LaunchActivatedGemmGradient : LaunchActivatedGemm)(args, stream);
  const CastTarget &a = args.values[inputs ? 1 : 0].target, &b = args.values[2].target;
  if (!error) {
    error =
        LaunchColumnSums({a.partial_sums, a.column_sum}, {b.partial_sums, b.column_sum},
                         products.lhs[0].vectors / kGemmMultiple, products.rhs[0].vectors, stream);
  }
  return Checked("activated GEMM", error);
}

}  // namespace

TE_DEFINE_HANDLER(kGemms, Gemms, BindCall().Attr<bool>("summed"));
TE_DEFINE_HANDLER(
    kActivatedGemm, ActivatedGemm,
    BindCall().Attr<Word>("activation").Attr<Word>("formats").Attr<Word>("powers_of_two"));

}  // namespace te
