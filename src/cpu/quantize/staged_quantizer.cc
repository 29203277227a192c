#include "cpu/quantize/staged_quantizer.h"

#include <algorithm>

#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/row_scale.h"
#include "runtime/buffer.h"
#include "runtime/cpu_info.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"
#include "schema/quantize.h"

namespace onepass {
namespace {

/// Rough nanoseconds on one core.
constexpr double kPerQuantizedElement = 0.6;
constexpr double kPerQuantizedRow = 30;

QuantFormat format_of(QuantType type) { return format_of(Checker("quantize"), "dst_type", type); }

}  // namespace

StagedQuantizer::StagedQuantizer(const Shape& shape, const Options& options)
    : grid_(shape, shape.rank() - options.axes), options_(options) {}

void StagedQuantizer::add_inputs(const ConstTensor& shift,
                                 const std::array<ConstTensor, 2>& smooth) {
  shift_ = grid_.parameter(shift);
  for (std::size_t k = 0; k < 2; ++k) branches_[k].smooth = grid_.parameter(smooth[k]);
}

void StagedQuantizer::add_outputs(const std::array<DynamicQuantResults<Tensor>, 2>& branches,
                                  const std::array<Tensor, 2>& copies) {
  for (std::size_t k = 0; k < 2; ++k) {
    branches_[k].quantized = grid_.output(branches[k].y, format_of(options_.type).packed);
    branches_[k].scale = grid_.scalars(branches[k].scale);
    copies_[k] = grid_.output(copies[k]);
  }
}

void StagedQuantizer::quantize(const Tile& tile, const Branch& branch, const cpu::Operand& values,
                               const cpu::Operand& rotated) const {
  const double largest = format_of(options_.type).largest;
  cpu::RowStates::Storage storage;
  const cpu::RowStates states(storage);
  for (std::int64_t row = 0; row < tile.extent.rows; ++row) {
    const double absmax = cpu::smooth_and_rotate(
        {values.row(row), tile[shift_], tile[branch.smooth], options_.rotate}, tile.extent.columns,
        reinterpret_cast<float*>(rotated.row(row).data));
    const auto [scale, multiplier] =
        cpu::row_scale(std::max(absmax, options_.min_scale * largest), largest);
    states.set(row, {cpu::kIdentity, {multiplier, 0}, {}, true});
    tile[branch.scale].set_scalar(row, scale);
  }
  cpu::QuantOperands operands{};
  operands.x.x1 = rotated;
  operands.type = options_.type;
  operands.quantized[0] = tile[branch.quantized];
  cpu::quantize(operands, tile.extent, states);
}

void StagedQuantizer::run(const Checker& check, const TensorType& input, const Context& context,
                          Stage stage) {
  const FloatMode mode;
  const std::int64_t rows = grid_.rows();
  const std::int64_t columns = grid_.columns();
  const std::int64_t stride = odd_lines(4 * columns) / 4;
  const auto tasks = static_cast<int>(std::clamp<std::int64_t>(
      rows, 1,
      task_count(context,
                 static_cast<double>(rows) *
                     (kPerQuantizedRow + kPerQuantizedElement * static_cast<double>(columns)))));
  // The staged rows share the first-level cache with the inputs.
  const std::int64_t fitting = columns > cpu::kSliceColumns ? 1 : cache_sizes().l1 / (8 * stride);
  const std::int64_t height =
      std::clamp<std::int64_t>(std::min(fitting, ceil_div(rows, tasks)), 1, cpu::kMaxTileRows);
  // A second branch needs the values again, so the first cannot rotate them in place.
  const bool two = branches_[0].scale != kAbsent && branches_[1].scale != kAbsent;
  const std::int64_t staged_bytes = (two ? 2 : 1) * height * stride * 4;
  const std::int64_t task_bytes = staged_bytes + grid_.scratch_bytes({height, columns});

  const auto run_tile = [&](Tile& tile, std::byte* scratch) {
    grid_.open(tile, tile, scratch + staged_bytes);
    cpu::Operand values = cpu::float_rows(reinterpret_cast<float*>(scratch), stride);
    const cpu::Operand rotated = values.row(two ? height : 0);
    if (columns > 0) stage(tile, values);
    for (const Slot copy : copies_) {
      for (std::int64_t row = 0; copy != kAbsent && row < tile.extent.rows; ++row) {
        cpu::narrow(reinterpret_cast<const float*>(values.row(row).data), columns,
                    tile[copy].row(row).data, tile[copy].dtype);
      }
    }
    for (const Branch& branch : branches_) {
      if (branch.scale != kAbsent) quantize(tile, branch, values, rotated);
    }
    grid_.close(tile);
  };
  const Plan plan{height > 1 ? Strategy::kNormal : Strategy::kSingleRow, tasks,
                  scratch_size(tasks * task_bytes)};
  launch(check, input, plan, context, [&](std::byte* scratch) {
    parallel_for(context, tasks, ceil_div(rows, height), [&](int task, std::int64_t piece) {
      const std::int64_t first = piece * height;
      grid_.for_each_run({first, 0, {std::min(height, rows - first), columns}},
                         [&](Tile& tile) { run_tile(tile, scratch + task * task_bytes); });
    });
  });
}

StagedNorm::StagedNorm(RowGrid& grid, const AddLayerNormInputs& in, bool centered, double epsilon,
                       double gamma_offset)
    : x1_(grid.input(in.x1)),
      x2_(grid.input(in.x2)),
      gamma_(grid.parameter(in.gamma)),
      beta_(grid.parameter(in.beta)),
      centered_(centered),
      epsilon_(epsilon),
      gamma_offset_(static_cast<float>(gamma_offset)) {}

void StagedNorm::normalize(const Tile& tile, Slot sum, const cpu::Operand& values) const {
  normalize_staged(
      {{tile[x1_], tile[x2_], {}, tile[sum]}, {tile[gamma_], tile[beta_], gamma_offset_}, values},
      centered_, epsilon_, tile.extent);
}

void normalize_staged(const cpu::NormOperands& operands, bool centered, double epsilon,
                      cpu::Extent extent) {
  const cpu::SumOperands& x = operands.x;
  const std::int64_t columns = extent.columns;
  cpu::RowStates::Storage storage;
  const cpu::RowStates states(storage);
  if (columns <= cpu::kSliceColumns) {
    cpu::finalize_norms(x, centered, epsilon, extent, states);
  } else {
    cpu::Moments total{};
    for (std::int64_t first = 0; first < columns; first += cpu::kSliceColumns) {
      cpu::RowPartial slice{};
      cpu::measure_moments({x.x1.column(first), x.x2.column(first), {}, {}}, centered,
                           {1, std::min(cpu::kSliceColumns, columns - first)}, &slice);
      total.merge(slice.moments);
    }
    states.set(0, cpu::norm_state(total, epsilon));
  }
  cpu::normalize(operands, extent, states);
}

}  // namespace onepass
