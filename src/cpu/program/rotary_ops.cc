// The rotary embedding: an op that looks up each row's cosines and sines, and one that turns heads.

#include <algorithm>

#include "base/strided.h"
#include "cpu/program/graph.h"
#include "cpu/rotary/rotary_kernels.h"
#include "cpu/rotary/rotary_tables.h"
#include "cpu/simd/convert.h"

namespace onepass::program {
namespace {

/// Its value has a cosine for each rotated column of a head, and then a sine for each.
class AnglesOp final : public TileOp {
 public:
  AnglesOp(const Columns& y, const Rotary& step, std::string name)
      : TileOp({.outputs = {{y.value}}, .width = y.width, .per_element = kPerRotated}),
        step_(step),
        name_(std::move(name)) {}

  bool serves(const Rotary& other) const {
    return other.cos == step_.cos && other.sin == step_.sin && other.rotated == step_.rotated &&
           other.interleaved == step_.interleaved;
  }

  void check(const Batch& batch) const override {
    const Checker check(name_);
    for (const Argument& table :
         {Argument{"cos", batch.operand(step_.cos)}, Argument{"sin", batch.operand(step_.sin)}}) {
      check.rows(table);
      const Shape& shape = table.tensor.shape;
      const bool has_rank = shape.rank() == 2 || shape.rank() == 3;
      if (!has_rank || (shape.rank() == 3 && shape[0] != 1 && shape[0] != batch.sequences()) ||
          (shape[-1] != step_.rotated && shape[-1] != step_.rotated / 2)) {
        check.bad_value(table.name, " must be [", batch.sequences(), " or 1, S, ", step_.rotated,
                        " or ", step_.rotated / 2, "], got ", shape);
      }
      const bool covers =
          batch.is_packed() ? shape[-2] > batch.last_position() : shape[-2] == batch.longest();
      if (!covers && shape[-2] != 1) {
        check.bad_value(table.name, " must have a row for each position from 0 to ",
                        batch.last_position(), ", got ", shape);
      }
    }
  }

  void run(const Tile& tile) const override {
    const Batch& batch = tile.batch;
    const RotaryTables tables{batch.operand(step_.cos), batch.operand(step_.sin), step_.rotated,
                              step_.interleaved};
    batch.for_each_sequence(tile.rows, [&](std::int64_t sequence, Range rows) {
      for (std::int64_t row = rows.first; row < rows.end(); ++row) {
        const ConstTensor& positions = batch.in.positions;
        tables.read(sequence, positions ? integer_at(positions, row) : row - batch.start(sequence),
                    reinterpret_cast<float*>(tile.out[0].row(row - tile.rows.first).data));
      }
    });
  }

 private:
  Rotary step_;
  std::string name_;
};

class RotaryOp final : public TileOp {
 public:
  RotaryOp(const Columns& x, const Columns& angles, const Columns& y, const Rotary& step)
      : TileOp({.inputs = {x, angles},
                .outputs = {{y.value, 0}},
                .width = y.width,
                .unit = step.size,
                .per_element = kPerRotated}),
        step_(step) {}

  void run(const Tile& tile) const override {
    const auto [rows, size, rotated] = std::array{tile.rows.count, step_.size, step_.rotated};
    for (std::int64_t column = tile.columns.first; column < tile.columns.end(); column += size) {
      const cpu::Operand from = tile.in[0].column(column);
      const cpu::Operand to = tile.out[0].column(column);
      (step_.interleaved ? cpu::rotate_neighbours : cpu::rotate_halves)(
          from, to, {rows, rotated}, tile.in[1], tile.in[1].column(rotated));
      if (rotated < size && from.data != to.data) {
        cpu::convert_rows(from.column(rotated), to.column(rotated), {rows, size - rotated});
      }
    }
  }

 private:
  Rotary step_;
};

Columns angles_for(Builder& builder, const Rotary& step) {
  for (const auto& op : builder.ops()) {
    const auto* const angles = dynamic_cast<const AnglesOp*>(op.get());
    if (angles != nullptr && angles->serves(step)) {
      return {op->traits.outputs[0].value, 0, op->traits.width};
    }
  }
  const Columns angles = builder.value(2 * step.rotated);
  builder.emit<AnglesOp>(angles, step, builder.step());
  return angles;
}

}  // namespace

void lower(Builder& builder, const Rotary& step) {
  const Columns x = builder.read("x", step.x);
  if (step.size < 1 || x.width % step.size != 0) {
    builder.check().bad_value("size must divide the ", x.width, " columns of x, got ", step.size);
  }
  if (step.rotated < 2 || step.rotated > step.size || step.rotated % 2 != 0) {
    builder.check().bad_value("rotated must be even, and from 2 to the size ", step.size, ", got ",
                              step.rotated);
  }
  builder.operand("cos", step.cos);
  builder.operand("sin", step.sin);
  const Columns angles = angles_for(builder, step);
  const Columns y = builder.value(x.width);
  builder.emit<RotaryOp>(x, angles, y, step);
  builder.yield(y);
}

}  // namespace onepass::program
