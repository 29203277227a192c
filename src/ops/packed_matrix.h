#pragma once

#include <cstdint>
#include <optional>

#include "core/buffer.h"
#include "core/checker.h"
#include "cpu/gemm_kernels.h"
#include "onepass/quant.h"

namespace onepass {

/// Which row of a weight matrix each packed column holds. The matrix has `gates` runs of `units`
/// rows. Packed, each block of units has all its gates together, padded to whole panels.
struct ColumnOrder {
  std::int64_t units;
  int gates = 1;
  std::array<int, 4> source{0, 1, 2, 3};  ///< the run that each gate comes from

  std::int64_t columns() const { return gates * round_up(units, cpu::kPanel); }
  /// The columns of one gate in the block that starts at this unit.
  std::int64_t block_width(std::int64_t unit) const;
  std::int64_t column(int gate, std::int64_t unit) const;
};

/// The weights and bias of a product, in the layout that the kernel streams.
class PackedMatrix {
 public:
  PackedMatrix() = default;
  /// `weights` is [gates * units, depth]. `bias` is [gates * units] or absent.
  PackedMatrix(std::string_view op, const ConstTensor& weights, const ConstTensor& bias,
               const ColumnOrder& order, bool quantize);

  /// Adds to the bias of every unit of one gate.
  void shift_bias(const ColumnOrder& order, int gate, float amount);

  const cpu::Panels& panels() const { return panels_; }
  std::int64_t bytes() const { return bytes_; }

 private:
  Buffer memory_;
  std::int64_t bytes_ = 0;
  float* bias_ = nullptr;
  cpu::Panels panels_{};
};

/// Checks a `quantize` option, and returns whether it asks for int8.
bool wants_int8(const Checker& check, std::optional<QuantType> quantize);

/// Refuses weights whose rows are too long for their int8 product to fit 32 bits.
void check_int8_depth(const Checker& check, std::string_view name, std::int64_t depth);

/// Nanoseconds that one core takes to multiply `rows` rows by so many weights of a type.
double product_time(double rows, double weights, DType dtype);

}  // namespace onepass
