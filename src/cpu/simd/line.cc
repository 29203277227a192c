#include "cpu/simd/line.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/simd/convert.h"

namespace onepass {
namespace {

/// Elements of a strided line that are gathered at a time.
constexpr std::int64_t kGathered = 256;
using Gathered = std::array<std::byte, kGathered * sizeof(float)>;

}  // namespace

void Line::read(std::int64_t count, float* to) const {
  const int size = size_of(dtype_);
  if (stride_ == size) return cpu::widen(data_, dtype_, count, to);
  Gathered gathered;
  for (std::int64_t done = 0; done < count; done += kGathered) {
    const std::int64_t length = std::min(kGathered, count - done);
    copy_plane({data_ + done * stride_, 0, stride_}, {gathered.data(), 0, size}, 1, length, size);
    cpu::widen(gathered.data(), dtype_, length, to + done);
  }
}

void Line::write(std::int64_t count, const float* from) const {
  const int size = size_of(dtype_);
  if (stride_ == size) return cpu::narrow(from, count, data_, dtype_);
  Gathered gathered;
  for (std::int64_t done = 0; done < count; done += kGathered) {
    const std::int64_t length = std::min(kGathered, count - done);
    cpu::narrow(from + done, length, gathered.data(), dtype_);
    copy_plane({gathered.data(), 0, size}, {data_ + done * stride_, 0, stride_}, 1, length, size);
  }
}

void Line::read(cpu::Extent extent, std::int64_t distance, float* to, std::int64_t stride) const {
  if (stride_ == size_of(dtype_)) {
    return cpu::convert_rows({data_, distance, 0, dtype_, false}, cpu::float_rows(to, stride),
                             extent);
  }
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    Line line = *this;
    line.data_ += row * distance;
    line.read(extent.columns, to + row * stride);
  }
}

void Line::write(cpu::Extent extent, std::int64_t distance, const float* from,
                 std::int64_t stride) const {
  if (stride_ == size_of(dtype_)) {
    return cpu::convert_rows(cpu::float_rows(from, stride), {data_, distance, 0, dtype_, false},
                             extent);
  }
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    Line line = *this;
    line.data_ += row * distance;
    line.write(extent.columns, from + row * stride);
  }
}

void Line::clear(std::int64_t count) const {
  const int size = size_of(dtype_);
  if (stride_ == size) {
    std::memset(data_, 0, static_cast<std::size_t>(count * size));
    return;
  }
  std::array<std::byte, sizeof(float)> zero{};
  copy_plane({zero.data(), 0, 0}, {data_, 0, stride_}, 1, count, size);
}

}  // namespace onepass
