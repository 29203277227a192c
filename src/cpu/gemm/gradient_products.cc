#include "cpu/gemm/gradient_products.h"

#include <algorithm>

#include "cpu/gemm/small_product.h"
#include "cpu/simd/line.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

// A task owns a tile of the result, and adds blocks of N to it in order. A strip of b's block stays
// in the first cache, and the rest in the second.
constexpr std::int64_t kTileRows = 192;
constexpr std::int64_t kTileColumns = 256;
constexpr std::int64_t kDepth = 96;
constexpr std::int64_t kLeftStride = odd_lines(4 * kTileRows) / 4;
constexpr std::int64_t kTileStride = odd_lines(4 * kTileColumns) / 4;

Line line_of(const ConstTensor& matrix, std::int64_t row, std::int64_t column) {
  return {matrix, (row * matrix.stride(0) + column * matrix.stride(1)) * size_of(matrix.dtype)};
}

std::int64_t row_bytes(const ConstTensor& matrix) {
  return matrix.stride(0) * size_of(matrix.dtype);
}

/// Calls body(scratch, row, column, extent) for each tile of `out`.
template <class Body>
void for_each_tile(const Checker& check, const Tensor& out, std::int64_t depth,
                   std::int64_t task_floats, const Context& context, const Body& body) {
  const std::int64_t rows = out.shape[0];
  const std::int64_t columns = out.shape[1];
  const int tasks =
      task_count(context, product_time(static_cast<double>(depth),
                                       static_cast<double>(rows * columns), DType::kFloat32));
  const std::int64_t across = ceil_div(columns, kTileColumns);
  // As many tiles for each task, where the rows allow it.
  const std::int64_t down = round_up(ceil_div(rows, kTileRows), across % tasks == 0 ? 1 : tasks);
  const std::int64_t height = std::min(kTileRows, round_up(ceil_div(rows, down), 6));
  const Plan plan{Strategy::kNormal, tasks, scratch_size(4 * tasks * task_floats)};
  launch(check, out, plan, context, [&](std::byte* scratch) {
    parallel_for(context, tasks, ceil_div(rows, height) * across, [&](int task, std::int64_t tile) {
      const std::int64_t row = tile / across * height;
      const std::int64_t column = tile % across * kTileColumns;
      body(reinterpret_cast<float*>(scratch) + task * task_floats, row, column,
           cpu::Extent{std::min(height, rows - row), std::min(kTileColumns, columns - column)});
    });
  });
}

}  // namespace

void multiply_transposed(const Checker& check, const ConstTensor& a, const ConstTensor& b,
                         const Tensor& out, const Tensor& sums, const Context& context) {
  const std::int64_t depth = a.shape[0];
  const std::int64_t strip = cpu::product_widths().strip;
  const std::int64_t floats =
      kTileRows * kTileStride + kDepth * (kLeftStride + strip) + 2 * kTileRows;
  const auto body = [&](float* tile, std::int64_t row, std::int64_t column, cpu::Extent extent) {
    float* const left = tile + kTileRows * kTileStride;
    float* const right = left + kDepth * kLeftStride;
    float* const totals = right + kDepth * strip;
    float* const ones = totals + kTileRows;
    std::fill_n(ones, kTileRows, 1.0F);
    const bool has_sums = sums && column == 0;
    for (std::int64_t first = 0; first < depth; first += kDepth) {
      const std::int64_t count = std::min(kDepth, depth - first);
      const float* const keep = first == 0 ? nullptr : ones;
      line_of(a, first, row).read({count, extent.rows}, row_bytes(a), left, kLeftStride);
      for (std::int64_t done = 0; done < extent.columns; done += strip) {
        const std::int64_t width = std::min(strip, extent.columns - done);
        line_of(b, first, column + done).read({count, width}, row_bytes(b), right, strip);
        cpu::multiply_floats({extent.rows, width, count, left, 1, kLeftStride, right, strip,
                              tile + done, kTileStride, keep});
      }
      if (has_sums) {
        cpu::multiply_floats(
            {1, extent.rows, count, ones, 0, 0, left, kLeftStride, totals, 0, keep});
      }
    }
    line_of(out, row, column).write(extent, row_bytes(out), tile, kTileStride);
    if (has_sums) Line(sums, row * row_bytes(sums)).write(extent.rows, totals);
  };
  for_each_tile(check, out, depth, floats, context, body);
}

void multiply_rows(const Checker& check, const cpu::Rows& rows, const PackedMatrix& matrix,
                   const Tensor& out, const Context& context) {
  // So few rows at a time stay in the second cache, however deep they are.
  const std::int64_t batch =
      std::clamp<std::int64_t>((1 << 16) / matrix.panels().depth / 6 * 6, 24, kTileRows);
  const auto body = [&](float* tile, std::int64_t row, std::int64_t column, cpu::Extent extent) {
    for (std::int64_t done = 0; done < extent.rows; done += batch) {
      const std::int64_t count = std::min(batch, extent.rows - done);
      cpu::multiply({rows.data + (row + done) * rows.stride, rows.stride, count}, matrix.panels(),
                    {column, round_up(column + extent.columns, cpu::kPanel), tile, kTileStride});
      line_of(out, row + done, column)
          .write({count, extent.columns}, row_bytes(out), tile, kTileStride);
    }
  };
  for_each_tile(check, out, matrix.panels().depth, batch * kTileStride, context, body);
}

}  // namespace onepass
