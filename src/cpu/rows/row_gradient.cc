#include "cpu/rows/row_gradient.h"

#include <algorithm>
#include <utility>

#include "cpu/simd/convert.h"
#include "cpu/simd/line.h"
#include "runtime/buffer.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

/// A block of rows has its own partial sums. These limit how many blocks there are, and their size.
constexpr std::int64_t kMostBlocks = 64;
constexpr std::int64_t kFewestBlocks = 4;
constexpr std::int64_t kPartialFloats = 1 << 18;
/// Rows that are summed one after another, before their sum joins the block's.
constexpr std::int64_t kRunRows = 64;
constexpr std::int64_t kTileElements = 4096;
/// Nanoseconds on one core.
constexpr double kPerRowElement = 0.6;

}  // namespace

template <class Body>
void RowGradient::for_each_line(const ConstTensor& row, const Body& body) const {
  Axes axes;
  axes.append(row, shape_, axis_, shape_.rank());
  const std::int64_t stride = axes.run() == 1 ? 1 : axes.inner_stride() / size_of(row.dtype);
  const ConstTensor flat(row.data, row.dtype, {axes.run()}, {stride});
  for (std::int64_t first = 0; first < grid_.columns(); first += axes.run()) {
    body(Line(flat, axes.offset(first)), first, axes.run());
  }
}

void RowGradient::run(const Checker& check, const std::array<ConstTensor, kMostRows>& parameters,
                      const std::array<Tensor, kMostRows>& sums, const Context& context) const {
  const FloatMode mode;
  const std::int64_t rows = grid_.rows();
  const std::int64_t columns = grid_.columns();
  const std::int64_t stride = odd_lines(4 * round_up(columns, cpu::kLongestChunk)) / 4;
  const std::int64_t most = std::clamp(kPartialFloats / stride, kFewestBlocks, kMostBlocks);
  const std::int64_t height =
      std::max(ceil_div(rows, most), std::clamp<std::int64_t>(rows / 8, 4, kRunRows));
  const std::int64_t blocks = std::max<std::int64_t>(ceil_div(rows, height), 1);
  const std::int64_t tile_rows = std::clamp<std::int64_t>(kTileElements / stride, 1, kRunRows);
  const double work = kPerRowElement * static_cast<double>(rows) * static_cast<double>(columns);
  const auto tasks = static_cast<int>(std::min<std::int64_t>(task_count(context, work), blocks));
  const std::int64_t sum_floats =
      stride * std::ranges::count_if(sums, [](const Tensor& sum) { return bool{sum}; });
  const std::int64_t copies = grid_.scratch_bytes({tile_rows, columns});
  const std::int64_t task_bytes = 4 * (stride + sum_floats) + copies;
  const auto tables_at = [&](float* first, const auto& tensors) {
    Tables tables{};
    for (std::size_t i = 0; i < kMostRows; ++i) {
      if (tensors[i]) tables[i] = std::exchange(first, first + stride);
    }
    return tables;
  };
  const std::int64_t shared_floats = std::int64_t{kMostRows} * stride + blocks * sum_floats;
  const Plan plan{Strategy::kNormal, tasks, scratch_size(4 * shared_floats + tasks * task_bytes)};
  launch(check, {DType::kFloat32, shape_}, plan, context, [&](std::byte* scratch) {
    Arena arena(scratch);
    const Tables staged =
        tables_at(arena.take<float>(std::int64_t{kMostRows} * stride), parameters);
    auto* const partials = arena.take<float>(blocks * sum_floats);
    auto* const spaces = arena.take<std::byte>(tasks * task_bytes);
    for (std::size_t i = 0; i < kMostRows; ++i) {
      if (!parameters[i]) continue;
      std::fill(staged[i] + columns, staged[i] + stride, 0.0F);
      for_each_line(parameters[i], [&](const Line& line, std::int64_t first, std::int64_t count) {
        line.read(count, staged[i] + first);
      });
    }
    parallel_for(context, tasks, blocks, [&](int task, std::int64_t block) {
      Arena own(spaces + task * task_bytes);
      auto* const row = own.take<float>(stride);
      auto* const run = own.take<float>(sum_floats);
      auto* const buffer = own.take<std::byte>(copies);
      float* const partial = partials + block * sum_floats;
      std::fill_n(partial, sum_floats, 0.0F);
      const std::int64_t end = columns == 0 ? 0 : std::min(rows, (block + 1) * height);
      for (std::int64_t start = block * height; start < end; start += kRunRows) {
        const bool is_first = start == block * height;
        if (!is_first) std::fill_n(run, sum_floats, 0.0F);
        const Tables to = tables_at(is_first ? partial : run, sums);
        const std::int64_t last = std::min(end, start + kRunRows);
        for (std::int64_t first = start; first < last; first += tile_rows) {
          grid_.for_each_run({first, 0, {std::min(tile_rows, last - first), columns}},
                             [&](Tile& tile) {
                               Window next = tile;
                               next.row = std::min(tile.row + tile.extent.rows, rows - 1);
                               grid_.open(tile, next, buffer);
                               compute(tile, staged, to, row);
                               grid_.close(tile);
                             });
        }
        if (!is_first) cpu::add_floats(run, sum_floats, partial);
      }
    });
    for (std::int64_t block = 1; block < blocks; ++block) {
      cpu::add_floats(partials + block * sum_floats, sum_floats, partials);
    }
    const Tables totals = tables_at(partials, sums);
    for (std::size_t i = 0; i < kMostRows; ++i) {
      if (!sums[i]) continue;
      for_each_line(sums[i], [&](const Line& line, std::int64_t first, std::int64_t count) {
        line.write(count, totals[i] + first);
      });
    }
  });
}

}  // namespace onepass
