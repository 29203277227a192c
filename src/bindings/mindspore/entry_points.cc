// The kernels that MindSpore's ops.Custom(func_type="aot") loads by name. docs/mindspore.md lists
// their parameters, in the order in which they are read here.

#include <cstdio>
#include <exception>
#include <limits>

#include "bindings/mindspore/call.h"

namespace onepass::mindspore {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();

NormResults<Tensor> outputs_of(Call& call, const NormResults<TensorType>& types) {
  return {call.output("y", types.y), call.output("mean", types.mean),
          call.output("variance", types.variance)};
}

void run_layer_norm(Call& call) {
  const LayerNormInputs in{call.input("x"), call.input("gamma"), call.input("beta")};
  LayerNormOptions options{call.number("epsilon"),
                           static_cast<int>(call.integer("axis", -kLargest, kLargest)),
                           call.flag("return_stats"), call.number("gamma_offset")};
  const auto out = outputs_of(call, infer_layer_norm(in, options));
  options.dtype = out.y.dtype;
  call.finish();
  layer_norm(in, out, options);
}

void run_group_norm(Call& call) {
  const GroupNormInputs in{call.input("x"), call.input("gamma"), call.input("beta"),
                           call.input("bias")};
  const GroupNormOptions options{
      call.integer("num_groups", -kLargest, kLargest), call.number("epsilon"),
      call.number("gamma_offset"),
      static_cast<Activation>(call.integer("activation", 0, static_cast<int>(Activation::kRelu))),
      call.flag("return_stats")};
  const auto out = outputs_of(call, infer_group_norm(in, options));
  call.finish();
  group_norm(in, out, options);
}

void run_bias_gate_gelu(Call& call) {
  const BiasGateGeluInputs in{call.input("x"), call.input("bias")};
  const Tensor y = call.output("y", infer_bias_gate_gelu(in));
  call.finish();
  bias_gate_gelu(in, y);
}

QuantType dst_type_of(Call& call) {
  const std::int64_t code = call.integer("dst_type", 0, kLargest);
  try {
    return quant_type_named(to_text(code));
  } catch (const Error& error) {
    call.check().bad_value("dst_type ", error.what());
  }
}

void run_add_rms_norm_dynamic_quant(Call& call) {
  const AddRmsNormDynamicQuantInputs in{call.input("x1"),
                                        call.input("x2"),
                                        call.input("gamma"),
                                        call.input("smooth_scale1"),
                                        call.input("smooth_scale2"),
                                        call.input("beta")};
  const AddRmsNormDynamicQuantOptions options{
      call.number("epsilon"), call.number("gamma_offset"),
      std::array{call.flag("y1"), call.flag("y2"), call.flag("y3"), call.flag("y4")},
      dst_type_of(call), call.number("min_scale")};
  const auto types = infer_add_rms_norm_dynamic_quant(in, options);
  const AddRmsNormDynamicQuantResults<Tensor> out{
      call.output("y1", types.y1),        call.output("y2", types.y2),
      call.output("y3", types.y3),        call.output("y4", types.y4),
      call.output("x", types.x),          call.output("scale1", types.scale1),
      call.output("scale2", types.scale2)};
  call.finish();
  add_rms_norm_dynamic_quant(in, out, options);
}

/// MindSpore takes only a code from a kernel, so the reason for a failure goes to stderr.
int enter(std::string_view op, void (*run)(Call&), const Parameters& parameters) noexcept {
  try {
    Call call(op, parameters);
    run(call);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "onepass: %s\n", error.what());
    return 1;
  }
}

}  // namespace

#define ONEPASS_ENTRY_POINT(symbol, op)                                                  \
  extern "C" [[gnu::visibility("default")]] int symbol(                                  \
      int count, void* const* data, const int* ranks, const std::int64_t* const* shapes, \
      const char* const* dtypes, void* /*stream*/, void* /*extra*/) noexcept {           \
    return enter(#op, run_##op, {count, data, ranks, shapes, dtypes});                   \
  }

ONEPASS_ENTRY_POINT(OnepassLayerNorm, layer_norm)
ONEPASS_ENTRY_POINT(OnepassGroupNorm, group_norm)
ONEPASS_ENTRY_POINT(OnepassBiasGateGelu, bias_gate_gelu)
ONEPASS_ENTRY_POINT(OnepassAddRmsNormDynamicQuantV2, add_rms_norm_dynamic_quant)

}  // namespace onepass::mindspore
