// Takes one direction of a group of sequences from its first step to its last. The sequences are
// sorted longest first, so those still running at a step are always the first rows.

#include <algorithm>

#include "cpu/recurrent/recurrent_call.h"
#include "cpu/simd/line.h"

namespace onepass {
namespace {

using cpu::kUnitBlock;
using cpu::Table;
using cpu::Update;

struct UnitRange {
  std::int64_t first;
  std::int64_t last;
};

/// One step of the sequences that are still running.
struct Step {
  std::int64_t index;
  std::int64_t rows;
  std::int64_t block_row;  ///< where its rows start in the block of inputs
};

class Chain {
 public:
  Chain(const PackedLayer& layer, const RecurrentCall& call, const RecurrentPlan& plan,
        const ChainSpace& space, int direction, std::span<const Sequence> sequences)
      : layer_(layer.shape()),
        matrices_(layer.matrices(direction)),
        call_(call),
        plan_(plan),
        space_(space),
        direction_(direction),
        sequences_(sequences),
        backwards_(direction == 1 || layer_.direction == Direction::kReverse) {}

  void run(Member& member) const {
    member.phase([&](int slice) { load_states(slice); });
    const std::int64_t steps = sequences_.front().length;
    for (std::int64_t first = 0, last = 0; first < steps && member.active(); first = last) {
      std::int64_t rows = 0;
      while (last < steps && rows + running(last) <= plan_.block_rows) rows += running(last++);
      member.phase([&](int slice) { stage_inputs(slice, {first, last}, rows); });
      for (Step step{first, 0, 0}; step.index < last; ++step.index, step.block_row += step.rows) {
        step.rows = running(step.index);
        member.phase([&](int slice) {
          if (step.block_row == 0) multiply_inputs(slice, rows);
          begin_step(slice, step);
        });
        if (layer_.has_two_products()) member.phase([&](int slice) { end_step(slice, step); });
      }
    }
    member.phase([&](int slice) { finish(slice); });
  }

 private:
  const Sequence& sequence(std::int64_t row) const {
    return sequences_[static_cast<std::size_t>(row)];
  }

  std::int64_t running(std::int64_t step) const {
    const auto runs = [&](const Sequence& sequence) { return sequence.length > step; };
    return std::ranges::partition_point(sequences_, runs) - sequences_.begin();
  }

  /// A row of x, y or a gate, from a column on.
  Line line(const ConstTensor& tensor, std::int64_t step, std::int64_t row,
            std::int64_t column) const {
    const auto [index, length] = sequence(row);
    const std::int64_t time = backwards_ ? length - 1 - step : step;
    return {tensor, call_.starts == nullptr ? time : call_.starts[time], index, column};
  }

  /// A slice's share of `count`, in multiples of `grain`.
  UnitRange share(int slice, std::int64_t count, std::int64_t grain) const {
    const int slices = plan_.teams.slices;
    if (slices == 1) return {0, count};
    const std::int64_t grains = ceil_div(count, grain);
    return {std::min(count, grains * slice / slices * grain),
            std::min(count, grains * (slice + 1) / slices * grain)};
  }

  const Table& h_before(std::int64_t step) const {
    return space_.h[static_cast<std::size_t>(step % 2)];
  }

  void load_states(int slice) const {
    const auto [first, last] = share(slice, std::ssize(sequences_), 1);
    for (std::int64_t row = first; row < last; ++row) {
      const auto load = [&](const ConstTensor& given, std::int64_t count, float* to) {
        if (given) {
          Line(given, direction_, sequence(row).index, 0).read(count, to);
        } else {
          std::fill_n(to, count, 0.0F);
        }
      };
      load(call_.in.h0, layer_.outputs, h_before(0).row(row));
      if (layer_.is_lstm()) load(call_.in.c0, layer_.order.units, space_.cell.row(row));
    }
  }

  /// Gathers the rows of x for a block of steps, leaving out all padding.
  void stage_inputs(int slice, UnitRange steps, std::int64_t rows) const {
    const auto [first, last] = share(slice, rows, 1);
    float* const floats = space_.own(slice).row;
    std::int64_t staged = 0;
    for (std::int64_t step = steps.first; step < steps.last; ++step) {
      for (std::int64_t row = 0, count = running(step); row < count; ++row, ++staged) {
        if (staged < first || staged >= last) continue;
        std::byte* to = space_.x + staged * space_.x_stride;
        const Line from = line(call_.in.x, step, row, 0);
        if (layer_.quantized()) {
          from.read(layer_.inputs, floats);
          cpu::quantize_row(floats, layer_.inputs, *reinterpret_cast<cpu::QuantizedRow*>(to));
        } else {
          from.read(layer_.inputs, reinterpret_cast<float*>(to));
        }
      }
    }
  }

  void multiply_inputs(int slice, std::int64_t rows) const {
    const auto [first, last] = share(slice, layer_.order.units, kUnitBlock);
    const int gates = layer_.order.gates;
    cpu::multiply({space_.x, space_.x_stride, rows}, matrices_.input.panels(),
                  {gates * first, gates * round_up(last, cpu::kPanel),
                   space_.from_x.data + gates * first, space_.from_x.stride});
  }

  /// Rows of state as the left side of a product. In int8 every slice quantizes its own copy.
  cpu::Rows left_side(const Table& table, std::int64_t rows, std::int64_t depth,
                      std::byte* quantized) const {
    if (!layer_.quantized()) {
      return {reinterpret_cast<const std::byte*>(table.data), 4 * table.stride, rows};
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      cpu::quantize_row(
          table.row(row), depth,
          *reinterpret_cast<cpu::QuantizedRow*>(quantized + row * space_.quantized_stride));
    }
    return {quantized, space_.quantized_stride, rows};
  }

  /// For each of a slice's blocks of units: the product for some gates, and at once the update.
  void update(int slice, const Step& step, const Table& source, UnitRange gates, Update kind,
              const Table& result) const {
    const ChainSpace::Own own = space_.own(slice);
    const cpu::Rows left = left_side(source, step.rows, layer_.outputs, own.quantized);
    const auto [first, last] = share(slice, layer_.order.units, kUnitBlock);
    const std::int64_t blocks = ceil_div(last - first, kUnitBlock);
    for (std::int64_t block = 0; block < blocks; ++block) {
      // To and fro, so that each step starts with the weights that are still in the cache.
      const std::int64_t unit =
          first + kUnitBlock * (step.index % 2 == 0 ? block : blocks - 1 - block);
      const std::int64_t width = ColumnOrder(layer_.order).block_width(unit);
      const std::int64_t column = layer_.order.gates * unit;
      cpu::multiply(left, matrices_.hidden.panels(),
                    {column + gates.first * width, column + gates.last * width,
                     own.from_h.data + gates.first * width, own.from_h.stride});
      if (tape_ && layer_.is_lstm()) {
        write_tape(step, space_.cell.from(0, unit), 4 * layer_.order.units + unit,
                   units_from(unit));
      }
      // An LSTM does not read `previous`, which a projection makes narrower than the units.
      cpu::update_cells(kind,
                        {step.rows, width, space_.from_x.from(step.block_row, column), own.from_h,
                         h_before(step.index).from(0, layer_.is_lstm() ? 0 : unit),
                         space_.cell.from(0, unit), result.from(0, unit), own.gates});
      if (call_.keeps_gates()) write_gates(step, own.gates, unit);
    }
  }

  void begin_step(int slice, const Step& step) const {
    const Table& h = h_before(step.index);
    const Table& result = layer_.has_two_products() ? space_.middle : h_before(step.index + 1);
    if (layer_.is_lstm()) {
      update(slice, step, h, {0, 4}, call_.keeps_gates() ? Update::kLstmAndGates : Update::kLstm,
             result);
    } else if (layer_.cell == Cell::kGru) {
      update(slice, step, h, {0, 3}, tape_ ? Update::kGruAndGates : Update::kGru, result);
    } else {
      update(slice, step, h, {0, 2}, Update::kGruReset, result);
    }
    if (!layer_.has_two_products()) write_y(slice, step);
  }

  void end_step(int slice, const Step& step) const {
    const Table& result = h_before(step.index + 1);
    const auto [first, last] = share(slice, layer_.outputs, kUnitBlock);
    if (first == last) return;
    if (layer_.cell == Cell::kResetFirstGru) {
      update(slice, step, space_.middle, {2, 3}, Update::kGruCandidate, result);
    } else {
      cpu::multiply(
          left_side(space_.middle, step.rows, layer_.order.units, space_.own(slice).quantized),
          matrices_.projection.panels(),
          {first, round_up(last, cpu::kPanel), result.data + first, result.stride});
    }
    write_y(slice, step);
  }

  void write_y(int slice, const Step& step) const {
    const auto [first, last] = share(slice, layer_.outputs, kUnitBlock);
    for (std::int64_t row = 0; row < step.rows; ++row) {
      line(call_.out.y, step.index, row, direction_ * layer_.outputs + first)
          .write(last - first, h_before(step.index + 1).row(row) + first);
    }
    if (tape_) {
      write_tape(step, h_before(step.index).from(0, first), taped_h_column(layer_) + first,
                 last - first);
    }
  }

  std::int64_t units_from(std::int64_t unit) const {
    return std::min(kUnitBlock, layer_.order.units - unit);
  }

  void write_tape(const Step& step, const Table& from, std::int64_t column,
                  std::int64_t count) const {
    for (std::int64_t row = 0; row < step.rows; ++row) {
      line(tape_, step.index, row, column).write(count, from.row(row));
    }
  }

  void write_gates(const Step& step, const Table& gates, std::int64_t unit) const {
    const std::int64_t count = units_from(unit);
    for (std::int64_t gate = 0; tape_ && gate < 4; ++gate) {
      write_tape(step, gates.from(0, gate * kUnitBlock), gate * layer_.order.units + unit, count);
    }
    for (std::int64_t row = 0; call_.gates[0] && row < step.rows; ++row) {
      const float* values = gates.row(row);
      for (const Tensor& gate : call_.gates) {
        line(gate, step.index, row, unit).write(count, values);
        values += kUnitBlock;
      }
    }
  }

  /// Writes the final states, and zeros past each length.
  void finish(int slice) const {
    const auto [first, last] = share(slice, std::ssize(sequences_), 1);
    const std::int64_t units = layer_.order.units;
    for (std::int64_t row = first; row < last; ++row) {
      const auto [index, length] = sequence(row);
      Line(call_.out.h, direction_, index, 0).write(layer_.outputs, h_before(length).row(row));
      if (call_.out.c) Line(call_.out.c, direction_, index, 0).write(units, space_.cell.row(row));
      for (std::int64_t time = length; call_.starts == nullptr && time < call_.in.x.shape[0];
           ++time) {
        Line(call_.out.y, time, index, direction_ * layer_.outputs).clear(layer_.outputs);
        for (const Tensor& gate : call_.gates) {
          if (gate) Line(gate, time, index, 0).clear(units);
        }
      }
    }
  }

  const LayerShape& layer_;
  const PackedLayer::Matrices& matrices_;
  const RecurrentCall& call_;
  const RecurrentPlan& plan_;
  const ChainSpace& space_;
  int direction_;
  std::span<const Sequence> sequences_;
  bool backwards_;
  const Tensor& tape_ = call_.tapes[static_cast<std::size_t>(direction_)];
};

}  // namespace

void run_chain(const PackedLayer& layer, const RecurrentCall& call, const RecurrentPlan& plan,
               const ChainSpace& space, int direction, std::span<const Sequence> sequences,
               Member& member) {
  Chain(layer, call, plan, space, direction, sequences).run(member);
}

}  // namespace onepass
