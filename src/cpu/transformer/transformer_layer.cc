#include "cpu/transformer/transformer_layer.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/strided.h"
#include "cpu/rotary/rotary_tables.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"
#include "schema/attention.h"

namespace onepass {
namespace {

/// Whole sequences go through the layer together until each thread has about so many tokens. That
/// repays reading the weights, and keeps the results between the operators in the caches.
constexpr std::int64_t kTokensPerTask = 256;

std::int64_t tokens_of(const ConstTensor& x) {
  return x.shape.slice(0, x.shape.rank() - 1).elements();
}

Tensor rows_like(const ConstTensor& x, std::int64_t width, float* data) {
  return {data, DType::kFloat32, x.shape.with(-1, width)};
}

int most_tasks(const Context& context) {
  return task_count(context, std::numeric_limits<double>::max());
}

/// Some sequences of a tensor whose axis for them may be missing, or broadcast.
ConstTensor sequences_of(const ConstTensor& tensor, int rank, std::int64_t first,
                         std::int64_t count) {
  const bool is_shared = tensor.shape.rank() < rank || tensor.shape[0] == 1;
  return is_shared ? tensor : slice_of(tensor, first, count);
}

}  // namespace

TransformerLayer::TransformerLayer(QuantizedLinearGroup projections, QuantizedLinear output,
                                   QuantizedMlp mlp, const TransformerOptions& options)
    : projections_(std::move(projections)),
      output_(std::move(output)),
      mlp_(std::move(mlp)),
      options_(options),
      width_(output_.int8_weight_types().weight.shape[0]) {
  const ConstTensor x = TensorType{DType::kFloat32, {1, width_}};
  const Projections<TensorType> types = projections_.infer({x});
  const AttentionShape shape = check_attention({types[0], types[1], types[2]}, options.attention);
  output_.infer({shape.y});
  mlp_.infer({.y = x, .residual = x});
  for (std::size_t index = 0; index < widths_.size(); ++index) {
    widths_[index] = types[index].shape[1];
  }
  attended_width_ = shape.y.shape[1];
  head_size_ = shape.depth;
}

std::int64_t TransformerLayer::packed_bytes() const {
  return projections_.packed_bytes() + output_.packed_bytes() + mlp_.packed_bytes();
}

Projections<TensorType> TransformerLayer::infer_projections(const ConstTensor& x) const {
  kTransformer.rows({"x", x});
  kTransformer.matches(
      {"x", x}, x.shape.rank() == 2 ? Shape{kUnknown, width_} : Shape{kUnknown, kUnknown, width_});
  return projections_.infer({x});
}

void TransformerLayer::check(const TransformerInputs& in, const Context& context) const {
  const Shape& x = in.x.shape;
  if ((x.rank() == 2) != static_cast<bool>(in.lengths)) {
    kTransformer.bad_value("x must be packed exactly when there are lengths, got ", x);
  }
  kTransformer.memory({{"x", in.x}, {"cos", in.cos}, {"sin", in.sin}}, {}, context);
  if (!in.cos && !in.sin) return;
  if (in.lengths || head_size_ % 2 != 0) {
    kTransformer.bad_value("a rotary embedding needs batched sequences, and an even head size");
  }
  for (const Argument& table : {Argument{"cos", in.cos}, Argument{"sin", in.sin}}) {
    kTransformer.required(table);
    kTransformer.floats(table, {table.tensor.shape[0] == 1 ? 1 : x[0], x[1], head_size_});
  }
}

TransformerLayer::Space TransformerLayer::allocate_space(Arena& arena, std::int64_t tokens,
                                                         int tasks, bool whole) const {
  Space space{.hidden = arena.take<float>(tokens * width_),
              .attended = nullptr,
              .other = nullptr,
              .tables = arena.take<float>(tasks * round_up(2 * head_size_, kCacheLine)),
              .tasks = tasks,
              .projections = {}};
  for (std::size_t index = 0; whole && index < widths_.size(); ++index) {
    space.projections[index] = arena.take<float>(tokens * widths_[index]);
  }
  const bool replaces_q = whole && attended_width_ == widths_[0];
  space.attended = replaces_q ? space.projections[0] : arena.take<float>(tokens * attended_width_);
  // What attention gave is spent before this is written.
  space.other = attended_width_ >= width_ ? space.attended : arena.take<float>(tokens * width_);
  return space;
}

template <class Body>
void TransformerLayer::with_space(const ConstTensor& x, std::int64_t tokens, bool whole,
                                  const Context& context, const Body& body) const {
  const int tasks = most_tasks(context);
  Arena counter;
  allocate_space(counter, tokens, tasks, whole);
  const auto run = [&](std::byte* scratch) {
    Arena arena(scratch);
    body(allocate_space(arena, tokens, tasks, whole));
  };
  launch(kTransformer, x, {Strategy::kSequences, tasks, scratch_size(counter.used())}, context, run,
         Holder::kLayer);
}

void TransformerLayer::normalize(const TransformerInputs& in, std::size_t index,
                                 const ConstTensor& x, const Tensor& y,
                                 const Context& context) const {
  const auto [is_rms, epsilon, offset] = options_.norms[index];
  if (is_rms) return rms_norm({x, in.gammas[index]}, y, {epsilon, -1, offset, y.dtype}, context);
  layer_norm({x, in.gammas[index], in.betas[index]}, {y}, {epsilon, -1, false, offset, y.dtype},
             context);
}

void TransformerLayer::rotate(const TransformerInputs& in, const Projections<Tensor>& out,
                              float* tables, int tasks, const Context& context) const {
  const FloatMode mode;
  const std::int64_t tokens = tokens_of(in.x);
  const double work = kPerRotated * static_cast<double>(tokens * (widths_[0] + widths_[1]));
  parallel_for(context, std::min(tasks, task_count(context, work)), tokens,
               [&](int task, std::int64_t token) {
                 const std::int64_t length = in.x.shape[1];
                 for (std::size_t index = 0; index < 2; ++index) {
                   const std::int64_t size = size_of(out[index].dtype);
                   const cpu::Operand heads{bytes_of(out[index]) + token * widths_[index] * size,
                                            head_size_ * size, 0, out[index].dtype, false};
                   RotaryTables{in.cos, in.sin, head_size_, false}.rotate(
                       token / length, token % length, heads, heads, widths_[index] / head_size_,
                       tables + task * round_up(2 * head_size_, kCacheLine));
                 }
               });
}

void TransformerLayer::first_half(const TransformerInputs& in, const Projections<Tensor>& out,
                                  const Space& space, const Context& context) const {
  const Tensor normalized = rows_like(in.x, width_, space.hidden);
  if (options_.norm_first) normalize(in, 0, in.x, normalized, context);
  projections_({options_.norm_first ? ConstTensor(normalized) : in.x}, out, {out[0].dtype},
               context);
  if (in.cos) rotate(in, out, space.tables, space.tasks, context);
}

void TransformerLayer::second_half(const TransformerInputs& in,
                                   const Projections<ConstTensor>& given, const Tensor& y,
                                   const Space& space, const Context& context) const {
  const Tensor attended(space.attended, given[0].dtype, in.x.shape.with(-1, attended_width_));
  attention({given[0], given[1], given[2], in.lengths, in.bias, in.positions}, attended,
            options_.attention, context);
  const Tensor hidden = rows_like(in.x, width_, space.hidden);
  output_({.y = attended, .residual = in.x}, hidden, {.dtype = DType::kFloat32}, context);
  const Tensor other = rows_like(in.x, width_, space.other);
  if (options_.norm_first) {
    normalize(in, 1, hidden, other, context);
    mlp_({.y = other, .residual = hidden}, y, {y.dtype}, context);
  } else {
    normalize(in, 0, hidden, hidden, context);
    mlp_({.y = hidden, .residual = hidden}, other, {}, context);
    normalize(in, 1, other, y, context);
  }
}

void TransformerLayer::project(const TransformerInputs& in, const Projections<Tensor>& out,
                               const Context& context) const {
  check(in, context);
  with_space(in.x, tokens_of(in.x), false, context,
             [&](const Space& space) { first_half(in, out, space, context); });
}

void TransformerLayer::finish(const TransformerInputs& in, const Projections<ConstTensor>& given,
                              const Tensor& y, const Context& context) const {
  check(in, context);
  with_space(in.x, tokens_of(in.x), false, context,
             [&](const Space& space) { second_half(in, given, y, space, context); });
}

void TransformerLayer::operator()(const TransformerInputs& in, const Tensor& y,
                                  const Context& context) const {
  check(in, context);
  const Projections<TensorType> types = infer_projections(in.x);
  const AttentionInputs all{types[0], types[1], types[2], in.lengths, in.bias, in.positions};
  const AttentionShape shape = check_attention(all, options_.attention);
  const std::int64_t longest = check_sequences(all, shape).longest;
  const std::int64_t tokens = tokens_of(in.x);
  // Runs of about equal size, each of which may pass it by less than one sequence.
  const std::int64_t runs = ceil_div(tokens, most_tasks(context) * kTokensPerTask);
  const std::int64_t enough = runs == 0 ? 0 : ceil_div(tokens, runs);
  with_space(in.x, std::min(tokens, enough + longest), true, context, [&](const Space& space) {
    for (std::int64_t first = 0, start = 0; start < tokens;) {
      std::int64_t count = 0;
      std::int64_t taken = 0;
      for (; taken < enough && first + count < shape.sequences; ++count) {
        taken += shape.packed ? integer_at(in.lengths, first + count) : longest;
      }
      const auto own = [&](const auto& rows) {
        return shape.packed ? slice_of(rows, start, taken) : slice_of(rows, first, count);
      };
      const TransformerInputs run{own(in.x),
                                  in.gammas,
                                  in.betas,
                                  slice_of(in.lengths, first, count),
                                  sequences_of(in.bias, 4, first, count),
                                  own(in.positions),
                                  sequences_of(in.cos, 3, first, count),
                                  sequences_of(in.sin, 3, first, count)};
      Projections<Tensor> out;
      for (std::size_t index = 0; index < widths_.size(); ++index) {
        out[index] = rows_like(run.x, widths_[index], space.projections[index]);
      }
      first_half(run, out, space, context);
      second_half(run, {out[0], out[1], out[2]}, own(y), space, context);
      first += count;
      start += taken;
    }
  });
}

}  // namespace onepass
