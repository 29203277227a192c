#pragma once

// Rotates one token at a time, for rotary's own driver and for callers that hold the rows.

#include <cstdint>

#include "cpu/simd/operand.h"
#include "onepass/tensor.h"

namespace onepass {

/// Nanoseconds that one core takes to rotate an element.
inline constexpr double kPerRotated = 0.2;

/// The tables of a call, which have been checked, and must outlive this.
struct RotaryTables {
  const ConstTensor& cos;
  const ConstTensor& sin;
  std::int64_t rotated;
  bool interleaved;

  std::int64_t scratch_floats() const { return 2 * rotated; }

  /// Writes the cosine of each rotated column of one token, and then the sines.
  void read(std::int64_t sequence, std::int64_t position, float* scratch) const;

  /// Rotates the token at this position of this sequence, under FloatMode. The rows of `from` and
  /// `to` are its heads, and may be the same. Columns past the rotated ones are not touched.
  void rotate(std::int64_t sequence, std::int64_t position, const cpu::Operand& from,
              const cpu::Operand& to, std::int64_t heads, float* scratch) const;
};

}  // namespace onepass
