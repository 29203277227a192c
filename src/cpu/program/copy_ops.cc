// The ops that only move rows: from an input, to a result, and between values.

#include "cpu/program/graph.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/line.h"

namespace onepass::program {
namespace {

constexpr double kPerCopied = 0.08;

/// Calls move(line, extent, distance, floats, stride) for each part of a tile that has one stride
/// in `tensor`, unless the value lies in the tensor.
template <class Move>
void move_rows(const Tile& tile, const ConstTensor& tensor, const cpu::Operand& value,
               const Move& move) {
  const std::int64_t size = size_of(tensor.dtype);
  const std::int64_t length = tensor.shape[-2];
  for (std::int64_t row = tile.rows.first; row < tile.rows.end();) {
    const std::int64_t count = std::min(tile.rows.end() - row, length - row % length);
    const std::int64_t offset =
        size * (row / length * tensor.stride(0) + row % length * tensor.stride(-2) +
                tile.columns.first * tensor.stride(-1));
    std::byte* const floats = value.row(row - tile.rows.first).column(tile.columns.first).data;
    if (floats == bytes_of(tensor) + offset) return;
    move(Line(tensor, offset), cpu::Extent{count, tile.columns.count}, size * tensor.stride(-2),
         reinterpret_cast<float*>(floats), value.stride / 4);
    row += count;
  }
}

class LoadOp final : public TileOp {
 public:
  LoadOp(const Columns& y, std::size_t input)
      : TileOp({.outputs = {{y.value}}, .width = y.width, .per_element = kPerCopied}),
        input_(input) {}

  void run(const Tile& tile) const override {
    move_rows(tile, tile.batch.in.rows[input_], tile.out[0],
              [](const Line& line, auto... rest) { line.read(rest...); });
  }

 private:
  std::size_t input_;
};

class StoreOp final : public TileOp {
 public:
  StoreOp(const Columns& x, std::size_t result)
      : TileOp({.inputs = {x}, .width = x.width, .unit = 1, .per_element = kPerCopied}),
        result_(result) {}

  void run(const Tile& tile) const override {
    move_rows(tile, tile.batch.out[result_], tile.in[0],
              [](const Line& line, auto... rest) { line.write(rest...); });
  }

 private:
  std::size_t result_;
};

class GatherOp final : public TileOp {
 public:
  GatherOp(const Columns& x, const Columns& y, const Gather& step)
      : TileOp(
            {.inputs = {x}, .outputs = {{y.value}}, .width = y.width, .per_element = kPerCopied}),
        size_(step.size),
        stride_(step.stride) {}

  void run(const Tile& tile) const override {
    for (std::int64_t row = 0; row < tile.rows.count; ++row) {
      cpu::Operand from = tile.in[0].row(row);
      cpu::Operand to = tile.out[0].row(row);
      from.stride = 4 * stride_;
      to.stride = 4 * size_;
      cpu::convert_rows(from, to, {traits.width / size_, size_});
    }
  }

 private:
  std::int64_t size_;
  std::int64_t stride_;
};

}  // namespace

void emit_load(Builder& builder, const Columns& value, std::size_t input) {
  builder.emit<LoadOp>(value, input);
}

void emit_store(Builder& builder, const Columns& value, std::size_t result) {
  builder.emit<StoreOp>(value, result);
}

void lower(Builder& builder, const Gather& step) {
  const Columns x = builder.read("x", step.x);
  if (step.size < 1 || step.size > std::min(step.stride, x.width) ||
      (x.width - step.size) % step.stride != 0) {
    builder.check().bad_value("the ", x.width, " columns of x must end with a run of `size` in ",
                              "`stride`, got ", step.size, " in ", step.stride);
  }
  const Columns y = builder.value(((x.width - step.size) / step.stride + 1) * step.size);
  builder.emit<GatherOp>(x, y, Gather{x, step.size, std::min(step.stride, x.width)});
  builder.yield(y);
}

}  // namespace onepass::program
