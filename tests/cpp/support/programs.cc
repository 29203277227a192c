#include "support/programs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/gemm/int4.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;
using program::Columns;

/// Writes a program step by step.
class ProgramWriter {
 public:
  ProgramWriter(Random& random, std::int64_t sequences, std::int64_t tokens)
      : random_(random), sequences_(sequences), tokens_(tokens), shape_{sequences, tokens, 1} {}

  ProgramCall call;

  /// Keeps some of each sequence's tokens.
  void pack() {
    Values lengths;
    Values positions;
    const bool has_gaps = random_.chance();
    for (std::int64_t sequence = 0; sequence < sequences_; ++sequence) {
      const std::size_t before = positions.size();
      const std::int64_t end = random_.below(tokens_ + 1);
      for (std::int64_t token = 0; token < end; ++token) {
        if (!has_gaps || random_.below(5) > 0) positions.push_back(static_cast<double>(token));
      }
      lengths.push_back(static_cast<double>(positions.size() - before));
    }
    shape_ = {std::ssize(positions), 1};
    call.lengths = {DType::kInt32, {sequences_}, lengths};
    if (has_gaps) call.positions = {DType::kInt64, {shape_[0]}, positions};
  }

  Columns input(DType dtype, std::int64_t width) {
    call.rows.push_back(random_.normal(dtype, shape_.with(-1, width)));
    return value(width);
  }

  /// Returns the first of its results.
  Columns add(const program::Step& step, const std::vector<std::int64_t>& widths) {
    call.steps.push_back(step);
    for (const std::int64_t width : widths) value(width);
    return call.values[call.values.size() - widths.size()];
  }

  int operand(const Shape& shape, DType dtype = kFloat32, double mean = 0) {
    call.operands.push_back(random_.normal(dtype, shape, mean, 0.5));
    return static_cast<int>(call.operands.size() - 1);
  }

  QuantizedLinear layer(std::int64_t outputs, std::int64_t inputs, bool reads_like_last = false) {
    LayerWeights own{Array({DType::kInt8, {outputs, inputs}}),
                     random_.chance() ? random_.normal(kFloat32, {outputs}) : Array(),
                     random_.normal(kFloat32, {outputs}, 0.014 / std::sqrt(inputs), 1e-5),
                     random_.normal(kFloat32, {inputs}, 1, 0.1), random_.below(4) > 0};
    for (std::byte& byte : own.weight.bytes())
      byte = static_cast<std::byte>(random_.below(255) - 127);
    if (reads_like_last) {
      own.smooth = call.layers.back().smooth;
      own.rotate = call.layers.back().rotate;
    }
    QuantizedLinearWeights weights{own.weight.view(), own.bias.view(), own.scale.view(),
                                   own.smooth.view(), own.rotate};
    // Some layers are in int4, and the reference gets their levels.
    Array indices({DType::kUInt8, {outputs, inputs / 2}});
    if (inputs % 2 == 0 && call.layers.size() % 3 == 1) {
      auto& levels = own.weight.bytes();
      std::copy_n(levels.begin(), indices.bytes().size(), indices.bytes().begin());
      widen_int4(levels.data(), outputs * inputs);
      weights.weight = indices.view();
      weights.format = WeightFormat::kInt4;
    }
    QuantizedLinear packed(weights);
    call.layers.push_back(own);
    return packed;
  }

  /// Some columns of a recent value.
  Columns any() {
    const std::int64_t back = random_.chance() ? 0 : random_.below(4);
    const Columns whole = call.values[static_cast<std::size_t>(
        std::max<std::int64_t>(std::ssize(call.values) - 1 - back, 0))];
    if (random_.below(3) > 0) return whole;
    const std::int64_t unit = whole.width >= 32 && random_.below(4) > 0 ? 16 : 1;
    return part_of(whole, unit * (1 + random_.below(whole.width / unit)));
  }

  /// So many columns of any value, which a new layer gives if none has them.
  Columns any(std::int64_t width) {
    for (int attempt = 0; attempt < 6; ++attempt) {
      const Columns whole = random_.pick(call.values);
      if (whole.width == width || (whole.width > width && attempt > 2))
        return part_of(whole, width);
    }
    const Columns x = any();
    return add(program::Linear{x, {layer(width, x.width)}}, {width});
  }

  void add_random_step() {
    const Columns x = any();
    switch (random_.below(11)) {
      case 0:
      case 1:
        return add_norm(x);
      case 2:
      case 3:
        return add_linear(x);
      case 4:
        return add_mlp(x);
      case 5:
        add(program::Activate{x, activation(), maybe(x.width)}, {x.width});
        return;
      case 6:
        add(program::Add{x, any(x.width)}, {x.width});
        return;
      case 7:
        add(program::Scale{x, random_.chance() ? 1 : -0.7, vector({x.width})}, {x.width});
        return;
      case 8:
        return add_gather(x);
      case 9:
        return add_rotary(x);
      default:
        return add_attention();
    }
  }

 private:
  Columns value(std::int64_t width) {
    return call.values.emplace_back(Columns{static_cast<int>(call.values.size()), 0, width});
  }
  Columns part_of(const Columns& whole, std::int64_t width) {
    const std::int64_t start = random_.below(whole.width - width + 1);
    return {whole.value, random_.below(4) > 0 ? start - start % 16 : start, width};
  }
  std::optional<Columns> maybe(std::int64_t width) {
    return random_.chance() ? std::optional(any(width)) : std::nullopt;
  }
  std::optional<int> vector(const Shape& shape) {
    if (random_.below(4) == 0) return std::nullopt;
    return operand(shape, random_.pick(kFloatTypes), 1);
  }
  std::int64_t width() { return random_.pick(std::array{16, 32, 48, 64, 64, 96, 160, 7, 70}); }
  std::int64_t divisor(std::int64_t width) {
    for (;;) {
      const std::int64_t size = random_.pick(std::array<std::int64_t, 6>{width, 32, 16, 12, 8, 5});
      if (width % size == 0) return size;
    }
  }
  Activation activation() {
    using enum Activation;
    return random_.pick(std::array{kGelu, kGeluTanh, kSilu, kRelu, kSigmoid});
  }
  std::optional<Gate> half() {
    return random_.pick(std::array<std::optional<Gate>, 3>{{{}, Gate::kFirst, Gate::kSecond}});
  }

  void add_norm(Columns x) {
    if (random_.below(3) == 0) x = add(program::Add{x, any(x.width)}, {x.width});
    const std::int64_t size = random_.chance() ? x.width : divisor(x.width);
    const Shape shape = random_.chance() ? Shape{size} : Shape{x.width / size, size};
    const std::optional<int> gamma = vector(shape);
    add(program::Norm{x, size, random_.chance(), 1e-3, gamma, vector(shape),
                      gamma && random_.chance() ? 1.0 : 0.0},
        {x.width});
  }

  void add_linear(const Columns& x) {
    std::vector<std::int64_t> widths{width()};
    program::Linear step{x, {}};
    if (random_.chance()) {
      for (auto more = random_.below(4); more > 0; --more) widths.push_back(width());
    } else {
      step.residual = maybe(widths[0]);
      step.half = half();
      if (step.half || random_.chance()) step.activation = activation();
    }
    for (const std::int64_t each : widths) {
      step.layers.push_back(layer(step.half ? 2 * each : each, x.width, !step.layers.empty()));
    }
    add(step, widths);
  }

  void add_mlp(const Columns& x) {
    const std::int64_t hidden = width();
    const std::int64_t outputs = random_.chance() ? x.width : width();
    const std::optional<Columns> residual = maybe(outputs);
    const std::optional<Gate> gate = half();
    const QuantizedLinear up = layer(gate ? 2 * hidden : hidden, x.width);
    program::Mlp step{x, up, up, activation(), gate, residual};
    if (!gate && random_.chance()) step.gate = layer(hidden, x.width, true);
    step.down = layer(outputs, hidden);
    add(step, {outputs});
  }

  void add_gather(Columns x) {
    const std::int64_t stride = 1 + random_.below(std::min<std::int64_t>(x.width, 24));
    const std::int64_t size = 1 + random_.below(stride);
    const std::int64_t runs = (x.width - size) / stride + 1;
    x.width = (runs - 1) * stride + size;
    add(program::Gather{x, size, stride}, {runs * size});
  }

  void add_rotary(const Columns& x) {
    const std::int64_t size = divisor(x.width);
    if (size == 1) return;
    const std::int64_t pairs = random_.chance() ? size / 2 : 1 + random_.below(size / 2);
    const Shape shape{random_.chance() ? 1 : sequences_, tokens_, (1 + random_.below(2)) * pairs};
    const DType dtype = random_.pick(kFloatTypes);
    program::Rotary step{
        x, size, 2 * pairs, random_.chance(), operand(shape, dtype), operand(shape, dtype)};
    add(step, {x.width});
    if (random_.chance()) return;
    step.x = any(size);
    add(step, {size});
  }

  void add_attention() {
    const int kv_heads = 1 + static_cast<int>(random_.below(2));
    const int heads = kv_heads * (1 + static_cast<int>(random_.below(3)));
    const std::int64_t size = random_.pick(std::array{8, 16, 5});
    const bool is_cached = !call.lengths && random_.below(3) == 0;
    const std::int64_t keys = is_cached ? tokens_ + random_.below(9) : tokens_;
    const std::int64_t value_size = is_cached || random_.chance() ? size : 12;
    const auto source = [&](std::int64_t each) -> std::variant<Columns, int> {
      if (!is_cached) return any(kv_heads * each);
      return operand({sequences_, kv_heads, keys, each}, random_.pick(kFloatTypes));
    };
    program::Attention step{
        any(heads * size), source(size), source(value_size), heads,
        kv_heads,          0.2,          random_.chance(),   random_.chance() ? 0.0 : 2.0};
    if (random_.chance()) step.bias = operand({1, heads, tokens_, keys});
    if (random_.chance()) {
      step.mask = operand({sequences_, 1, random_.chance() ? 1 : tokens_, keys});
      Values terms = call.operands.back().values();
      for (double& term : terms) term = term < -0.3 ? -HUGE_VAL : 0;
      call.operands.back() = {kFloat32, call.operands.back().shape(), terms};
    }
    add(step, {heads * value_size});
  }

  Random& random_;
  std::int64_t sequences_;
  std::int64_t tokens_;
  Shape shape_;
};

std::vector<ConstTensor> views_of(const std::vector<Array>& arrays) {
  std::vector<ConstTensor> views(arrays.size());
  std::ranges::transform(arrays, views.begin(), [](const Array& array) { return array.view(); });
  return views;
}

}  // namespace

program::Program ProgramCall::compile() const {
  std::vector<std::int64_t> widths(rows.size());
  for (std::size_t index = 0; index < rows.size(); ++index) widths[index] = values[index].width;
  return {widths, steps, results};
}

std::vector<Array> ProgramCall::tensors() const {
  std::vector<Array> all = rows;
  all.insert(all.end(), operands.begin(), operands.end());
  all.insert(all.end(), {lengths, positions});
  return all;
}

program::Inputs ProgramCall::inputs(const std::vector<ConstTensor>& views) const {
  const std::span all(views);
  return {all.first(rows.size()), all.subspan(rows.size(), operands.size()), views.end()[-2],
          views.back()};
}

std::vector<TensorType> ProgramCall::result_types() const {
  return compile().infer(views_of(rows));
}

std::vector<Array> ProgramCall::run_with(
    FunctionRef<const program::Program&, const program::Inputs&, std::span<const Tensor>> body)
    const {
  const std::vector<Array> arrays = tensors();
  const std::vector<ConstTensor> views = views_of(arrays);
  const std::vector<TensorType> types = result_types();
  std::vector<Array> out(types.begin(), types.end());
  std::vector<Tensor> outputs(out.size());
  std::ranges::transform(out, outputs.begin(), [](Array& array) { return array.view(); });
  body(compile(), inputs(views), outputs);
  return out;
}

std::vector<Array> ProgramCall::run(const Context& context) const {
  return run_with([&](const program::Program& program, const program::Inputs& in,
                      std::span<const Tensor> out) { program(in, out, context); });
}

ProgramCall random_program(Random& random, std::int64_t sequences, std::int64_t longest) {
  ProgramWriter writer(random, sequences, longest);
  if (random.chance()) writer.pack();
  for (auto inputs = 1 + random.below(2); inputs > 0; --inputs) {
    writer.input(random.chance() ? kFloat32 : random.pick(kFloatTypes), 32 * (1 + random.below(3)));
  }
  for (auto steps = 1 + random.below(12); steps > 0; --steps) writer.add_random_step();
  writer.call.results = {{writer.call.values.back(), random.chance()}};
  for (auto more = random.below(3); more > 0; --more) {
    writer.call.results.push_back({writer.any(), random.chance()});
  }
  return writer.call;
}

ProgramCall transformer_layer(Random& random, const LayerSizes& sizes, std::int64_t sequences,
                              std::int64_t tokens) {
  const auto [width, heads, kv_heads, hidden, is_decoder] = sizes;
  const std::int64_t size = width / heads;
  const std::int64_t shared = kv_heads * size;
  ProgramWriter w(random, sequences, tokens);
  const auto norm = [&, all = width, is_rms = is_decoder](const Columns& rows) {
    return w.add(program::Norm{rows, all, is_rms, 1e-5, w.operand({all}, kFloat32, 1),
                               is_rms ? std::nullopt : std::optional(w.operand({all}))},
                 {all});
  };
  const Columns x = w.input(kFloat32, width);
  Columns q = w.add(program::Linear{is_decoder ? norm(x) : x,
                                    {w.layer(width, width), w.layer(shared, width, true),
                                     w.layer(shared, width, true)}},
                    {width, shared, shared});
  Columns k{q.value + 1, 0, shared};
  const Columns v{q.value + 2, 0, shared};
  if (is_decoder) {
    const int cos = w.operand({1, tokens, size});
    const int sin = w.operand({1, tokens, size});
    q = w.add(program::Rotary{q, size, size, false, cos, sin}, {width});
    k = w.add(program::Rotary{k, size, size, false, cos, sin}, {shared});
  }
  const Columns attended =
      w.add(program::Attention{q, k, v, heads, kv_heads, 0.125, is_decoder}, {width});
  const Columns sum = w.add(
      program::Linear{.x = attended, .layers = {w.layer(width, width)}, .residual = x}, {width});
  const Columns normalized = norm(sum);
  const QuantizedLinear up = w.layer(hidden, width);
  program::Mlp mlp{normalized, up, up, is_decoder ? Activation::kSilu : Activation::kGelu};
  if (is_decoder) mlp.gate = w.layer(hidden, width, true);
  mlp.down = w.layer(width, hidden);
  mlp.residual = is_decoder ? sum : normalized;
  const Columns y = w.add(mlp, {width});
  w.call.results = {{is_decoder ? y : norm(y)}};
  return w.call;
}

}  // namespace onepass::testing
