// The norms, and the steps that work element by element.

#include <algorithm>

#include "cpu/activation/gate_kernels.h"
#include "cpu/program/graph.h"
#include "cpu/quantize/staged_quantizer.h"
#include "schema/activation.h"

namespace onepass::program {
namespace {

constexpr double kPerAdded = 0.1;
constexpr double kPerActivated = 0.25;
constexpr double kPerNormalized = 0.16;

Op::Traits elementwise(std::vector<Columns> inputs, const Columns& y, double per_element) {
  return {.inputs = std::move(inputs),
          .outputs = {{y.value, 0}},
          .width = y.width,
          .unit = 1,
          .per_element = per_element};
}

class AddOp final : public TileOp {
 public:
  AddOp(const Columns& x, const Columns& other, const Columns& y)
      : TileOp(elementwise({x, other}, y, kPerAdded)) {}

  void run(const Tile& tile) const override {
    cpu::GateOperands operands{};
    operands.gate = tile.in[0].column(tile.columns.first);
    operands.residual = tile.in[1].column(tile.columns.first);
    operands.y = tile.out[0].column(tile.columns.first);
    cpu::epilogue(operands, tile.extent());
  }
};

/// activation(x), times a second input or a vector if there is one.
class GateOp final : public TileOp {
 public:
  GateOp(const std::vector<Columns>& inputs, const Columns& y, Activation activation,
         std::optional<std::size_t> vector)
      : TileOp(elementwise(inputs, y, vector ? kPerAdded : kPerActivated)),
        activation_(activation),
        vector_(vector) {}

  void run(const Tile& tile) const override {
    cpu::GateOperands operands{};
    operands.gate = tile.in[0].column(tile.columns.first);
    const cpu::Operand up = vector_ ? tile.vector(vector_) : tile.in[1];
    if (up.present()) operands.up = up.column(tile.columns.first);
    operands.activation = activation_;
    operands.y = tile.out[0].column(tile.columns.first);
    cpu::epilogue(operands, tile.extent());
  }

 private:
  Activation activation_;
  std::optional<std::size_t> vector_;
};

/// With two inputs it normalizes their sum, which is then its second output.
class NormOp final : public TileOp {
 public:
  NormOp(const Traits& own, const Norm& step, std::optional<std::size_t> gamma,
         std::optional<std::size_t> beta)
      : TileOp(own), step_(step), gamma_(gamma), beta_(beta) {}

  void run(const Tile& tile) const override {
    const std::int64_t size = step_.size;
    const std::int64_t height = size > cpu::kSliceColumns ? 1 : cpu::kMaxTileRows;
    for (std::int64_t column = tile.columns.first; column < tile.columns.end(); column += size) {
      const auto own = [&](std::optional<std::size_t> index) {
        cpu::Operand vector = tile.vector(index).row(column / size);
        vector.stride = 0;
        return vector;
      };
      for (std::int64_t row = 0; row < tile.rows.count; row += height) {
        const auto at = [&](const cpu::Operand& rows) {
          return rows.present() ? rows.row(row).column(column) : rows;
        };
        normalize_staged({{at(tile.in[0]), at(tile.in[1]), {}, at(tile.out[1])},
                          {own(gamma_), own(beta_), static_cast<float>(step_.gamma_offset)},
                          at(tile.out[0])},
                         !step_.is_rms, step_.epsilon,
                         {std::min(height, tile.rows.count - row), size});
      }
    }
  }

 private:
  Norm step_;
  std::optional<std::size_t> gamma_;
  std::optional<std::size_t> beta_;
};

}  // namespace

void lower(Builder& builder, const Norm& step) {
  const Columns x = builder.read("x", step.x);
  if (step.size < 1 || x.width % step.size != 0) {
    builder.check().bad_value("size must divide the ", x.width, " columns of x, got ", step.size);
  }
  builder.check().epsilon(step.epsilon);
  builder.check().finite("gamma_offset", step.gamma_offset);
  const auto vector = [&](std::string_view name, std::optional<int> index) {
    return index ? std::optional(builder.vector(name, index, {x.width / step.size, step.size}))
                 : std::nullopt;
  };
  const auto gamma = vector("gamma", step.gamma);
  // LayerNorm's quick kernel wants a beta, and adding -0 changes nothing.
  const auto beta = step.beta || step.is_rms ? vector("beta", step.beta)
                                             : builder.vector("beta", {}, {1, step.size}, -0.0F);
  const Columns y = builder.value(x.width);
  builder.yield(y);

  Op::Traits traits = elementwise({x}, y, kPerNormalized);
  traits.unit = step.size;
  const auto add = std::ranges::find_if(builder.ops(), [&](const auto& op) {
    return dynamic_cast<const AddOp*>(op.get()) != nullptr &&
           op->traits.outputs[0].value == x.value && op->traits.width == step.size;
  });
  if (add == builder.ops().end()) return builder.emit<NormOp>(traits, step, gamma, beta);
  traits.inputs = (*add)->traits.inputs;
  traits.outputs = {{y.value, 1}, {x.value, 0, true}};
  traits.unit = 0;
  traits.per_element += kPerAdded;
  *add = std::make_unique<const NormOp>(traits, step, gamma, beta);
}

void lower(Builder& builder, const Activate& step) {
  std::vector inputs{builder.read("x", step.x)};
  if (step.up) inputs.push_back(builder.read("up", *step.up, step.x.width));
  check_activation(builder.check(), step.activation);
  const Columns y = builder.value(step.x.width);
  builder.emit<GateOp>(inputs, y, step.activation, std::nullopt);
  builder.yield(y);
}

void lower(Builder& builder, const Add& step) {
  const Columns x = builder.read("x", step.x);
  const Columns other = builder.read("other", step.other, x.width);
  const Columns y = builder.value(x.width);
  builder.emit<AddOp>(x, other, y);
  builder.yield(y);
}

void lower(Builder& builder, const Scale& step) {
  const Columns x = builder.read("x", step.x);
  builder.check().finite("factor", step.factor);
  const std::size_t vector =
      builder.vector("vector", step.vector, {1, x.width}, static_cast<float>(step.factor));
  const Columns y = builder.value(x.width);
  builder.emit<GateOp>(std::vector{x}, y, Activation::kNone, vector);
  builder.yield(y);
}

}  // namespace onepass::program
