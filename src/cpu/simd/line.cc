#include "cpu/simd/line.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/simd/convert.h"

namespace onepass {
namespace {

/// Elements of a strided line that are gathered at a time.
constexpr std::int64_t kChunk = 256;
using Chunk = std::array<std::byte, kChunk * sizeof(float)>;

}  // namespace

void Line::read(std::int64_t count, float* to) const {
  const int size = size_of(dtype_);
  if (step_ == size) return cpu::widen(data_, dtype_, count, to);
  Chunk chunk;
  for (std::int64_t done = 0; done < count; done += kChunk) {
    const std::int64_t length = std::min(kChunk, count - done);
    copy_plane({data_ + done * step_, 0, step_}, {chunk.data(), 0, size}, 1, length, size);
    cpu::widen(chunk.data(), dtype_, length, to + done);
  }
}

void Line::write(std::int64_t count, const float* from) const {
  const int size = size_of(dtype_);
  if (step_ == size) return cpu::narrow(from, count, data_, dtype_);
  Chunk chunk;
  for (std::int64_t done = 0; done < count; done += kChunk) {
    const std::int64_t length = std::min(kChunk, count - done);
    cpu::narrow(from + done, length, chunk.data(), dtype_);
    copy_plane({chunk.data(), 0, size}, {data_ + done * step_, 0, step_}, 1, length, size);
  }
}

void Line::clear(std::int64_t count) const {
  const int size = size_of(dtype_);
  if (step_ == size) {
    std::memset(data_, 0, static_cast<std::size_t>(count * size));
    return;
  }
  std::array<std::byte, sizeof(float)> zero{};
  copy_plane({zero.data(), 0, 0}, {data_, 0, step_}, 1, count, size);
}

}  // namespace onepass
