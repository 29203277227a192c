// The forward pass that keeps a tape, and backward through time. Going back, only the gates'
// gradients are found step by step. Those of x and of the weights are then a few large products.

#include <algorithm>
#include <vector>

#include "cpu/gemm/gradient_products.h"
#include "cpu/recurrent/recurrent_call.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/line.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"
#include "schema/gradients.h"

namespace onepass {
namespace {

constexpr Checker kTraining("recurrent training");
constexpr std::int64_t kLargestBackwardGroup = 96;

/// Checks the packing. Returns where each step starts, and then N.
std::vector<std::int64_t> starts_of(const LayerShape& layer, const PackedSteps& steps) {
  kTraining.rows({"x", steps.x});
  kTraining.matches({"x", steps.x}, {kUnknown, layer.inputs});
  kTraining.required({"batch_sizes", steps.batch_sizes});
  kTraining.integers({"batch_sizes", steps.batch_sizes});
  const std::int64_t count = kTraining.matches({"batch_sizes", steps.batch_sizes}, {kUnknown})[0];
  std::vector<std::int64_t> starts{0};
  for (std::int64_t step = 0, before = steps.x.shape[0]; step < count; ++step) {
    const std::int64_t size = integer_at(steps.batch_sizes, step);
    if (size < 1 || size > before || starts.back() > steps.x.shape[0]) break;
    starts.push_back(starts.back() + size);
    before = size;
  }
  if (count == 0 || std::ssize(starts) <= count || starts.back() != steps.x.shape[0]) {
    kTraining.bad_value("batch_sizes must be positive, never rise, and add up to the ",
                        steps.x.shape[0], " rows of x");
  }
  return starts;
}

/// One index of the first axis.
template <class View>
View part_of(const View& tensor, std::int64_t index) {
  if (!tensor) return tensor;
  return {slice_of(tensor, index, 1).data,
          tensor.dtype,
          tensor.shape.slice(1, tensor.shape.rank()),
          {tensor.strides[1], tensor.strides[2]}};
}

/// Some columns of a matrix.
template <class View>
View columns_of(const View& matrix, std::int64_t first, std::int64_t count) {
  return swap_first_axes(slice_of(swap_first_axes(matrix), first, count));
}

/// [D, M, K] as [D * M, K].
template <class View>
View joined(const View& stack) {
  if (stack.shape[0] > 1 && stack.stride(0) != stack.shape[1] * stack.stride(1)) {
    kTraining.bad_value("the directions of a weight must follow each other in memory");
  }
  View matrix = part_of(stack, 0);
  matrix.shape = matrix.shape.with(0, stack.shape[0] * stack.shape[1]);
  return matrix;
}

/// A row of the workspace has each direction's gradient of x's product. Then each direction has
/// what else its weights need: a GRU that of h's product, and a projection its input and dh.
struct BackwardSpace {
  explicit BackwardSpace(const LayerShape& layer)
      : gates(layer.order.gates * layer.order.units),
        extra(layer.cell == Cell::kProjectedLstm ? layer.order.units + layer.outputs
              : layer.is_lstm()                  ? 0
                                                 : gates),
        directions(layer.directions()) {}

  std::int64_t from_x(int direction) const { return direction * gates; }
  std::int64_t rest(int direction) const { return directions * gates + direction * extra; }
  std::int64_t stride() const { return odd_lines(4 * rest(directions)) / 4; }

  std::int64_t gates;
  std::int64_t extra;
  int directions;
};

/// The steps backwards. A chain is one direction of every so-manyth sequence.
class Unrolling {
 public:
  Unrolling(const LayerShape& layer, const RecurrentGradientInputs& in,
            const RecurrentGradients& out, const std::vector<std::int64_t>& starts)
      : layer_(layer), in_(in), out_(out), starts_(starts) {
    for (int direction = 0; direction < layer.directions(); ++direction) {
      const auto transposed = [&](const ConstTensor& stack) {
        const ConstTensor matrix = swap_first_axes(part_of(stack, direction));
        return matrix ? PackedMatrix(kTraining, {matrix}, {matrix.shape[0]}) : PackedMatrix();
      };
      matrices_[static_cast<std::size_t>(direction)] = {
          {}, transposed(in.weights.weight_hh), transposed(in.weights.weight_hr)};
    }
  }

  void run(const Context& context) {
    const int directions = layer_.directions();
    const std::int64_t batch = starts_[1];
    const double work =
        product_time(static_cast<double>(directions * starts_.back()),
                     static_cast<double>(space_.gates * layer_.outputs), DType::kFloat32);
    const int tasks = task_count(context, work);
    const std::int64_t chains =
        round_up(directions * ceil_div(batch, kLargestBackwardGroup), tasks);
    groups_ = std::min(batch, ceil_div(chains, directions));
    const std::int64_t rows = ceil_div(batch, groups_);
    const std::int64_t floats = (3 * rows + 1) * stride_;
    const Plan plan{Strategy::kSequences, tasks, scratch_size(4 * tasks * floats)};
    launch(kTraining, in_.steps.x, plan, context, [&](std::byte* scratch) {
      parallel_for(context, tasks, directions * groups_, [&](int task, std::int64_t chain) {
        float* const first = reinterpret_cast<float*>(scratch) + task * floats;
        std::fill_n(first, floats, 0.0F);
        const auto table = [&](std::int64_t index) {
          return cpu::Table{first + index * rows * stride_, stride_};
        };
        run_chain({static_cast<int>(chain / groups_), chain % groups_, table(0), table(1), table(2),
                   table(3).data});
      });
    });
  }

 private:
  struct Chain {
    int direction;
    std::int64_t group;
    cpu::Table dh;
    cpu::Table carry;
    cpu::Table unprojected;  ///< the gradient of h before its projection
    float* row;
  };

  std::int64_t rows_of(const Chain& chain, std::size_t step) const {
    return ceil_div(starts_[step + 1] - starts_[step] - chain.group, groups_);
  }

  void run_chain(const Chain& chain) const {
    const auto for_each_state = [&](const auto& h, const auto& c, const auto& body) {
      for (std::int64_t row = 0; row < rows_of(chain, 0); ++row) {
        const std::int64_t sequence = chain.group + row * groups_;
        if (h) body(Line(h, chain.direction, sequence, 0), layer_.outputs, chain.dh.row(row));
        if (c)
          body(Line(c, chain.direction, sequence, 0), layer_.order.units, chain.carry.row(row));
      }
    };
    for_each_state(in_.incoming.h, in_.incoming.c,
                   [](const Line& line, std::int64_t count, float* to) { line.read(count, to); });
    const std::size_t steps = starts_.size() - 1;
    for (std::size_t done = 0; done < steps; ++done) {
      step_back(chain, chain.direction == 0 ? steps - 1 - done : done);
    }
    for_each_state(out_.dh0, out_.dc0, [](const Line& line, std::int64_t count, float* from) {
      line.write(count, from);
    });
  }

  void step_back(const Chain& chain, std::size_t step) const {
    const std::int64_t rows = rows_of(chain, step);
    if (rows == 0) return;
    const std::int64_t first = starts_[step] + chain.group;
    const std::int64_t units = layer_.order.units;
    const std::int64_t outputs = round_up(layer_.outputs, cpu::kPanel);
    const bool projects = layer_.cell == Cell::kProjectedLstm;
    const PackedLayer::Matrices& matrices = matrices_[static_cast<std::size_t>(chain.direction)];
    const cpu::Table all{static_cast<float*>(out_.workspace.data) + first * space_.stride(),
                         groups_ * space_.stride()};
    const cpu::Table from_x = all.from(0, space_.from_x(chain.direction));
    const cpu::Table rest = all.from(0, space_.rest(chain.direction));
    const auto multiply = [&](const cpu::Table& left, const PackedMatrix& matrix,
                              std::int64_t columns, const cpu::Table& to) {
      cpu::multiply({reinterpret_cast<const std::byte*>(left.data), 4 * left.stride, rows},
                    matrix.panels(), {0, columns, to.data, to.stride});
    };
    const ConstTensor& dy = in_.incoming.y;
    for (std::int64_t row = 0; row < rows; ++row) {
      if (dy) {
        const std::int64_t index = (first + row * groups_) * dy.stride(0) +
                                   chain.direction * layer_.outputs * dy.stride(1);
        Line(dy, index * size_of(dy.dtype)).read(layer_.outputs, chain.row);
        cpu::add_floats(chain.row, outputs, chain.dh.row(row));
      }
      if (projects) std::copy_n(chain.dh.row(row), layer_.outputs, rest.row(row) + units);
    }
    if (projects)
      multiply(chain.dh, matrices.projection, round_up(units, cpu::kPanel), chain.unprojected);
    const ConstTensor tape = part_of(in_.tape, chain.direction);
    for (std::int64_t row = 0; row < rows; ++row) {
      const cpu::CellGradient cell{
          units,
          static_cast<const float*>(tape.data) + (first + row * groups_) * tape.stride(0),
          (projects ? chain.unprojected : chain.dh).row(row),
          chain.carry.row(row),
          from_x.row(row),
          space_.extra == 0 ? nullptr : rest.row(row)};
      layer_.is_lstm() ? cpu::lstm_gradient(cell) : cpu::gru_gradient(cell);
    }
    multiply(layer_.is_lstm() ? from_x : rest, matrices.hidden, outputs, chain.dh);
    for (std::int64_t row = 0; !layer_.is_lstm() && row < rows; ++row) {
      cpu::add_floats(chain.carry.row(row), outputs, chain.dh.row(row));
    }
  }

  const LayerShape& layer_;
  const RecurrentGradientInputs& in_;
  const RecurrentGradients& out_;
  const std::vector<std::int64_t>& starts_;
  BackwardSpace space_{layer_};
  std::int64_t stride_ =
      odd_lines(4 * round_up(std::max(layer_.order.units, layer_.outputs), cpu::kLongestChunk)) / 4;
  std::array<PackedLayer::Matrices, 2> matrices_;  ///< transposed
  std::int64_t groups_ = 1;
};

void multiply_gradients(const LayerShape& layer, const RecurrentGradientInputs& in,
                        const RecurrentGradients& out, const Context& context) {
  const BackwardSpace space(layer);
  const ConstTensor from_x = columns_of(out.workspace, 0, space.rest(0));
  if (out.dx) {
    const PackedMatrix matrix(kTraining, {swap_first_axes(joined(in.weights.weight_ih))},
                              {layer.inputs});
    multiply_rows(kTraining, {bytes_of(from_x), 4 * space.stride(), from_x.shape[0]}, matrix,
                  out.dx, context);
  }
  if (!out.weights.weight_ih) return;
  multiply_transposed(kTraining, from_x, in.steps.x, joined(out.weights.weight_ih),
                      joined(out.dbias_ih), context);
  for (int direction = 0; direction < layer.directions(); ++direction) {
    const std::int64_t rest = space.rest(direction);
    multiply_transposed(
        kTraining,
        columns_of(out.workspace, layer.is_lstm() ? space.from_x(direction) : rest, space.gates),
        columns_of(part_of(in.tape, direction), taped_h_column(layer), layer.outputs),
        part_of(out.weights.weight_hh, direction), part_of(out.dbias_hh, direction), context);
    if (!out.weights.weight_hr) continue;
    multiply_transposed(kTraining,
                        columns_of(out.workspace, rest + layer.order.units, layer.outputs),
                        columns_of(out.workspace, rest, layer.order.units),
                        part_of(out.weights.weight_hr, direction), {}, context);
  }
}

}  // namespace

RecurrentTraining::RecurrentTraining(const RecurrentLayer& layer) : layer_(*layer.packed_) {
  const LayerShape& shape = layer_.shape();
  if (shape.quantized() || shape.direction == Direction::kReverse ||
      shape.cell == Cell::kResetFirstGru ||
      !std::is_sorted(shape.order.source.begin(), shape.order.source.begin() + shape.order.gates)) {
    kTraining.bad_value("the layer must be in float, and of a kind that PyTorch has");
  }
}

TrainingResults<TensorType> RecurrentTraining::infer(const PackedSteps& steps) const {
  const LayerShape& layer = layer_.shape();
  const std::int64_t batch = starts_of(layer, steps)[1];
  const std::int64_t rows = steps.x.shape[0];
  const std::int64_t directions = layer.directions();
  const TensorType c{DType::kFloat32, {directions, batch, layer.order.units}};
  return {{{steps.x.dtype, {rows, directions * layer.outputs}},
           {DType::kFloat32, {directions, batch, layer.outputs}},
           layer.is_lstm() ? c : TensorType()},
          {DType::kFloat32, {directions, rows, taped_h_column(layer) + layer.outputs}}};
}

void RecurrentTraining::forward(const PackedSteps& steps, const ConstTensor& h0,
                                const ConstTensor& c0, const TrainingResults<Tensor>& out,
                                const Context& context) const {
  const LayerShape& layer = layer_.shape();
  const auto [types, tape] = infer(steps);
  const auto& [y, h, c] = out.results;
  kTraining.memory(
      {{"x", steps.x}, {"h0", h0}, {"c0", c0}},
      {{"y", y, types.y, false}, {"h", h, types.h}, {"c", c, types.c}, {"tape", out.tape, tape}},
      context);
  const std::vector<std::int64_t> starts = starts_of(layer, steps);
  const std::int64_t batch = starts[1];
  std::vector<std::int64_t> lengths(static_cast<std::size_t>(batch));
  for (std::size_t step = 1; step < starts.size(); ++step) {
    std::fill_n(lengths.begin(), starts[step] - starts[step - 1], static_cast<std::int64_t>(step));
  }
  const auto by_steps = [&]<class View>(const View& rows) {
    return View(rows.data, rows.dtype, {std::ssize(starts) - 1, batch, rows.shape[1]},
                {rows.stride(0), rows.stride(0), rows.stride(1)});
  };
  const RecurrentCall call{
      .in = {by_steps(steps.x), {lengths.data(), DType::kInt64, {batch}}, h0, c0},
      .out = {by_steps(y), h, c},
      .starts = starts.data(),
      .tapes = {by_steps(part_of(out.tape, 0)),
                by_steps(part_of(out.tape, layer.directions() - 1))}};
  infer_layer(layer, call.in, {});
  launch_recurrent(
      layer, call, "batch_sizes", [&](const PackedLayer*& packed) { packed = &layer_; }, context);
}

TensorType RecurrentTraining::backward_workspace(const PackedSteps& steps) const {
  return {DType::kFloat32, {steps.x.shape[0], BackwardSpace(layer_.shape()).stride()}};
}

void RecurrentTraining::backward(const RecurrentGradientInputs& in, const RecurrentGradients& out,
                                 const Context& context) const {
  const LayerShape& layer = layer_.shape();
  const auto [types, tape] = infer(in.steps);
  const auto is_dense = [](const ConstTensor& given, const TensorType& type) {
    return given == ConstTensor(given.data, type);
  };
  if (in.tape.dtype != tape.dtype || in.tape.shape != tape.shape || in.tape.stride(2) != 1 ||
      !is_dense(out.workspace, backward_workspace(in.steps))) {
    kTraining.bad_value(
        "the tape and the workspace must be dense, and of the types that were inferred");
  }
  kTraining.floats({"dy", in.incoming.y}, types.y.shape);
  kTraining.floats({"dh", in.incoming.h}, types.h.shape);
  kTraining.floats({"dc", in.incoming.c}, types.c.shape);
  const std::int64_t directions = layer.directions();
  const std::int64_t gates = layer.order.gates * layer.order.units;
  const auto check_weights = [&](Argument weights, bool is_needed, const Shape& shape) {
    if (is_needed) kTraining.required(weights);
    kTraining.floats(weights, is_needed ? shape : Shape());
  };
  check_weights({"weight_ih", in.weights.weight_ih}, true, {directions, gates, layer.inputs});
  check_weights({"weight_hh", in.weights.weight_hh}, true, {directions, gates, layer.outputs});
  check_weights({"weight_hr", in.weights.weight_hr}, layer.cell == Cell::kProjectedLstm,
                {directions, layer.outputs, layer.order.units});
  const FloatMode mode;
  const std::vector<std::int64_t> starts = starts_of(layer, in.steps);
  Unrolling(layer, in, out, starts).run(context);
  multiply_gradients(layer, in, out, context);
}

}  // namespace onepass
