#include "cpu/linear/linear_call.h"

#include <algorithm>

#include "cpu/rows/row_plan.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

using cpu::kPanel;

/// Rows that are quantized at a time.
constexpr std::int64_t kStagedRows = 4;
std::int64_t hidden_stride(const Projection& hidden) { return odd_lines(4 * hidden.width) / 4; }

cpu::QuantizedRow& quantized_row(const cpu::Rows& rows, std::int64_t index) {
  return *reinterpret_cast<cpu::QuantizedRow*>(const_cast<std::byte*>(rows.data) +
                                               index * rows.stride);
}

/// The width of a projection's strips. Narrow ones share out evenly, but one row runs best through
/// four panels at a time.
std::int64_t strip_width(const Projection& projection, int tasks) {
  if (tasks == 1 || projection.width >= 4 * tasks * kStripColumns) return kStripColumns;
  return projection.width >= tasks * 4 * kPanel ? 4 * kPanel : kPanel;
}

}  // namespace

LinearCall::Output::Output(const Projection& own, const Tensor& tensor, const ConstTensor& added)
    : projection(own),
      grid(tensor.shape, tensor.shape.rank() - 1),
      residual(grid.input(added)),
      result(grid.output(tensor)) {}

LinearCall::LinearCall(const QuantizedLinearInputs& in, std::optional<Projection> hidden)
    : in_(in),
      grid_(in.y.shape, in.y.shape.rank() - 1),
      y_(grid_.input(in.y)),
      scale_(grid_.scalars(in.scale)),
      hidden_(hidden) {}

void LinearCall::add_output(const Projection& projection, const Tensor& out) {
  outputs_[output_count_++].emplace(projection, out, in_.residual);
}

const LinearCall::Output& LinearCall::output(std::size_t index) const {
  return *outputs_[index];  // NOLINT(bugprone-unchecked-optional-access)
}

LinearCall::Space LinearCall::allocate_space(Arena& arena) const {
  std::int64_t copies = grid_.scratch_bytes({kStagedRows, grid_.columns()});
  std::int64_t expanded = hidden_ ? expansion_bytes(*hidden_) : 0;
  for (std::size_t index = 0; index < output_count_; ++index) {
    copies = std::max(copies, output(index).grid.scratch_bytes({height_, kStripColumns}));
    expanded = std::max(expanded, expansion_bytes(output(index).projection));
  }
  return {arena.take<float>(std::max(grid_.columns(), depth_of(output(0).projection))),
          arena.take<float>(height_ * kProductStride), arena.take<float>(height_ * kProductStride),
          arena.take<std::byte>(copies), arena.take<std::byte>(expanded)};
}

LinearCall::Space LinearCall::space_of(const Block& block, int task) const {
  Arena arena(block.spaces + task * task_bytes_);
  return allocate_space(arena);
}

void LinearCall::run(const Checker& check, const Context& context) {
  const FloatMode mode;
  const std::int64_t rows = grid_.rows();
  std::int64_t weights = hidden_ ? weights_of(*hidden_) : 0;
  for (std::size_t index = 0; index < output_count_; ++index) {
    weights += weights_of(output(index).projection);
  }
  const double work =
      product_time(static_cast<double>(rows), static_cast<double>(weights), DType::kInt8);
  const int tasks = rows == 0 ? 1 : task_count(context, work);
  // Either each task takes its own blocks through the whole call, or all share one block at a time.
  const bool own = rows >= tasks * kLeastOwnRows && weights <= cached_bytes(tasks);
  const BlockRows heights = block_rows();
  const int owners = own ? tasks : 1;
  const std::int64_t blocks = round_up(ceil_div(rows, own ? heights.own : heights.shared), owners);
  // Blocks are as even as whole tiles of the product allow.
  const std::int64_t tiles = ceil_div(rows, heights.tile);
  const auto start = [&](std::int64_t index) {
    return std::min(rows,
                    (tiles / blocks * index + tiles % blocks * index / blocks) * heights.tile);
  };
  height_ = blocks == 0 ? 0 : std::min(rows, ceil_div(tiles, blocks) * heights.tile);

  Arena counter;
  allocate_space(counter);
  task_bytes_ = counter.used();
  const std::int64_t depth = std::max(grid_.columns(), depth_of(output(0).projection));
  const std::int64_t quantized_bytes = height_ * cpu::quantized_row_bytes(depth);
  const std::int64_t block_bytes =
      quantized_bytes + (hidden_ ? height_ * hidden_stride(*hidden_) * 4 : 0);
  const Plan plan{Strategy::kNormal, tasks,
                  scratch_size(owners * block_bytes + tasks * task_bytes_)};
  launch(check, in_.y, plan, context, [&](std::byte* scratch) {
    parallel_for(context, owners, blocks, [&](int owner, std::int64_t index) {
      std::byte* const shared = scratch + owner * block_bytes;
      run_block(context, {.first = start(index),
                          .rows = start(index + 1) - start(index),
                          .quantized = shared,
                          .hidden = reinterpret_cast<float*>(shared + quantized_bytes),
                          .spaces = scratch + owners * block_bytes + owner * task_bytes_,
                          .tasks = tasks / owners});
    });
  });
}

void LinearCall::run_block(const Context& context, const Block& block) const {
  // Calls body(space, first, rows) for a few rows of the block at a time.
  const auto stage = [&](const Projection& reader, const auto& body) {
    const double work = kPerStagedElement * static_cast<double>(block.rows * depth_of(reader));
    parallel_for(context, block.tasks == 1 ? 1 : std::min(block.tasks, task_count(context, work)),
                 ceil_div(block.rows, kStagedRows), [&](int task, std::int64_t piece) {
                   const std::int64_t first = piece * kStagedRows;
                   body(space_of(block, task), first, std::min(kStagedRows, block.rows - first));
                 });
  };
  const Projection& last = output(0).projection;
  stage(hidden_.value_or(last), [&](const Space& space, std::int64_t first, std::int64_t rows) {
    stage_input(block, space, first, rows);
  });
  if (hidden_) {
    const Projection& up = *hidden_;
    const cpu::Operand hidden = cpu::float_rows(block.hidden, hidden_stride(up));
    const std::int64_t strip = strip_width(up, block.tasks);
    parallel_for(
        context, block.tasks, ceil_div(up.width, strip), [&](int task, std::int64_t piece) {
          const std::int64_t column = piece * strip;
          const std::int64_t width = std::min(strip, up.width - column);
          cpu::GateOperands operands = products(block, space_of(block, task), up, column, width);
          operands.y = hidden.column(column);
          cpu::epilogue(operands, {block.rows, width});
        });
    stage(last, [&](const Space& space, std::int64_t first, std::int64_t rows) {
      for (std::int64_t row = first; row < first + rows; ++row) {
        quantize_for(*last.activated.layer, hidden.row(row), space.row,
                     quantized_row(quantized_rows(block, space, last), row));
      }
    });
  }
  const std::int64_t strip = strip_width(last, block.tasks);
  const auto strips_of = [&](std::size_t index) {
    return ceil_div(output(index).projection.width, strip);
  };
  std::int64_t strips = 0;
  for (std::size_t index = 0; index < output_count_; ++index) strips += strips_of(index);
  parallel_for(context, block.tasks, strips, [&](int task, std::int64_t piece) {
    std::size_t index = 0;
    for (; piece >= strips_of(index); ++index) piece -= strips_of(index);
    const std::int64_t column = piece * strip;
    write_strip(block, space_of(block, task), output(index), column,
                std::min(strip, output(index).projection.width - column));
  });
}

cpu::Rows LinearCall::quantized_rows(const Block& block, const Space& space,
                                     const Projection& reader) {
  return {block.quantized, cpu::quantized_row_bytes(depth_of(reader)), block.rows, space.expanded};
}

cpu::GateOperands LinearCall::products(const Block& block, const Space& space,
                                       const Projection& projection, std::int64_t column,
                                       std::int64_t width) {
  return multiply_strip(quantized_rows(block, space, projection), projection, column, width,
                        space.activated, space.up);
}

void LinearCall::stage_input(const Block& block, const Space& space, std::int64_t first,
                             std::int64_t rows) const {
  const Projection reader = hidden_.value_or(output(0).projection);
  const cpu::Rows quantized = quantized_rows(block, space, reader);
  const std::int64_t depth = grid_.columns();
  grid_.for_each_run({block.first + first, 0, {rows, depth}}, [&](Tile& tile) {
    grid_.open(tile, tile, space.copies);
    for (std::int64_t row = 0; row < tile.extent.rows; ++row) {
      cpu::QuantizedRow& staged = quantized_row(quantized, tile.row - block.first + row);
      if (scale_ == kAbsent) {
        quantize_for(*reader.activated.layer, tile[y_].row(row), space.row, staged);
      } else {
        staged.scale = tile[scale_].scalar(row);
        std::copy_n(tile[y_].row(row).data, depth, staged.quantized());
        cpu::prepare_quantized(staged, depth);
      }
    }
  });
}

void LinearCall::write_strip(const Block& block, const Space& space, const Output& output,
                             std::int64_t column, std::int64_t width) const {
  std::optional<cpu::GateOperands> whole;
  output.grid.for_each_run({block.first, column, {block.rows, width}}, [&](Tile& tile) {
    output.grid.open(tile, tile, space.copies);
    const bool is_whole = tile.extent.rows == block.rows;
    if (!is_whole ||
        !multiply_in_place(quantized_rows(block, space, output.projection), output.projection,
                           column, width, tile[output.residual], tile[output.result])) {
      if (!whole) whole = products(block, space, output.projection, column, width);
      cpu::GateOperands operands = *whole;
      operands.gate = operands.gate.row(tile.row - block.first);
      operands.up = operands.up.row(tile.row - block.first);
      operands.residual = tile[output.residual];
      operands.y = tile[output.result];
      cpu::epilogue(operands, tile.extent);
    }
    output.grid.close(tile);
  });
}

}  // namespace onepass
