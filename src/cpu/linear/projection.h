#pragma once

// What the linear layers' own driver and programs share: quantizing a row, and multiplying a strip.

#include <cstdint>
#include <optional>

#include "cpu/activation/gate_kernels.h"
#include "cpu/linear/packed_linear.h"

namespace onepass {

/// A strip of a block's products stays in the cache. One that starts inside a panel takes another.
inline constexpr std::int64_t kStripColumns = 128;
inline constexpr std::int64_t kProductStride = odd_lines(4 * (kStripColumns + cpu::kPanel)) / 4;
/// With fewer rows for each task, the tasks share out the weights instead.
inline constexpr std::int64_t kLeastOwnRows = 24;
/// Nanoseconds that one core takes to smooth, rotate and quantize an element.
inline constexpr double kPerStagedElement = 0.4;

/// Enough rows in a block to repay streaming the weights from the cache, and from memory.
struct BlockRows {
  std::int64_t own;
  std::int64_t shared;
  std::int64_t tile;  ///< the product is quickest for multiples of this
};

BlockRows block_rows();

/// activation(some outputs of a layer), times as many outputs of `up` if there is one.
struct Projection {
  /// The outputs of a layer from one on.
  struct Columns {
    const PackedLinear* layer = nullptr;
    std::int64_t first = 0;
  };

  Columns activated;
  std::int64_t width;
  Activation activation = Activation::kNone;
  Columns up{};
};

Projection projection_of(const PackedLinear& layer, Activation activation = Activation::kNone,
                         std::optional<Gate> gate = {});

/// Checks the layers of an MLP, and returns what `down` reads. `gate` may be null.
Projection hidden_projection(const Checker& check, const PackedLinear* gate, const PackedLinear& up,
                             const PackedLinear& down, Activation activation,
                             std::optional<Gate> half);

void check_read_alike(const Checker& check, const PackedLinear& first, const PackedLinear& other);

inline std::int64_t depth_of(const Projection& projection) {
  return projection.activated.layer->shape()[1];
}

inline std::int64_t weights_of(const Projection& projection) {
  return projection.width * depth_of(projection) * (projection.up.layer == nullptr ? 1 : 2);
}

/// What its products need as `Rows::room`.
std::int64_t expansion_bytes(const Projection& projection);

/// Smooths, rotates and quantizes one row as the layer needs it, through a row of scratch.
void quantize_for(const PackedLinear& layer, const cpu::Operand& x, float* scratch,
                  cpu::QuantizedRow& row);

/// Multiplies one strip into buffers of kProductStride, and returns what its epilogue starts from.
cpu::GateOperands multiply_strip(const cpu::Rows& rows, const Projection& projection,
                                 std::int64_t column, std::int64_t width, float* activated,
                                 float* up);

/// Multiplies straight into `to` and returns true, if there is no more to do than to add the
/// residual, which may be absent.
bool multiply_in_place(const cpu::Rows& rows, const Projection& projection, std::int64_t column,
                       std::int64_t width, const cpu::Operand& residual, const cpu::Operand& to);

}  // namespace onepass
