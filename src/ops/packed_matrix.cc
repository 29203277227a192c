#include "ops/packed_matrix.h"

#include <algorithm>
#include <cstring>

#include "core/cpu_info.h"
#include "core/strided.h"
#include "cpu/cell_kernels.h"
#include "ops/line.h"

namespace onepass {
namespace {

using cpu::kPanel;
using cpu::kUnitBlock;

/// 128 * 127 times this is below 2^31.
constexpr std::int64_t kMaxInt8Depth = 1 << 17;

/// Few units mean large weights under the usual initializations, and so larger rounding errors;
/// shorter runs cost such a small layer little.
std::int64_t run_length(std::int64_t units) { return units < kUnitBlock ? 32 : 256; }

/// A matrix as rows of codes plus 128, padded to quads, with their scales.
class StoredCodes {
 public:
  StoredCodes(std::string_view op, const ConstTensor& weights)
      : rows_(weights.shape[0]),
        stride_(round_up(weights.shape[1], 4)),
        codes_(allocate(op, rows_ * stride_)),
        scales_(allocate(op, rows_ * 4)) {
    std::fill_n(codes_.get(), rows_ * stride_, std::byte{0});
    const OpenMpExecutor serial(1);
    dynamic_quant({weights},
                  {{codes_.get(), DType::kInt8, weights.shape, {stride_, 1}},
                   {scales_.get(), DType::kFloat32, {rows_}}},
                  {}, {.executor = &serial});
    std::for_each_n(codes_.get(), rows_ * stride_,
                    [](std::byte& code) { code ^= std::byte{0x80}; });
  }

  /// The matrix with one element for each four codes.
  ConstTensor quads() const { return {codes_.get(), DType::kInt32, {rows_, stride_ / 4}}; }
  ConstTensor scales() const { return {scales_.get(), DType::kFloat32, {rows_}}; }

 private:
  std::int64_t rows_;
  std::int64_t stride_;
  Buffer codes_;
  Buffer scales_;
};

}  // namespace

std::int64_t ColumnOrder::block_width(std::int64_t unit) const {
  return round_up(std::min(kUnitBlock, units - unit), kPanel);
}

std::int64_t ColumnOrder::column(int gate, std::int64_t unit) const {
  const std::int64_t block = unit / kUnitBlock * kUnitBlock;
  return block * gates + gate * block_width(block) + unit - block;
}

PackedMatrix::PackedMatrix(std::string_view op, const ConstTensor& weights, const ConstTensor& bias,
                           const ColumnOrder& order, bool quantize) {
  const std::optional<StoredCodes> codes =
      quantize ? std::optional<StoredCodes>(std::in_place, op, weights) : std::nullopt;
  const ConstTensor source = codes ? codes->quads() : weights;
  const int size = size_of(source.dtype);
  const std::int64_t stride = round_up(source.shape[1] * kPanel * size, kCacheLine);
  const std::int64_t columns = order.columns();
  bytes_ = columns / kPanel * stride + 2 * columns * 4;
  memory_ = allocate(op, bytes_);
  std::fill_n(memory_.get(), bytes_, std::byte{0});
  Carver carver(memory_.get());
  auto* data = carver.take<std::byte>(columns / kPanel * stride);
  auto* scales = carver.take<float>(columns);
  bias_ = carver.take<float>(columns);
  panels_ = {data,
             stride,
             weights.shape[1],
             run_length(order.units),
             bias_,
             scales,
             quantize ? DType::kInt8 : weights.dtype};

  for (int gate = 0; gate < order.gates; ++gate) {
    for (std::int64_t unit = 0; unit < order.units; unit += kPanel) {
      const std::int64_t row = order.source[static_cast<std::size_t>(gate)] * order.units + unit;
      const std::int64_t column = order.column(gate, unit);
      const std::int64_t count = std::min(kPanel, order.units - unit);
      copy_plane({bytes_of(source) + row * source.stride(0) * size, source.stride(1) * size,
                  source.stride(0) * size},
                 {data + column / kPanel * stride, kPanel * size, size}, source.shape[1], count,
                 size);
      if (codes) Line(codes->scales(), row * 4).read(count, scales + column);
      if (bias) Line(bias, row * bias.stride(0) * size_of(bias.dtype)).read(count, bias_ + column);
    }
  }
}

void PackedMatrix::shift_bias(const ColumnOrder& order, int gate, float amount) {
  for (std::int64_t unit = 0; unit < order.units; ++unit) bias_[order.column(gate, unit)] += amount;
}

bool wants_int8(const Checker& check, std::optional<QuantType> quantize) {
  if (quantize && *quantize != QuantType::kInt8) {
    check.bad_value("quantize must be int8 or left out, got ", name_of(*quantize));
  }
  return quantize.has_value();
}

void check_int8_depth(const Checker& check, std::string_view name, std::int64_t depth) {
  if (depth > kMaxInt8Depth) {
    check.bad_value(name, " must take at most ", kMaxInt8Depth, " inputs in int8, got ", depth);
  }
}

double product_time(double rows, double weights, DType dtype) {
  // Multiply-adds and bytes in a nanosecond, measured on Zen 3 and Zen 4.
  const double rate = dtype != DType::kInt8                    ? 40
                      : active_target() == Target::kAvx512Vnni ? 160
                                                               : 80;
  const double bytes = weights * size_of(dtype);
  const double bandwidth = bytes <= static_cast<double>(cache_sizes().l2) ? 70 : 45;
  return std::max(rows * weights / rate, bytes / bandwidth);
}

}  // namespace onepass
