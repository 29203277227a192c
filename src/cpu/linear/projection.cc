#include "cpu/linear/projection.h"

#include <algorithm>

#include "cpu/quantize/quantize_kernels.h"
#include "runtime/instruction_set.h"
#include "schema/activation.h"
#include "schema/linear.h"

namespace onepass {
namespace {

using cpu::kPanel;

/// Computes `width` of the columns, from `column` on, in `buffer`.
cpu::Operand multiply(const cpu::Rows& rows, const Projection::Columns& columns,
                      std::int64_t column, std::int64_t width, float* buffer) {
  if (columns.layer == nullptr) return {};
  const std::int64_t first = columns.first + column;
  cpu::multiply(rows, columns.layer->panels(),
                {first - first % kPanel, round_up(first + width, kPanel), buffer, kProductStride});
  return cpu::float_rows(buffer + first % kPanel, kProductStride);
}

}  // namespace

BlockRows block_rows() {
  return active_instruction_set().int8 == Int8Unit::kAmx ? BlockRows{64, 192, 16}
                                                         : BlockRows{48, 64, 4};
}

Projection projection_of(const PackedLinear& layer, Activation activation,
                         std::optional<Gate> gate) {
  if (!gate) return {{&layer}, layer.shape()[0], activation};
  const std::int64_t half = layer.shape()[0] / 2;
  const std::int64_t first = gate == Gate::kSecond ? half : 0;
  return {{&layer, first}, half, activation, {&layer, half - first}};
}

Projection hidden_projection(const Checker& check, const PackedLinear* gate, const PackedLinear& up,
                             const PackedLinear& down, Activation activation,
                             std::optional<Gate> half) {
  check_activation(check, activation);
  const std::int64_t width = activated_width(check, up.shape()[0], activation, half);
  if (down.shape()[1] != width) {
    check.bad_value("down must take the ", width, " results of up, got ", down.shape()[1],
                    " inputs");
  }
  if (gate == nullptr) return projection_of(up, activation, half);
  if (gate->shape() != up.shape()) {
    check.bad_value("gate must have up's shape ", up.shape(), ", got ", gate->shape());
  }
  check_read_alike(check, *gate, up);
  return {{gate}, width, activation, {&up}};
}

void check_read_alike(const Checker& check, const PackedLinear& first, const PackedLinear& other) {
  if (first.shape()[1] != other.shape()[1]) {
    check.bad_value("layers that read the same rows must take as many inputs, got ",
                    first.shape()[1], " and ", other.shape()[1]);
  }
  if (!first.reads_like(other)) {
    check.bad_value("layers that read the same rows must have the same smooth_scale and rotation");
  }
}

std::int64_t expansion_bytes(const Projection& projection) {
  const PackedLinear* const up = projection.up.layer;
  return std::max(cpu::expansion_bytes(projection.activated.layer->panels()),
                  up == nullptr ? 0 : cpu::expansion_bytes(up->panels()));
}

void quantize_for(const PackedLinear& layer, const cpu::Operand& x, float* scratch,
                  cpu::QuantizedRow& row) {
  const float* smooth = layer.smooth_scale();
  const std::int64_t depth = layer.shape()[1];
  const float absmax = cpu::smooth_and_rotate(
      {x, {}, smooth == nullptr ? cpu::Operand{} : cpu::float_rows(smooth), layer.rotates()}, depth,
      scratch);
  cpu::encode_row(scratch, depth, absmax, row);
}

cpu::GateOperands multiply_strip(const cpu::Rows& rows, const Projection& projection,
                                 std::int64_t column, std::int64_t width, float* activated,
                                 float* up) {
  cpu::GateOperands operands{};
  operands.gate = multiply(rows, projection.activated, column, width, activated);
  operands.up = multiply(rows, projection.up, column, width, up);
  operands.activation = projection.activation;
  return operands;
}

bool multiply_in_place(const cpu::Rows& rows, const Projection& projection, std::int64_t column,
                       std::int64_t width, const cpu::Operand& residual, const cpu::Operand& to) {
  const auto is_plain = [](const cpu::Operand& operand) {
    return operand.dtype == DType::kFloat32 &&
           (reinterpret_cast<std::intptr_t>(operand.data) | operand.stride) % 4 == 0;
  };
  if (projection.activation != Activation::kNone || width % kPanel != 0 || !is_plain(to) ||
      (residual.present() && !(is_plain(residual) && cpu::adds_in_tiles()))) {
    return false;
  }
  cpu::multiply(rows, projection.activated.layer->panels(),
                {column, column + width, reinterpret_cast<float*>(to.data), to.stride / 4,
                 reinterpret_cast<const float*>(residual.data), residual.stride / 4});
  return true;
}

}  // namespace onepass
