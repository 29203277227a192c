// How a recurrent call is shared among tasks, and the scratch that takes.

#include <algorithm>

#include "cpu/recurrent/recurrent_call.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

using cpu::kUnitBlock;

/// Enough sequences to repay streaming the weights, few enough that their states stay in cache.
constexpr std::int64_t kLargestGroup = 64;
/// A block of inputs has enough rows to repay streaming their weights.
constexpr std::int64_t kBlockRows = 128;
constexpr std::int64_t kBlockSteps = 64;

// In nanoseconds.
constexpr double kPerUnit = 1.5;    // the gates of one hidden unit
constexpr double kPerPhase = 1200;  // handing a step's results to the other members of a team
constexpr double kPerTask = 2000;   // waking another thread

/// The time of one of `slices` tasks on a chain of so many rows in all, over so many steps.
double chain_time(const LayerShape& layer, double rows, double steps, int slices) {
  const std::int64_t blocks = ceil_div(layer.order.units, kUnitBlock);
  const double share = static_cast<double>(ceil_div(blocks, slices)) / static_cast<double>(blocks);
  const double columns = share * static_cast<double>(ColumnOrder(layer.order).columns());
  const double units = share * static_cast<double>(layer.order.units);
  const double recurrent = (columns + (layer.cell == Cell::kProjectedLstm ? units : 0)) *
                           static_cast<double>(layer.outputs);
  const double phases = slices == 1 ? 0 : 3 + steps * (layer.has_two_products() ? 2 : 1);
  return product_time(rows, columns * static_cast<double>(layer.inputs), layer.input_type) +
         steps * product_time(rows / steps, recurrent, layer.hidden_type) +
         rows * units * kPerUnit + phases * kPerPhase;
}

std::int64_t padded_floats(std::int64_t count) { return odd_lines(4 * (count + kUnitBlock)) / 4; }

cpu::Table take_table(Arena& arena, std::int64_t rows, std::int64_t columns) {
  return {arena.take<float>(rows * padded_floats(columns)), padded_floats(columns)};
}

}  // namespace

RecurrentPlan plan_recurrent(const LayerShape& layer, const Shape& x, std::int64_t total,
                             std::int64_t longest, const Context& context) {
  const std::int64_t batch = std::max<std::int64_t>(x[1], 1);
  const int directions = layer.directions();
  const std::int64_t fewest = ceil_div(batch, kLargestGroup);
  const auto time_of = [&](std::int64_t groups, int slices) {
    return chain_time(layer, static_cast<double>(total) / static_cast<double>(groups),
                      static_cast<double>(std::max<std::int64_t>(longest, 1)), slices);
  };
  const double work = time_of(fewest, 1) * static_cast<double>(directions * fewest);
  const int threads = task_count(context, work);

  RecurrentPlan plan{{directions * fewest, 1, 1}, fewest, 0, 0};
  double best = work;
  const auto consider = [&](std::int64_t groups, int slices) {
    const std::int64_t chains = directions * groups;
    const auto count = static_cast<int>(std::min<std::int64_t>(chains, threads / slices));
    const double time =
        static_cast<double>(ceil_div(chains, count)) * time_of(groups, slices) + kPerTask;
    if (time >= best) return;
    best = time;
    plan.teams = {chains, count, slices};
    plan.groups = groups;
  };
  if (threads > 1) {
    consider(fewest, 1);
    consider(std::min(batch, round_up(directions * fewest, threads) / directions), 1);
  }
  const std::int64_t most_slices =
      std::min(ceil_div(layer.order.units, kUnitBlock), threads / (directions * fewest));
  for (int slices = 2; slices <= most_slices; ++slices) {
    consider(std::min<std::int64_t>(batch, threads / slices / directions), slices);
  }
  plan.group_size = ceil_div(batch, plan.groups);
  plan.block_rows = std::min(kBlockRows, std::min(x[0], kBlockSteps) * plan.group_size);
  return plan;
}

ChainSpace::ChainSpace(const LayerShape& layer, const RecurrentPlan& plan, bool keeps_gates,
                       Arena& arena)
    : x_stride(layer.quantized() ? cpu::quantized_row_bytes(layer.inputs)
                                 : odd_lines(4 * layer.inputs)),
      quantized_stride(layer.quantized()
                           ? cpu::quantized_row_bytes(std::max(layer.order.units, layer.outputs))
                           : 0),
      rows_(plan.group_size),
      gate_floats_(keeps_gates ? 5 * kUnitBlock : 0),
      row_floats_(layer.quantized() ? layer.inputs : 0) {
  x = arena.take<std::byte>(plan.block_rows * x_stride);
  from_x = take_table(arena, plan.block_rows, ColumnOrder(layer.order).columns());
  for (cpu::Table& table : h) table = take_table(arena, rows_, layer.outputs);
  cell = take_table(arena, rows_, layer.order.units);
  middle = take_table(arena, layer.has_two_products() ? rows_ : 0, layer.order.units);
  Arena counter;
  allocate_own(counter);
  own_bytes_ = counter.used();
  own_ = arena.take<std::byte>(plan.teams.slices * own_bytes_);
}

ChainSpace::Own ChainSpace::allocate_own(Arena& arena) const {
  return {take_table(arena, rows_, 4 * kUnitBlock),
          take_table(arena, gate_floats_ == 0 ? 0 : rows_, gate_floats_),
          arena.take<float>(row_floats_), arena.take<std::byte>(rows_ * quantized_stride)};
}

ChainSpace::Own ChainSpace::own(int slice) const {
  Arena arena(own_ + slice * own_bytes_);
  return allocate_own(arena);
}

}  // namespace onepass
