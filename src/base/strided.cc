#include "base/strided.h"

#include <algorithm>
#include <cstring>

namespace onepass {
namespace {

template <std::size_t kSize>
void copy_elements(Plane from, Plane to, std::int64_t rows, std::int64_t columns) {
  // In bands of columns, so that a transposed side uses each cache line for many rows.
  constexpr std::int64_t kBand = 8;
  const std::int64_t band = rows > 1 ? kBand : columns;
  for (std::int64_t first = 0; first < columns; first += band) {
    const std::int64_t last = std::min(columns, first + band);
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::byte* source = from.data + row * from.row_stride;
      std::byte* target = to.data + row * to.row_stride;
      for (std::int64_t i = first; i < last; ++i) {
        std::memcpy(target + i * to.column_stride, source + i * from.column_stride, kSize);
      }
    }
  }
}

}  // namespace

void copy_plane(Plane from, Plane to, std::int64_t rows, std::int64_t columns, int element_size) {
  if (from.column_stride == element_size && to.column_stride == element_size) {
    for (std::int64_t row = 0; row < rows; ++row) {
      std::memcpy(to.data + row * to.row_stride, from.data + row * from.row_stride,
                  static_cast<std::size_t>(columns * element_size));
    }
  } else if (element_size == 1) {
    copy_elements<1>(from, to, rows, columns);
  } else if (element_size == 2) {
    copy_elements<2>(from, to, rows, columns);
  } else if (element_size == 4) {
    copy_elements<4>(from, to, rows, columns);
  } else {
    copy_elements<8>(from, to, rows, columns);
  }
}

}  // namespace onepass
