// A libFuzzer target for the C++ API. A call may throw Error, but must then have written nothing.

#include "arguments.h"
#include "base/strided.h"
#include "cpu/linear/experts.h"
#include "program_call.h"
#include "runtime/cpu_info.h"
#include "runtime/instruction_set.h"
#include "schema/convolution.h"
#include "schema/linear.h"

namespace onepass::fuzzing {
namespace {

class InTurn final : public Executor {
 public:
  explicit InTurn(int concurrency) : concurrency_(concurrency) {}
  int concurrency() const override { return concurrency_; }
  void run(int count, Task task, void* state) const override {
    for (int index = 0; index < count; ++index) task(state, index);
  }

 private:
  int concurrency_;
};

Shape rows(Arguments& a) { return a.shape(1 + a.byte() % 3); }
Shape last_axis(const Shape& shape) { return {shape.rank() == 0 ? 1 : shape[-1]}; }
DType result_type(Arguments& a) { return a.flag() ? a.float_type() : DType::kNone; }

QuantType quant_type(Arguments& a) {
  using enum QuantType;
  return a.option({kInt8, kInt4, kHiFloat8, kFloat8E5M2, kFloat8E4M3FN});
}

Activation activation(Arguments& a) {
  using enum Activation;
  return a.option({kSilu, kNone, kGelu, kGeluTanh, kRelu, kSigmoid, kQuickGelu});
}

Call norm(Arguments& a) {
  const Shape shape = rows(a);
  const LayerNormInputs in{a.floats(shape), a.maybe(a.flag() ? shape : last_axis(shape)),
                           a.maybe(last_axis(shape))};
  const LayerNormOptions options{a.number(1e-5), a.rarely() ? INT32_MIN : a.byte() % 5 - 2,
                                 a.flag(), a.number(0), result_type(a)};
  if (a.flag()) {
    const RmsNormOptions rms{options.epsilon, options.axis, options.gamma_offset, options.dtype};
    const Tensor y = a.output(infer_rms_norm({in.x, in.gamma}, rms), in.x);
    return [=](const Context& context) { rms_norm({in.x, in.gamma}, y, rms, context); };
  }
  const auto types = infer_layer_norm(in, options);
  const NormResults<Tensor> out{a.output(types.y, in.x), a.output(types.mean),
                                a.output(types.variance)};
  return [=](const Context& context) { layer_norm(in, out, options, context); };
}

Call add_norm(Arguments& a) {
  const Shape shape = rows(a);
  const Shape row = last_axis(shape);
  const AddLayerNormInputs in{a.floats(shape), a.floats(shape), a.maybe(row), a.maybe(row),
                              a.maybe(row)};
  const AddLayerNormOptions options{a.number(1e-5), a.flag(), a.number(0), result_type(a)};
  const auto types = infer_add_layer_norm(in, options);
  const AddNormResults<Tensor> out{a.output(types.y, in.x1), a.output(types.x, in.x2)};
  if (a.flag()) return [=](const Context& context) { add_layer_norm(in, out, options, context); };
  return [=](const Context& context) {
    add_rms_norm({in.x1, in.x2, in.gamma, in.bias}, out,
                 {options.epsilon, options.return_sum, options.gamma_offset, options.dtype},
                 context);
  };
}

Call fused_quant(Arguments& a) {
  const Shape shape = rows(a);
  const Shape row = last_axis(shape);
  const AddRmsNormDynamicQuantInputs in{a.floats(shape), a.maybe(shape), a.floats(row),
                                        a.maybe(row),    a.maybe(row),   a.maybe(row)};
  AddRmsNormDynamicQuantOptions options{a.number(1e-6), a.number(0), {},
                                        quant_type(a),  a.number(0), a.flag()};
  if (a.flag()) options.output_mask = {{!a.flag(), a.flag(), a.flag(), a.flag()}};
  const auto t = infer_add_rms_norm_dynamic_quant(in, options);
  const AddRmsNormDynamicQuantResults<Tensor> out{
      a.output(t.y1),       a.output(t.y2),     a.output(t.y3),    a.output(t.y4, in.x1),
      a.output(t.x, in.x2), a.output(t.scale1), a.output(t.scale2)};
  return [=](const Context& context) { add_rms_norm_dynamic_quant(in, out, options, context); };
}

Call quant(Arguments& a) {
  const Shape shape = rows(a);
  const DynamicQuantInputs in{a.floats(shape), a.maybe(last_axis(shape))};
  const QuantType type = quant_type(a);
  const auto types = infer_dynamic_quant(in, {type});
  const DynamicQuantResults<Tensor> out{a.output(types.y), a.output(types.scale)};
  const DynamicQuantOptions options{type, a.flag()};
  if (a.flag()) return [=](const Context& context) { dynamic_quant(in, out, options, context); };
  const Tensor x = a.output(infer_dequantize({out.y, out.scale}, {type}));
  return [=](const Context& context) { dequantize({out.y, out.scale}, x, {type}, context); };
}

Call norm_quant(Arguments& a) {
  const Shape shape = rows(a);
  const Shape row = last_axis(shape);
  const AddLayerNormDynamicQuantInputs in{a.floats(shape), a.maybe(shape), a.maybe(row),
                                          a.maybe(row), a.maybe(row)};
  const AddLayerNormDynamicQuantOptions options{a.number(1e-5), a.flag(), a.flag(), quant_type(a),
                                                a.flag()};
  const auto t = infer_add_layer_norm_dynamic_quant(in, options);
  const AddLayerNormDynamicQuantResults<Tensor> out{
      a.output(t.y), a.output(t.scale), a.output(t.normalized, in.x1), a.output(t.x, in.x2)};
  return [=](const Context& context) { add_layer_norm_dynamic_quant(in, out, options, context); };
}

std::optional<Gate> some_gate(Arguments& a) {
  return a.flag() ? std::optional(a.option({Gate::kFirst, Gate::kSecond})) : std::nullopt;
}

Call activation_quant(Arguments& a) {
  const Shape shape = rows(a);
  const Shape row = last_axis(shape);
  const ActivationDynamicQuantInputs in{a.floats(shape), a.maybe(row), a.maybe(shape), a.maybe(row),
                                        a.maybe(row)};
  const ActivationDynamicQuantOptions options{activation(a), some_gate(a), quant_type(a), a.flag()};
  const auto types = infer_activation_dynamic_quant(in, options);
  const DynamicQuantResults<Tensor> out{a.output(types.y), a.output(types.scale)};
  return [=](const Context& context) { activation_dynamic_quant(in, out, options, context); };
}

Call gate(Arguments& a) {
  const Shape shape = rows(a);
  const GatedActivationInputs in{a.floats(shape), a.maybe(last_axis(shape)), a.maybe(shape),
                                 a.maybe(last_axis(shape))};
  const GatedActivationOptions options{activation(a), a.option({Gate::kFirst, Gate::kSecond})};
  const Tensor y = a.output(infer_gated_activation(in, options), in.x);
  return [=](const Context& context) { gated_activation(in, y, options, context); };
}

Call groups(Arguments& a) {
  const Shape shape = a.shape(2 + a.byte() % 4);
  const Shape each = shape.rank() < 2 ? shape : shape.slice(a.flag() ? 0 : 1, 2);
  const GroupNormInputs in{a.floats(shape), a.maybe(each), a.maybe(each), a.maybe(each)};
  const GroupNormOptions options{a.flag() ? last_axis(each)[0] : a.size(), a.number(1e-5),
                                 a.number(0), activation(a), a.flag()};
  const auto types = infer_group_norm(in, options);
  const NormResults<Tensor> out{a.output(types.y, in.x), a.output(types.mean),
                                a.output(types.variance)};
  return [=](const Context& context) { group_norm(in, out, options, context); };
}

Call layout(Arguments& a) {
  const BlockedLayout kind = a.option({BlockedLayout::kNC1HWC0, BlockedLayout::kFractalNZ});
  const Tensor plain =
      a.tensor({a.flag() ? DType::kInt8 : a.float_type(), a.shape(4 - a.byte() % 3)});
  const Tensor blocked = a.output(infer_to_layout(plain, kind));
  if (a.flag()) return [=](const Context& context) { to_layout(plain, blocked, kind, context); };
  return [=](const Context& context) { from_layout(blocked, plain, kind, context); };
}

std::int64_t times(std::int64_t count, std::int64_t size) {
  std::int64_t product = 0;
  return size == kUnknown || __builtin_mul_overflow(count, size, &product) ? size : product;
}

Call recurrent(Arguments& a) {
  const Direction direction =
      a.option({Direction::kForward, Direction::kReverse, Direction::kBidirectional});
  const std::int64_t d = direction == Direction::kBidirectional ? 2 : 1;
  const auto [steps, batch, inputs, units] = std::array{a.size(), a.size(), a.size(), a.size()};
  const auto quantize = a.flag() ? std::optional(QuantType::kInt8) : std::nullopt;
  const bool is_lstm = a.flag();
  const bool projects = is_lstm && a.flag();
  const std::int64_t outputs = projects ? a.size() : units;
  const std::int64_t gates = times(is_lstm ? 4 : 3, units);
  const RecurrentOptions options{a.flag()};
  const RecurrentInputs in{
      a.floats(options.batch_first ? Shape{batch, steps, inputs} : Shape{steps, batch, inputs}),
      a.flag() ? a.tensor({DType::kInt32, {batch}}) : Tensor(), a.maybe({d, batch, outputs}),
      is_lstm ? a.maybe({d, batch, units}) : ConstTensor()};
  const ConstTensor w = a.floats({d, gates, inputs});
  const ConstTensor r = a.floats({d, gates, outputs});
  const ConstTensor bias = a.maybe({d, gates});
  const ConstTensor extra = projects  ? a.floats({d, outputs, units})
                            : is_lstm ? ConstTensor()
                                      : a.maybe({d, gates});
  const LstmOptions lstm{direction, a.pick<std::string_view>({"ifgo", "iofg", "ifgg"}), a.number(0),
                         quantize};
  const GruOptions gru{direction, a.pick<std::string_view>({"rzn", "nzr", ""}), a.flag(), quantize};
  const auto types = is_lstm ? infer_lstm({w, r, bias, extra}, lstm, in, options)
                             : infer_gru({w, r, bias, extra}, gru, in, options);
  const RecurrentResults<Tensor> out{a.output(types.y, in.x), a.output(types.h, in.h0),
                                     a.output(types.c, in.c0)};
  return [=](const Context& context) {
    if (is_lstm) return Lstm({w, r, bias, extra}, lstm)(in, out, options, context);
    Gru({w, r, bias, extra}, gru)(in, out, options, context);
  };
}

Call dynamic_rnn(Arguments& a) {
  const auto [steps, batch, inputs, units] = std::array{a.size(), a.size(), a.size(), a.size()};
  const std::int64_t gates = times(4, units);
  const DynamicRnnV2Inputs in{a.floats({steps, batch, inputs}),
                              a.floats({inputs, gates}),
                              a.floats({units, gates}),
                              a.maybe({gates}),
                              a.flag() ? a.tensor({DType::kInt32, {batch}}) : Tensor(),
                              a.maybe({1, batch, units}),
                              a.maybe({1, batch, units})};
  const DynamicRnnV2Options options{
      a.flag() ? "ifco" : "ijfo", a.number(0), a.option({Direction::kForward, Direction::kReverse}),
      a.flag() ? std::optional(quant_type(a)) : std::nullopt, a.flag()};
  const auto t = infer_dynamic_rnn_v2(in, options);
  const DynamicRnnV2Results<Tensor> out{a.output(t.y),        a.output(t.output_h, in.init_h),
                                        a.output(t.output_c), a.output(t.i),
                                        a.output(t.j),        a.output(t.f),
                                        a.output(t.o),        a.output(t.tanhc)};
  return [=](const Context& context) { dynamic_rnn_v2(in, out, options, context); };
}

QuantizedLinearWeights linear_weights(Arguments& a, std::int64_t outputs, std::int64_t inputs) {
  const bool stored = a.flag();
  const WeightFormat format = a.option({WeightFormat::kInt8, WeightFormat::kInt4});
  const TensorType type = format == WeightFormat::kInt4
                              ? TensorType{DType::kUInt8, {outputs, inputs / 2}}
                              : TensorType{DType::kInt8, {outputs, inputs}};
  return {stored ? ConstTensor(a.tensor(type)) : a.floats({outputs, inputs}),
          a.maybe({outputs}),
          stored ? a.tensor({DType::kFloat32, {outputs}}) : Tensor(),
          a.maybe({inputs}),
          a.flag(),
          format};
}

QuantizedLinearInputs linear_inputs(Arguments& a, const Shape& shape, std::int64_t outputs) {
  const ConstTensor residual = a.maybe(shape.rank() > 0 ? shape.with(-1, outputs) : shape);
  if (a.flag()) return {a.floats(shape), {}, residual};
  return {a.tensor({DType::kInt8, shape}),
          a.tensor({DType::kFloat32, shape.slice(0, std::max(shape.rank() - 1, 0))}), residual};
}

Call linear(Arguments& a) {
  const Shape shape = rows(a);
  const std::int64_t columns = a.size();
  const QuantizedLinearWeights weights = linear_weights(a, columns, last_axis(shape)[0]);
  const QuantizedLinearInputs in = linear_inputs(a, shape, columns);
  const QuantizedLinearOptions options{result_type(a), activation(a), some_gate(a)};
  const Tensor out = a.output(infer_quantized_linear(weights, in, options), in.residual);
  return [=](const Context& context) { (QuantizedLinear(weights))(in, out, options, context); };
}

Call mlp(Arguments& a) {
  const Shape shape = rows(a);
  const std::int64_t hidden = a.size();
  const std::int64_t columns = a.size();
  const QuantizedLinearWeights up = linear_weights(a, hidden, last_axis(shape)[0]);
  const std::optional<Gate> gate = some_gate(a);
  const QuantizedLinearWeights down = linear_weights(a, columns, gate ? hidden / 2 : hidden);
  const QuantizedLinearInputs in = linear_inputs(a, shape, columns);
  const TensorType type = infer_quantized_linear(up, {in.y, in.scale});
  const Tensor out = a.output({type.dtype, type.shape.with(-1, columns)}, in.residual);
  return [=, function = activation(a)](const Context& context) {
    QuantizedMlp(QuantizedLinear(up), QuantizedLinear(down), function, gate)(in, out, {}, context);
  };
}

Call experts(Arguments& a) {
  const auto [tokens, width, hidden] = std::array{a.size(), a.size(), a.size()};
  const std::int64_t chosen = a.byte() % 4;  // Each costs a whole MLP.
  const QuantizedLinearWeights up = linear_weights(a, times(2, hidden), width);
  const QuantizedLinearWeights down = linear_weights(a, width, hidden);
  const RoutedTokens in{a.floats({tokens, width}), a.tensor({DType::kInt32, {tokens, chosen}}),
                        a.floats({tokens, chosen})};
  const Tensor out = a.output({in.x.dtype, in.x.shape}, in.x);
  const auto count = static_cast<std::size_t>(a.byte() % 5);
  return [=, function = activation(a)](const Context& context) {
    if (context.plan_only != nullptr) return;  // Its plan would depend on the indices.
    const QuantizedMlp member(QuantizedLinear(up), QuantizedLinear(down), function, Gate::kFirst);
    Experts(std::vector(count, member))(in, out, context);
  };
}

Call convolution(Arguments& a) {
  const int axes = 1 + a.byte() % 2;
  const auto small = [&](int count, std::int64_t least) {
    Shape sizes;
    for (; count > 0; --count) sizes.push_back(a.byte() < 230 ? least + a.byte() % 4 : a.size());
    return a.rarely() ? a.shape(axes) : sizes;
  };
  const ConvolutionOptions options{small(axes, 1), small(axes, 1), small(axes, 1),
                                   small(2 * axes, 0), activation(a)};
  const Shape shape = a.shape(2 + axes);
  std::int64_t inputs = shape.rank() > 1 ? shape[1] : 1;
  for (const std::int64_t size : options.kernel) inputs = times(inputs, size);
  const QuantizedLinearWeights weights = linear_weights(a, a.size(), inputs);
  const ConstTensor x = a.floats(shape);
  const Tensor out =
      a.output(infer_convolution(check_linear_weights(kConvolution, weights), x, options), x);
  return
      [=](const Context& context) { convolve(QuantizedLinear(weights), x, out, options, context); };
}

ConstTensor mask(Arguments& a, const Shape& shape) {
  return a.flag() ? ConstTensor(a.tensor({DType::kBool, shape})) : a.floats(shape);
}

Call attend(Arguments& a) {
  const int shared = a.rarely() ? a.byte() - 3 : 1 + a.byte() % 3;
  const AttentionOptions options{shared * (1 + a.byte() % 3),
                                 a.rarely() ? a.byte() : shared,
                                 a.flag() ? std::optional(a.number(0.5)) : std::nullopt,
                                 a.flag(),
                                 a.flag() ? a.number(5) : 0,
                                 a.flag()};
  const bool packed = a.flag();
  const std::int64_t batch = a.size();
  const ConstTensor lengths = a.flag() ? a.tensor({DType::kInt32, {batch}}) : Tensor();
  std::int64_t queries = a.size();
  if (packed && lengths.data != nullptr && lengths.dtype == DType::kInt32 &&
      lengths.shape.rank() == 1) {
    queries = 0;
    for (std::int64_t i = 0; i < lengths.shape[0]; ++i) queries += integer_at(lengths, i) & 3;
  }
  // These two reach the products in integers.
  const std::int64_t keys = lengths ? queries : a.flag() ? a.size() : 96 + a.byte() / 2;
  const std::int64_t depth = a.flag() ? a.size() : 8 * (1 + a.byte() % 3);
  const auto heads = [&](std::int64_t tokens, int count, std::int64_t size) {
    const std::int64_t columns = times(std::max(count, 1), size);
    return a.floats(packed     ? Shape{tokens, columns}
                    : a.flag() ? Shape{batch, tokens, columns}
                               : Shape{batch, tokens, std::max(count, 0), size});
  };
  const AttentionInputs in{
      heads(queries, options.num_heads, depth),
      heads(keys, shared, depth),
      heads(keys, shared, a.flag() ? a.size() : depth),
      lengths,
      a.maybe({a.flag() ? 1 : queries, keys}),
      a.byte() > 200 ? a.tensor({DType::kInt32, {queries}}) : Tensor(),
      a.flag() ? mask(a, {a.flag() ? 1 : options.num_heads, a.flag() ? 1 : queries, keys})
               : ConstTensor()};
  const Tensor y = a.output(infer_attention(in, options), in.q);
  return [=](const Context& context) { attention(in, y, options, context); };
}

Call tokens(Arguments& a) {
  const std::int64_t length = a.size();
  const auto or_one = [&](std::int64_t size) { return a.flag() ? size : 1; };
  const Shape all{a.size(), a.size(), or_one(length), or_one(length)};
  const RealTokensInputs in{
      mask(a, all.slice(a.byte() % 5, 4)),
      a.flag() ? a.tensor({DType::kBool, {or_one(all[0]), or_one(length)}}) : Tensor()};
  const Tensor y = a.output(infer_real_tokens(in));
  return [=](const Context& context) { real_tokens(in, y, context); };
}

Call rotate(Arguments& a) {
  const std::int64_t pairs = 1 + a.byte() % 40;
  const std::int64_t depth = 2 * pairs + a.byte() % 3;
  const RotaryOptions options{a.byte() % 4, a.flag(), a.rarely() ? a.size() : 2 * pairs};
  const std::int64_t sequences = a.size();
  const std::int64_t length = a.size();
  const Shape x = a.pick<Shape>({{length, options.num_heads * depth},
                                 {sequences, length, options.num_heads * depth},
                                 {sequences, length, options.num_heads, depth}});
  const Shape table{a.flag() ? sequences : 1, length, a.flag() ? pairs : 2 * pairs};
  const auto integers = [&](std::int64_t count) {
    return x.rank() == 2 && a.flag() ? a.tensor({DType::kInt32, {count}}) : Tensor();
  };
  const RotaryInputs in{a.floats(x), a.floats(table), a.floats(table), integers(length),
                        integers(sequences)};
  const Tensor y = a.output(infer_rotary(in, options), in.x);
  return [=](const Context& context) { rotary(in, y, options, context); };
}

void fuzz(Arguments& a) {
  static const auto sets = supported_instruction_sets();
  cap_instruction_set(sets[static_cast<std::size_t>(a.byte()) % sets.size()]->name);
  // Small caches take small tensors through slices, streaming and prefetching.
  assume_cache_sizes(a.pick<CacheSizes>(
      {{32 << 10, 1 << 20, 32 << 20}, {256, 1024, 4096}, {128 << 10, 4 << 20, 1024}}));
  const InTurn executor(a.pick({1, 2, 3, 7, 100}));
  Call call;
  try {
    call = a.pick({norm, add_norm, fused_quant, quant, norm_quant, activation_quant, gate, groups,
                   layout, recurrent, dynamic_rnn, linear, mlp, experts, convolution, attend,
                   tokens, rotate, program_call})(a);
  } catch (const Error&) {
    return;
  }
  const auto before = a.memory();
  try {
    Plan plan;
    call({.executor = &executor, .plan_only = &plan});
    if (!a.has_data()) return;
    // Exactly what the plan asks for, so that a byte more is an error.
    std::vector<std::byte> scratch(plan.scratch_bytes, std::byte{0xFF});
    call({.executor = &executor, .scratch = scratch});
  } catch (const Error&) {
    if (a.memory() != before) std::abort();
  }
}

}  // namespace
}  // namespace onepass::fuzzing

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  onepass::fuzzing::Arguments arguments({data, size});
  onepass::fuzzing::fuzz(arguments);
  return 0;
}
