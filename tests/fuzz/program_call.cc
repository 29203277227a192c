#include "program_call.h"

#include "base/strided.h"
#include "cpu/program/program.h"

namespace onepass::fuzzing {
namespace {

using program::Columns;

/// Writes steps that mostly fit the values before them.
class StepWriter {
 public:
  StepWriter(Arguments& a, std::int64_t sequences, std::int64_t tokens)
      : a_(a), sequences_(sequences), tokens_(tokens) {}

  std::vector<std::int64_t> widths;  ///< of all values
  std::vector<ConstTensor> operands;
  std::vector<KeyValueCache> caches;

  std::int64_t width() { return a_.pick<std::int64_t>({16, 16, 32, 48, 4, 1, 7, 144}); }

  /// With a `width` of 0, any.
  Columns columns(std::int64_t width = 0) {
    if (a_.byte() == 255) return {a_.byte() - 1, a_.size(), a_.size()};
    std::size_t value = widths.size() - 1 - static_cast<std::size_t>(a_.byte()) % widths.size();
    while (value > 0 && widths[value] < width) --value;
    if (width == 0) width = a_.flag() ? std::min(widths[value], this->width()) : widths[value];
    const std::int64_t spare = std::max<std::int64_t>(widths[value] - width, 0);
    return {static_cast<int>(value), a_.flag() ? spare : a_.byte() % (spare + 1), width};
  }

  /// Attention over a new cache, which may have a past and may be written first.
  void cached_attention(std::vector<program::Step>& steps) {
    const Columns q = columns();
    const std::int64_t all = std::clamp<std::int64_t>(q.width, 1, 1024);
    const int heads = all % 2 == 0 && a_.flag() ? 2 : 1;
    const int shared = a_.flag() ? heads : 1;
    const int place = a_.rarely() ? a_.byte() - 1 : static_cast<int>(caches.size());
    // ASan ends the process where `new` would throw.
    const std::int64_t sequences = std::min<std::int64_t>(sequences_, 1 << 16);
    KeyValueCache& cache =
        caches.emplace_back(sequences, shared, all / heads, a_.flag() ? a_.size() : 0);
    const float number = 0.5F;
    const ConstTensor past{
        &number, DType::kFloat32, {sequences_, shared, 2 * a_.byte(), all / heads}, {0, 0, 0, 0}};
    cache.append(past, past);
    cache.crop(cache.length() - a_.byte() % (cache.length() + 1));
    if (a_.flag()) cache.forget();
    const bool writes = a_.flag();
    const std::int64_t keys =
        cache.length() + (writes ? tokens_ - cache.first_needed(cache.length()) : -cache.first());
    const std::optional<int> mask = maybe({sequences_, 1, tokens_, keys});
    const std::int64_t width = all / heads * shared;
    if (writes)
      steps.emplace_back(program::CacheWrite{columns(width), columns(width), place, shared, mask});
    steps.push_back(
        yields(all, program::CacheRead{q, place, heads, shared, a_.number(0.5), a_.flag(),
                                       a_.number(0), mask, maybe({tokens_, keys})}));
  }

  program::Step step() {
    const Columns x = columns();
    const std::int64_t all = std::clamp<std::int64_t>(x.width, 1, 1024);
    const std::int64_t part = a_.rarely() ? a_.size() : all % 4 == 0 && a_.flag() ? all / 2 : all;
    switch (a_.byte() % 9) {
      case 0:
        return yields(all, program::Norm{x, part, a_.flag(), a_.number(1e-5), maybe({part}),
                                         maybe({part}), a_.number(0)});
      case 1:
        return linear(x, all);
      case 2:
        return mlp(x, all);
      case 3:
        return yields(all, program::Activate{x, activation(), maybe_columns(all)});
      case 4:
        return yields(all, program::Add{x, columns(all)});
      case 5:
        return yields(all, program::Scale{x, a_.number(2), maybe({all})});
      case 6:
        return yields((all + 1) / 2, program::Gather{x, 1, a_.rarely() ? a_.size() : 2});
      case 7: {
        const std::int64_t rotated = a_.flag() ? part : 2;
        const Shape table{a_.flag() ? 1 : sequences_, tokens_, a_.flag() ? rotated : rotated / 2};
        return yields(all,
                      program::Rotary{x, part, rotated, a_.flag(), operand(table), operand(table)});
      }
      default:
        return attention(x, all);
    }
  }

 private:
  program::Step yields(std::int64_t width, const program::Step& step) {
    widths.push_back(width);
    return step;
  }
  int operand(const Shape& shape) {
    if (a_.rarely()) return a_.byte() - 1;
    operands.push_back(a_.floats(shape));
    return static_cast<int>(operands.size() - 1);
  }
  std::optional<int> maybe(const Shape& shape) {
    return a_.flag() ? std::optional(operand(shape)) : std::nullopt;
  }
  std::optional<Columns> maybe_columns(std::int64_t width) {
    return a_.flag() ? std::optional(columns(width)) : std::nullopt;
  }
  Activation activation() { return a_.option({Activation::kSilu, Activation::kGelu}); }
  std::optional<Gate> half() {
    return a_.flag() ? std::optional(a_.option({Gate::kFirst, Gate::kSecond})) : std::nullopt;
  }
  static QuantizedLinear layer(std::int64_t outputs, std::int64_t inputs) {
    const float weight = 0.25F;
    return QuantizedLinear(
        {.weight = {&weight, DType::kFloat32, {outputs, inputs}, {0, 0}}, .rotate = true});
  }

  program::Step linear(const Columns& x, std::int64_t inputs) {
    program::Linear step{x, {}};
    const std::int64_t first = width();
    const int more = a_.flag() ? 0 : a_.byte() % 5;
    if (more == 0) {
      step = {x, {}, activation(), half(), maybe_columns(first)};
    }
    for (int index = 0; index <= more; ++index) {
      widths.push_back(index == 0 ? first : width());
      step.layers.push_back(layer(widths.back() * (step.half ? 2 : 1), inputs));
    }
    return step;
  }

  program::Step mlp(const Columns& x, std::int64_t inputs) {
    const std::int64_t hidden = width();
    const std::optional<Gate> gate = half();
    program::Mlp step{x,
                      layer(gate ? 2 * hidden : hidden, inputs),
                      layer(inputs, hidden),
                      activation(),
                      gate,
                      maybe_columns(inputs)};
    if (!gate && a_.flag()) step.gate = layer(hidden, inputs);
    return yields(inputs, step);
  }

  program::Step attention(const Columns& q, std::int64_t all) {
    const int heads = all % 2 == 0 && a_.flag() ? 2 : 1;
    const int shared = a_.flag() ? heads : 1;
    const bool is_cached = a_.byte() >= 192;
    const std::int64_t keys = is_cached ? a_.size() : tokens_;
    const auto source = [&]() -> std::variant<Columns, int> {
      if (is_cached) return operand({sequences_, shared, keys, all / heads});
      return columns(all / heads * shared);
    };
    return yields(all, program::Attention{q, source(), source(), a_.rarely() ? a_.byte() : heads,
                                          shared, a_.number(0.5), a_.flag(), a_.number(0),
                                          maybe({sequences_, 1, 1, keys}), maybe({tokens_, keys}),
                                          a_.flag()});
  }

  Arguments& a_;
  std::int64_t sequences_;
  std::int64_t tokens_;
};

}  // namespace

Call program_call(Arguments& a) {
  const std::int64_t sequences = a.size();
  const std::int64_t tokens = a.size();
  Shape shape{sequences, tokens, 1};
  ConstTensor lengths;
  ConstTensor positions;
  if (a.flag()) {
    lengths = a.tensor({DType::kInt32, {sequences}});
    std::int64_t rows = 0;
    const bool is_readable =
        lengths.data != nullptr && lengths.dtype == DType::kInt32 && lengths.shape.rank() == 1;
    for (std::int64_t i = 0; is_readable && i < lengths.shape[0]; ++i) {
      rows += integer_at(lengths, i) & 3;
    }
    shape = {rows, 1};
    if (a.flag()) positions = a.tensor({DType::kInt32, {rows}});
  }
  StepWriter writer(a, sequences, tokens);
  std::vector<ConstTensor> rows;
  for (int count = 1 + a.byte() % 2; count > 0; --count) {
    rows.push_back(a.floats(shape.with(-1, writer.widths.emplace_back(writer.width()))));
  }
  const std::vector<std::int64_t> widths = writer.widths;
  std::vector<program::Step> steps;
  for (int count = a.byte() % 8; count > 0; --count) {
    if (a.byte() % 4 == 3) {
      writer.cached_attention(steps);
    } else {
      steps.push_back(writer.step());
    }
  }
  std::vector<program::Result> results;
  for (int count = 1 + a.byte() % 3; count > 0; --count) {
    results.push_back({writer.columns(), a.flag()});
  }
  const program::Program program(widths, steps, results);
  std::vector<Tensor> out;
  for (const TensorType& type : program.infer(rows)) out.push_back(a.output(type, rows[0]));
  return [=, operands = writer.operands, caches = writer.caches](const Context& context) {
    std::vector<KeyValueCache> copies = caches;
    std::vector<KeyValueCache*> own;
    for (KeyValueCache& copy : copies) own.push_back(&copy);
    program({rows, operands, lengths, positions, own, tokens}, out, context);
  };
}

}  // namespace onepass::fuzzing
