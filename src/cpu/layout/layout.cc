// to_layout and from_layout. Both layouts cut one axis into blocks of 32 bytes and store each
// block's columns innermost, so both are a list of small matrices to copy.

#include "onepass/layout.h"

#include <algorithm>
#include <array>

#include "base/strided.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"
#include "schema/layout.h"

namespace onepass {
namespace {

/// A tensor as [outer, block, band, row, column]; strides are in bytes.
struct Matrices {
  std::byte* data;
  Axes outer;
  std::array<std::int64_t, 4> strides;

  Plane at(std::int64_t index, std::int64_t block, std::int64_t band) const {
    return {data + outer.offset(index) + block * strides[0] + band * strides[1], strides[2],
            strides[3]};
  }
};

Matrices matrices_of(const ConstTensor& tensor, int outer_axes,
                     std::array<std::int64_t, 4> strides) {
  for (std::int64_t& stride : strides) stride *= size_of(tensor.dtype);
  Matrices matrices{bytes_of(tensor), {}, strides};
  matrices.outer.append(tensor, tensor.shape, 0, outer_axes);
  return matrices;
}

/// Zeroes a matrix of `full` rows and columns, but for the corner that `used` covers.
void pad(Plane plane, std::array<std::int64_t, 2> used, std::array<std::int64_t, 2> full,
         int size) {
  std::array<std::byte, kBlockBytes> zeros{};
  const Plane source{zeros.data(), 0, size};
  const auto from = [&](std::int64_t row, std::int64_t column) {
    return Plane{plane.data + row * plane.row_stride + column * plane.column_stride,
                 plane.row_stride, plane.column_stride};
  };
  if (used[1] < full[1]) copy_plane(source, from(0, used[1]), used[0], full[1] - used[1], size);
  if (used[0] < full[0]) copy_plane(source, from(used[0], 0), full[0] - used[0], full[1], size);
}

void convert(const Checker& check, const ConstTensor& plain, const ConstTensor& blocked,
             BlockedLayout layout, bool to_blocked, const Context& context) {
  const FloatMode mode;
  const Shape& shape = blocked.shape;
  const std::int64_t width = shape[-1];
  const std::int64_t count = shape.elements();
  const int tasks = task_count(context, 0.5 * static_cast<double>(count));
  launch(check, plain, {.tasks = tasks}, context, [&](std::byte* /*scratch*/) {
    if (count == 0) return;
    const bool fractal = layout == BlockedLayout::kFractalNZ;
    const int outer_axes = shape.rank() - 4;
    const int cut = fractal ? -1 : 1;
    const Matrices from_plain =
        matrices_of(plain, outer_axes,
                    {width * plain.stride(cut), (fractal ? kFractalRows : 1) * plain.stride(-2),
                     plain.stride(fractal ? -2 : -1), plain.stride(cut)});
    const Matrices from_blocked = matrices_of(
        blocked, outer_axes,
        {blocked.stride(-4), blocked.stride(-3), blocked.stride(-2), blocked.stride(-1)});
    const int size = size_of(plain.dtype);
    const std::int64_t bands = shape[-3];
    // A piece is one band of all blocks: whole cache lines on both sides.
    parallel_for(context, tasks, shape.slice(0, outer_axes).elements() * bands,
                 [&](int /*task*/, std::int64_t piece) {
                   const std::int64_t band = piece % bands;
                   const std::int64_t rows =
                       fractal ? std::min(kFractalRows, plain.shape[-2] - band * kFractalRows)
                               : shape[-2];
                   for (std::int64_t block = 0; block < shape[-4]; ++block) {
                     const std::int64_t columns = std::min(width, plain.shape[cut] - block * width);
                     const Plane a = from_plain.at(piece / bands, block, band);
                     const Plane b = from_blocked.at(piece / bands, block, band);
                     copy_plane(to_blocked ? a : b, to_blocked ? b : a, rows, columns, size);
                     if (to_blocked) pad(b, {rows, columns}, {shape[-2], width}, size);
                   }
                 });
  });
}

}  // namespace

void to_layout(const ConstTensor& x, const Tensor& y, BlockedLayout layout,
               const Context& context) {
  kToLayout.memory({{"x", x}}, {{"y", y, infer_to_layout(x, layout), false}}, context);
  convert(kToLayout, x, y, layout, true, context);
}

void from_layout(const ConstTensor& x, const Tensor& y, BlockedLayout layout,
                 const Context& context) {
  kFromLayout.memory({{"x", x}}, {{"y", y, infer_from_layout(x, layout, y.shape), false}}, context);
  convert(kFromLayout, y, x, layout, false, context);
}

}  // namespace onepass
