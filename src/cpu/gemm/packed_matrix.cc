#include "cpu/gemm/packed_matrix.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/strided.h"
#include "cpu/gemm/int4.h"
#include "cpu/simd/line.h"
#include "runtime/cpu_info.h"
#include "runtime/instruction_set.h"

namespace onepass {
namespace {

using cpu::kPanel;
using cpu::kUnitBlock;

/// Few units mean large weights under the usual initializations, and so larger rounding errors;
/// shorter runs cost such a small layer little.
std::int64_t run_length(std::int64_t units) { return units < kUnitBlock ? 32 : 256; }

/// A matrix from one of its rows on.
Plane plane_of(const ConstTensor& matrix, std::int64_t row) {
  const int size = size_of(matrix.dtype);
  return {bytes_of(matrix) + row * matrix.stride(0) * size, matrix.stride(0) * size,
          matrix.stride(1) * size};
}

Line line_at(const ConstTensor& vector, std::int64_t index) {
  return {vector, index * vector.stride(0) * size_of(vector.dtype)};
}

/// The rows of one panel on their way in or out, in words of four bytes as the panel has them.
class PanelRows {
 public:
  PanelRows(const Checker& check, const cpu::Panels& panels)
      : check_(check),
        int4_(panels.is_int4),
        depth_(panels.depth),
        stride_(round_up(depth_, int4_ ? 8 : 4)),
        quantized_(allocate(check.op(), kPanel * stride_)) {}

  /// Takes `count` rows from `row` on, and writes their scales.
  void read(const MatrixSource& source, std::int64_t row, std::int64_t count, float* scales) const {
    std::fill_n(quantized_.get(), count * stride_, std::byte{0});
    if (source.scales) {
      copy_plane(plane_of(source.weights, row), {quantized_.get(), stride_, 1}, count,
                 source.weights.shape[1], 1);
      line_at(source.scales, row).read(count, scales);
    } else {
      const OpenMpExecutor serial(1);
      const ConstTensor& weights = source.weights;
      dynamic_quant({{plane_of(weights, row).data, weights.dtype, {count, depth_}, weights.strides},
                     source.multiplier},
                    {{quantized_.get(), DType::kInt8, {count, depth_}, {stride_, 1}},
                     {scales, DType::kFloat32, {count}}},
                    {.rotate = source.rotate}, {.executor = &serial});
      for (std::int64_t own = 0; int4_ && own < count; ++own) {
        scales[own] *= round_to_int4(quantized_.get() + own * stride_, depth_);
      }
    }
    if (int4_) return change_words(count, [](std::uint32_t word) { return to_panel_order(word); });
    flip(count);
    const std::span quantized(quantized_.get(), static_cast<std::size_t>(count * stride_));
    if (depth_ == kMaxInt8Depth && std::ranges::count(quantized, std::byte{0}) > 0) {
      check_.bad_value("int8 weights with ", depth_, " inputs must not hold -128");
    }
  }

  void write(const Tensor& weights, std::int64_t row, std::int64_t count) const {
    if (int4_) {
      change_words(count, [](std::uint32_t word) { return from_panel_order(word); });
      for (std::int64_t own = 0; weights.dtype == DType::kInt8 && own < count; ++own) {
        widen_int4(quantized_.get() + own * stride_, depth_);
      }
    } else {
      flip(count);
    }
    copy_plane({quantized_.get(), stride_, 1}, plane_of(weights, row), count, weights.shape[1], 1);
  }

  std::int64_t words() const { return stride_ / (int4_ ? 8 : 4); }

  /// The rows as the columns of a matrix with one element for each word.
  Plane quads() const { return {quantized_.get(), 4, stride_}; }

 private:
  template <class Change>
  void change_words(std::int64_t count, const Change& change) const {
    for (std::int64_t row = 0; row < count; ++row) {
      auto* const first = reinterpret_cast<std::uint32_t*>(quantized_.get() + row * stride_);
      std::transform(first, first + words(), first, change);
    }
  }

  void flip(std::int64_t count) const {
    change_words(count, [](std::uint32_t quad) { return quad ^ 0x80808080U; });
  }

  const Checker& check_;
  bool int4_;
  std::int64_t depth_;
  std::int64_t stride_;
  Buffer quantized_;
};

/// Calls body(row, column, count) for each panel, which holds so many rows of the matrix.
template <class Body>
void for_each_panel(const GateOrder& order, const Body& body) {
  for (int gate = 0; gate < order.gates; ++gate) {
    for (std::int64_t unit = 0; unit < order.units; unit += kPanel) {
      body(order.source[static_cast<std::size_t>(gate)] * order.units + unit,
           ColumnOrder(order).column(gate, unit), std::min(kPanel, order.units - unit));
    }
  }
}

}  // namespace

std::int64_t ColumnOrder::block_width(std::int64_t unit) const {
  return round_up(std::min(kUnitBlock, units - unit), kPanel);
}

std::int64_t ColumnOrder::column(int gate, std::int64_t unit) const {
  const std::int64_t block = unit / kUnitBlock * kUnitBlock;
  return block * gates + gate * block_width(block) + unit - block;
}

std::int64_t PackedMatrix::lay_out(std::byte* memory, const GateOrder& order, std::int64_t depth,
                                   DType dtype, bool int4) {
  const std::int64_t row =
      dtype == DType::kInt8 ? 4 * ceil_div(depth, int4 ? 8 : 4) : depth * size_of(dtype);
  const std::int64_t stride = round_up(row * kPanel, kCacheLine);
  const std::int64_t columns = ColumnOrder(order).columns();
  Arena arena(memory);
  auto* data = arena.take<std::byte>(columns / kPanel * stride);
  auto* scales = arena.take<float>(columns);
  bias_ = arena.take<float>(columns);
  panels_ = {data, stride, depth, run_length(order.units), bias_, scales, dtype, int4};
  bytes_ = arena.used();
  return bytes_ + cpu::kPanelSlack;
}

PackedMatrix::PackedMatrix(const Checker& check, const MatrixSource& source,
                           const GateOrder& order) {
  const std::int64_t depth = source.weights.shape[1] * (source.int4 && source.scales ? 2 : 1);
  const DType dtype = source.quantize ? DType::kInt8 : source.weights.dtype;
  const std::int64_t bytes = lay_out(nullptr, order, depth, dtype, source.int4);
  // Training packs its float weights anew at every step.
  memory_ = (source.quantize ? allocate_lasting : allocate)(check.op(), bytes);
  std::fill_n(memory_.get(), bytes, std::byte{0});
  lay_out(memory_.get(), order, depth, dtype, source.int4);
  fill(check, source, order);
}

std::int64_t PackedMatrix::quantized_bytes(const Shape& shape, bool int4) {
  return PackedMatrix().lay_out(nullptr, {shape[0]}, shape[1], DType::kInt8, int4);
}

PackedMatrix::PackedMatrix(std::byte* memory, const Shape& shape, bool int4, std::int64_t first) {
  lay_out(memory, {shape[0]}, shape[1], DType::kInt8, int4);
  panels_.data += first / kPanel * panels_.stride;
  panels_.scales += first;
  panels_.bias = bias_ += first;
}

void PackedMatrix::replace_bias(const Checker& check, const ConstTensor& bias) {
  const std::int64_t columns = round_up(bias.shape[0], kPanel);
  memory_ = allocate(check.op(), 4 * columns);
  panels_.bias = bias_ = reinterpret_cast<float*>(memory_.get());
  std::fill_n(bias_, columns, 0.0F);
  line_at(bias, 0).read(bias.shape[0], bias_);
}

void PackedMatrix::fill(const Checker& check, const MatrixSource& source,
                        const GateOrder& order) const {
  const std::int64_t stride = panels_.stride;
  const int size = source.quantize ? 4 : size_of(source.weights.dtype);
  auto* const data = const_cast<std::byte*>(panels_.data);
  auto* const scales = const_cast<float*>(panels_.scales);
  std::optional<PanelRows> quantized;
  if (source.quantize) quantized.emplace(check, panels_);
  const std::int64_t elements = quantized ? quantized->words() : panels_.depth;
  for_each_panel(order, [&](std::int64_t row, std::int64_t column, std::int64_t count) {
    Plane from = plane_of(source.weights, row);
    std::swap(from.row_stride, from.column_stride);
    if (quantized) quantized->read(source, row, count, scales + column);
    copy_plane(quantized ? quantized->quads() : from,
               {data + column / kPanel * stride, kPanel * size, size}, elements, count, size);
    if (source.bias) line_at(source.bias, row).read(count, bias_ + column);
  });
}

void PackedMatrix::unpack(const Checker& check, const GateOrder& order, const Tensor& weights,
                          const Tensor& scales, const Tensor& bias) const {
  const PanelRows quantized(check, panels_);
  for_each_panel(order, [&](std::int64_t row, std::int64_t column, std::int64_t count) {
    copy_plane(
        {const_cast<std::byte*>(panels_.data) + column / kPanel * panels_.stride, kPanel * 4, 4},
        quantized.quads(), quantized.words(), count, 4);
    quantized.write(weights, row, count);
    line_at(scales, row).write(count, panels_.scales + column);
    if (bias) line_at(bias, row).write(count, bias_ + column);
  });
}

void PackedMatrix::shift_bias(const GateOrder& order, int gate, float amount) {
  for (std::int64_t unit = 0; unit < order.units; ++unit)
    bias_[ColumnOrder(order).column(gate, unit)] += amount;
}

double product_time(double rows, double weights, DType dtype) {
  // Multiply-adds and bytes in a nanosecond, measured on Zen 3, Zen 4 and Emerald Rapids. The
  // rate of i8mm is a guess.
  constexpr std::array kInt8Rates{80.0, 160.0, 800.0, 160.0};
  const double rate = dtype != DType::kInt8
                          ? 40
                          : kInt8Rates[static_cast<std::size_t>(active_instruction_set().int8)];
  const double bytes = weights * size_of(dtype);
  const double bandwidth = bytes <= static_cast<double>(cache_sizes().l2) ? 70 : 45;
  return std::max(rows * weights / rate, bytes / bandwidth);
}

}  // namespace onepass
