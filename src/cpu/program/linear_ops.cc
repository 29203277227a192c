// The int8 linear layers: an op that quantizes rows, and one for each product of them.

#include <algorithm>

#include "cpu/linear/projection.h"
#include "cpu/program/graph.h"
#include "schema/linear.h"

namespace onepass::program {
namespace {

using Layer = std::shared_ptr<const PackedLinear>;

constexpr double kPerFinished = 0.05;

/// Its value holds a QuantizedRow for each row.
class QuantizeOp final : public TileOp {
 public:
  QuantizeOp(const Columns& x, const Columns& y, Layer reader)
      : TileOp({.inputs = {x},
                .outputs = {{y.value}},
                .width = x.width,
                .per_element = kPerStagedElement}),
        reader_(std::move(reader)) {}

  std::int64_t scratch_bytes(std::int64_t /*rows*/) const override { return 4 * traits.width; }

  void run(const Tile& tile) const override {
    for (std::int64_t row = 0; row < tile.rows.count; ++row) {
      quantize_for(*reader_, tile.in[0].row(row), reinterpret_cast<float*>(tile.scratch),
                   *reinterpret_cast<cpu::QuantizedRow*>(tile.out[0].row(row).data));
    }
  }

 private:
  Layer reader_;
};

/// Its inputs are quantized rows, and a residual if there is one.
class ProductOp final : public TileOp {
 public:
  ProductOp(const Traits& own, const Projection& projection, std::array<Layer, 2> layers)
      : TileOp(own), projection_(projection), layers_(std::move(layers)) {}

  std::int64_t scratch_bytes(std::int64_t rows) const override {
    return expansion_bytes(projection_) + 2 * rows * kProductStride * 4;
  }

  void run(const Tile& tile) const override {
    const cpu::Rows rows{tile.in[0].data, tile.in[0].stride, tile.rows.count, tile.scratch};
    auto* const buffer = reinterpret_cast<float*>(tile.scratch + expansion_bytes(projection_));
    const bool adds = tile.in[1].present();
    for (auto column = tile.columns.first; column < tile.columns.end(); column += kStripColumns) {
      const std::int64_t width = std::min(kStripColumns, tile.columns.end() - column);
      const cpu::Operand y = tile.out[0].column(column);
      const cpu::Operand residual = adds ? tile.in[1].column(column) : cpu::Operand{};
      if (multiply_in_place(rows, projection_, column, width, residual, y)) continue;
      cpu::GateOperands operands = multiply_strip(rows, projection_, column, width, buffer,
                                                  buffer + rows.count * kProductStride);
      operands.residual = residual;
      operands.y = y;
      cpu::epilogue(operands, {rows.count, width});
    }
  }

 private:
  Projection projection_;
  std::array<Layer, 2> layers_;  ///< what the projection points at
};

Columns quantize(Builder& builder, const Columns& x, const Layer& reader) {
  const Columns y = builder.value(cpu::quantized_row_bytes(x.width) / 4);
  builder.emit<QuantizeOp>(x, y, reader);
  return y;
}

Columns multiply(Builder& builder, const Columns& quantized, const Projection& projection,
                 const std::array<Layer, 2>& layers, const std::optional<Columns>& residual) {
  Op::Traits traits{.kind = Op::Kind::kProduct,
                    .inputs = {quantized},
                    .width = projection.width,
                    .unit = cpu::kPanel,
                    .per_element = kPerFinished,
                    .weights = weights_of(projection)};
  if (residual) traits.inputs.push_back(builder.read("residual", *residual, projection.width));
  const Columns y = builder.value(projection.width);
  traits.outputs = {{y.value, residual ? std::optional<std::size_t>(1) : std::nullopt}};
  builder.emit<ProductOp>(traits, projection, layers);
  return y;
}

}  // namespace

void lower(Builder& builder, const Linear& step) {
  const Checker& check = builder.check();
  const std::size_t count = step.layers.size();
  if (count < 1 || count > QuantizedLinearGroup::kMaxLayers) {
    check.bad_value("there must be from 1 to ", QuantizedLinearGroup::kMaxLayers, " layers, got ",
                    count);
  }
  if (count > 1 && (step.activation != Activation::kNone || step.half || step.residual)) {
    check.bad_value("only a single layer may have an activation, a half or a residual, got ", count,
                    " layers");
  }
  const Layer& first = PackedLinear::of(step.layers[0]);
  activated_width(check, first->shape()[0], step.activation, step.half);
  const Columns quantized = quantize(builder, builder.read("x", step.x, first->shape()[1]), first);
  std::vector<Columns> results;
  for (const QuantizedLinear& each : step.layers) {
    const Layer& layer = PackedLinear::of(each);
    check_read_alike(check, *first, *layer);
    results.push_back(multiply(builder, quantized,
                               projection_of(*layer, step.activation, step.half), {layer},
                               step.residual));
  }
  for (const Columns& result : results) builder.yield(result);
}

void lower(Builder& builder, const Mlp& step) {
  const Layer& up = PackedLinear::of(step.up);
  const Layer& down = PackedLinear::of(step.down);
  const auto* const half = std::get_if<std::optional<Gate>>(&step.gate);
  const Layer gate = half != nullptr ? nullptr : PackedLinear::of(std::get<1>(step.gate));
  const Projection hidden =
      hidden_projection(builder.check(), gate.get(), *up, *down, step.activation,
                        half != nullptr ? *half : std::nullopt);
  const Columns x = quantize(builder, builder.read("x", step.x, up->shape()[1]), up);
  const Columns inner = quantize(builder, multiply(builder, x, hidden, {gate, up}, {}), down);
  builder.yield(multiply(builder, inner, projection_of(*down), {down}, step.residual));
}

}  // namespace onepass::program
