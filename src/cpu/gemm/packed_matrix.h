#pragma once

#include <cstdint>

#include "base/checker.h"
#include "cpu/gemm/gemm_kernels.h"
#include "runtime/buffer.h"
#include "schema/weights.h"

namespace onepass {

/// Which row of a weight matrix each packed column holds. Packed, each block of units has all its
/// gates together, padded to whole panels.
struct ColumnOrder : GateOrder {
  explicit ColumnOrder(const GateOrder& order) : GateOrder(order) {}

  std::int64_t columns() const { return gates * round_up(units, cpu::kPanel); }
  /// The columns of one gate in the block that starts at this unit.
  std::int64_t block_width(std::int64_t unit) const;
  std::int64_t column(int gate, std::int64_t unit) const;
};

/// What a product's weights are made of. All but `weights` are optional.
struct MatrixSource {
  ConstTensor weights{};     ///< [gates * units, depth]: floats, or int8 with their scales
  ConstTensor scales{};      ///< [gates * units]
  ConstTensor bias{};        ///< [gates * units]
  bool quantize = false;     ///< must be set for int8 weights
  ConstTensor multiplier{};  ///< [depth]; applied to float weights before they are quantized
  bool rotate = false;       ///< likewise
  bool int4 = false;         ///< `weights` with scales are then in the portable form of int4.h
};

/// The weights and bias of a product, in the layout that the kernel streams.
class PackedMatrix {
 public:
  PackedMatrix() = default;
  PackedMatrix(const Checker& check, const MatrixSource& source, const GateOrder& order);

  /// The memory of a quantized matrix, whose bias is zero if that memory starts as zeros.
  static std::int64_t quantized_bytes(const Shape& shape, bool int4);
  /// Such a matrix from a row on that starts a panel, in memory that it does not own.
  PackedMatrix(std::byte* memory, const Shape& shape, bool int4, std::int64_t first);

  /// Packs weights into its first columns.
  void fill(const Checker& check, const MatrixSource& source, const GateOrder& order) const;
  /// Gives it a bias of its own, for its first columns.
  void replace_bias(const Checker& check, const ConstTensor& bias);

  /// Writes a quantized matrix as it would be given, or int4's levels. `bias` may be absent.
  void unpack(const Checker& check, const GateOrder& order, const Tensor& weights,
              const Tensor& scales, const Tensor& bias) const;

  /// Adds to the bias of every unit of one gate.
  void shift_bias(const GateOrder& order, int gate, float amount);

  const cpu::Panels& panels() const { return panels_; }
  std::int64_t bytes() const { return bytes_; }

 private:
  /// Returns the bytes that it takes. Without memory it only counts them.
  std::int64_t lay_out(std::byte* memory, const GateOrder& order, std::int64_t depth, DType dtype,
                       bool int4);

  Buffer memory_;
  std::int64_t bytes_ = 0;
  float* bias_ = nullptr;
  cpu::Panels panels_{};
};

/// Nanoseconds that one core takes to multiply `rows` rows by so many weights of a type.
double product_time(double rows, double weights, DType dtype);

}  // namespace onepass
