#include "cube_unit.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/scalar.h"
#include "vector_unit.h"

namespace onepass::model {
namespace {

using enum Element;
using enum Fault::Kind;

constexpr std::int64_t kSide = 16;
constexpr std::int64_t kFractalBytes = kSide * kBlockBytes;
/// Of an element of L0C, whose fractals are 16 by 16.
constexpr std::int64_t kSumBytes = 4;

Local after(Local at, std::int64_t bytes) {
  at.offset += bytes;
  return at;
}

Core& issue(Pipe pipe) {
  Core& core = Core::current();
  core.pipes().issue(pipe);
  return core;
}

Core& issue_load(const Local& to, const Local& from, const Load& load) {
  Core& core = issue(kLoad);
  const Position target = core.position_of(to);
  require(core.position_of(from) == Position::kL1 &&
              (target == Position::kL0A || target == Position::kL0B),
          kArgument, "LoadData goes from L1 to L0A or L0B");
  require(load.repeats <= 255, kArgument, "LoadData takes at most 255 repeats");
  return core;
}

/// The `rows` x `depth` operand whose fractal (i, j) is number i * down + j * across.
std::vector<float> operand(const Local& at, std::int64_t rows, std::int64_t depth,
                           std::int64_t down, std::int64_t across) {
  Core& core = Core::current();
  require(at.offset % kFractalBytes == 0, kAlignment, "an operand of Mmad is misaligned");
  const std::int64_t per_piece = kBlockBytes / bytes_in(at.element, 1);
  std::vector<float> values;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t k = 0; k < depth; k += per_piece) {
      const std::int64_t count = std::min(per_piece, depth - k);
      const std::int64_t offset =
          across == 0 ? bytes_in(at.element, k)
                      : (row / kSide * down + k / per_piece * across) * kFractalBytes +
                            row % kSide * kBlockBytes;
      const std::byte* piece = core.read(after(at, offset), bytes_in(at.element, count));
      for (std::int64_t i = 0; i < count; ++i) values.push_back(decode(at.element, piece, i));
    }
  }
  return values;
}

template <class Sum>
void add_products(std::byte* to, const float* a, const float* b, std::int64_t depth) {
  auto sum = load_unaligned<Sum>(to);
  for (std::int64_t k = 0; k < depth; ++k) sum += static_cast<Sum>(a[k] * b[k]);
  std::memcpy(to, &sum, sizeof sum);
}

}  // namespace

void copy_to_fractals(const Local& to, const Global& from, const ToFractals& layout) {
  Core& core = issue(kCopyIn);
  require(core.position_of(to) == Position::kL1, kArgument, "the model has ND to NZ into L1 only");
  require(layout.rows <= 16384 && layout.row_stride >= 1 && layout.piece_step >= 1, kArgument,
          "a member of Nd2NzParams is out of range");
  const std::int64_t length = bytes_in(to.element, layout.columns);
  for (std::int64_t row = 0; row < layout.rows; ++row) {
    const std::byte* values = read_global(
        {from.base, from.offset + bytes_in(to.element, row * layout.row_stride)}, length);
    for (std::int64_t done = 0; done < length; done += kBlockBytes) {
      const std::int64_t place = row * layout.row_step * kBlockBytes + done * layout.piece_step;
      std::byte* piece = core.write(after(to, place), kBlockBytes);
      std::fill_n(piece, kBlockBytes, std::byte{0});
      std::copy_n(values + done, std::min(kBlockBytes, length - done), piece);
    }
  }
}

void load_fractals(const Local& to, const Local& from, const Load& load) {
  Core& core = issue_load(to, from, load);
  for (std::int64_t i = 0; i < load.repeats; ++i) {
    const Local source = after(from, (load.first + i * load.stride) * kFractalBytes);
    core.put(after(to, i * (1 + load.gap) * kFractalBytes), core.take(source, kFractalBytes),
             kFractalBytes);
  }
}

void load_transposed(const Local& to, const Local& from, const Load& load) {
  Core& core = issue_load(to, from, load);
  const std::int64_t size = bytes_in(from.element, 1);
  const std::int64_t side = size == 1 ? 2 * kSide : kSide;
  const std::int64_t square = side * side * size;
  // A square's two fractals are one above the other in 8 bits, and side by side in 32.
  const auto place = [&](std::int64_t row, std::int64_t column) {
    const std::int64_t byte = column * size;
    return byte / kBlockBytes * kFractalBytes + row * kBlockBytes + byte % kBlockBytes;
  };
  for (std::int64_t i = 0; i < load.repeats; ++i) {
    const Contents source = core.take(after(from, (load.first + i * load.stride) * square), square);
    Contents result(source.size());
    for (std::int64_t row = 0; row < side; ++row) {
      for (std::int64_t column = 0; column < side; ++column) {
        // NOLINTNEXTLINE(readability-suspicious-call-argument)
        std::copy_n(source.begin() + place(row, column), size, result.begin() + place(column, row));
      }
    }
    for (std::int64_t part = 0; part < square / kFractalBytes; ++part) {
      const std::int64_t fractal = i * (1 + load.gap) + part * (1 + load.between);
      core.put(
          after(to, fractal * kFractalBytes),
          std::span(result).subspan(static_cast<std::size_t>(part * kFractalBytes), kFractalBytes),
          kFractalBytes);
    }
  }
}

void multiply(const Local& c, const Local& a, const Local& b, const Product& product) {
  const auto [m, n, k, accumulates] = product;
  Core& core = issue(kMatrix);
  require(core.position_of(a) == Position::kL0A && core.position_of(b) == Position::kL0B &&
              core.position_of(c) == Position::kL0C,
          kArgument, "Mmad takes L0A and L0B, and gives L0C");
  const bool floats = a.element == kHalf || a.element == kBFloat16 || a.element == kFloat;
  require(a.element == b.element &&
              (floats ? c.element == kFloat : a.element == kInt8 && c.element == kInt32),
          kType, "Mmad lacks these types");
  require(std::max({m, n, k}) <= 4095, kArgument, "Mmad takes sizes up to 4095");
  require(c.offset % 1024 == 0, kAlignment, "the result of Mmad is misaligned");
  const std::int64_t pieces = ceil_div(bytes_in(a.element, k), kBlockBytes);
  const std::vector<float> left = operand(a, m, k, pieces, m == 1 ? 0 : 1);
  const std::vector<float> right = operand(b, n, k, 1, ceil_div(n, kSide));
  const std::int64_t padded_rows = round_up(m, kSide);
  for (std::int64_t column = 0; column < n; column += kSide) {
    const std::int64_t count = std::min(kSide, n - column);
    for (std::int64_t row = 0; row < m; ++row) {
      const Local at = after(c, (column * padded_rows + row * kSide) * kSumBytes);
      std::array<std::byte, kSide * kSumBytes> sums{};
      if (accumulates)
        std::copy_n(core.peek(at, count * kSumBytes), count * kSumBytes, sums.data());
      for (std::int64_t j = 0; j < count; ++j) {
        (floats ? add_products<float>
                : add_products<std::int32_t>)(sums.data() + j * kSumBytes, left.data() + row * k,
                                              right.data() + (column + j) * k, k);
      }
      std::copy_n(sums.data(), count * kSumBytes, core.write_padded(at, count * kSumBytes));
    }
  }
  // The hardware orders only large products among themselves.
  if ((m / kSide) * (n / kSide) >= 10) core.pipes().wait(kMatrix, core.pipes().signal(kMatrix));
}

void copy_from_fractals(const Global& to, const Local& from, const FromFractals& layout) {
  Core& core = issue(kFixpipe);
  require(core.position_of(from) == Position::kL0C, kArgument, "Fixpipe reads L0C");
  require(layout.columns % kSide == 0 && layout.columns <= 4095, kArgument,
          "Fixpipe takes a multiple of 16 columns, up to 4095");
  for (std::int64_t column = 0; column < layout.columns; column += kSide) {
    for (std::int64_t row = 0; row < layout.rows; ++row) {
      const Local at = after(from, (column * layout.padded_rows + row * kSide) * kSumBytes);
      put_global({to.base, to.offset + (row * layout.row_stride + column) * kSumBytes},
                 core.take(at, kSide * kSumBytes));
    }
  }
}

}  // namespace onepass::model
