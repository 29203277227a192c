// rotary: its checks, and its table entry.

#include "schema/rotary.h"

#include <algorithm>

#include "base/strided.h"
#include "schema/table.h"

namespace onepass {
namespace {

std::int64_t rotary_head_size(const ConstTensor& x, std::int64_t heads) {
  kRotary.rows({"x", x});
  if (heads < 1) kRotary.bad_value("num_heads must be at least 1, got ", heads);
  if (!x.shape.has_rank()) return kUnknown;
  if (x.shape.rank() < 2 || x.shape.rank() > 4) {
    kRotary.bad_value("x must be [T, H * D], [B, S, H * D] or [B, S, H, D], got ", x.shape);
  }
  const std::int64_t columns = x.shape[-1];
  if (x.shape.rank() == 4) return kRotary.matches({"x", x}, x.shape.with(2, heads))[3];
  if (columns == kUnknown) return kUnknown;
  if (columns % heads != 0) {
    kRotary.bad_value("num_heads must divide the ", columns, " columns of x, got ", heads);
  }
  return columns / heads;
}

void check_tables(const RotaryInputs& in, const RotaryShape& shape) {
  kRotary.rows({"cos", in.cos});
  kRotary.rows({"sin", in.sin});
  const Shape table = kRotary.matches({"sin", in.sin}, in.cos.shape);
  if (!table.has_rank()) return;
  const std::int64_t width = table[-1];
  const bool is_known = width != kUnknown && shape.rotated != kUnknown;
  if (table.rank() < 2 || (is_known && width != shape.rotated && 2 * width != shape.rotated)) {
    kRotary.bad_value(
        "cos and sin must be [B, S, rotated] or [B, S, rotated / 2], where rotated is ",
        shape.rotated, ", got ", table);
  }
  kRotary.broadcasts({"cos", in.cos},
                     {shape.sequences, shape.packed ? kUnknown : shape.tokens, width});
}

}  // namespace

RotaryShape check_rotary(const RotaryInputs& in, const RotaryOptions& options) {
  const Shape& x = in.x.shape;
  const std::int64_t depth = rotary_head_size(in.x, options.num_heads);
  const std::int64_t rotated = options.rotated == 0 ? depth : options.rotated;
  if (options.rotated < 0 || (depth != kUnknown && rotated > depth) ||
      (rotated != kUnknown && (rotated == 0 || rotated % 2 != 0))) {
    kRotary.bad_value("rotated must be even, and from 2 to the head size, which is ", depth,
                      ", got ", options.rotated < 0 ? options.rotated : rotated);
  }
  RotaryShape shape{x.rank() == 2, kUnknown, kUnknown, options.num_heads, depth, rotated};
  kRotary.integers({"positions", in.positions});
  kRotary.integers({"lengths", in.lengths});
  if (shape.packed) {
    shape.tokens = kRotary.matches({"positions", in.positions}, {x[0]})[0];
    shape.sequences = in.lengths ? kRotary.matches({"lengths", in.lengths}, {kUnknown})[0] : 1;
  } else if (x.has_rank()) {
    if (in.positions || in.lengths) {
      kRotary.bad_value("with positions or lengths, x must be packed as [T, H * D], got ", x);
    }
    shape.sequences = x[0];
    shape.tokens = x[1];
  }
  check_tables(in, shape);
  return shape;
}

void check_rotary_positions(const RotaryInputs& in, const RotaryShape& shape) {
  if (!shape.packed || (in.lengths && in.lengths.data == nullptr && shape.sequences > 0)) return;
  const std::int64_t room = in.cos.shape[-2] == 1 ? INT64_MAX : in.cos.shape[-2];
  std::int64_t tokens = 0;
  for (std::int64_t index = 0; index < shape.sequences; ++index) {
    const std::int64_t length = in.lengths ? integer_at(in.lengths, index) : shape.tokens;
    if (length < 0 || length > shape.tokens) {
      kRotary.bad_value("lengths[", index, "] must be from 0 to the ", shape.tokens,
                        " tokens of x, got ", length);
    }
    if (!in.positions && length > room) {
      kRotary.bad_value("cos and sin must cover a sequence of ", length, " tokens, got ",
                        in.cos.shape);
    }
    tokens = std::min(tokens + length, INT64_MAX / 2);
  }
  if (tokens != shape.tokens) {
    kRotary.bad_value("lengths must add up to the ", shape.tokens, " tokens of x, got ", tokens);
  }
  for (std::int64_t i = 0; in.positions.data != nullptr && i < shape.tokens; ++i) {
    const std::int64_t position = integer_at(in.positions, i);
    if (position < 0 || position >= room) {
      kRotary.bad_value("positions[", i, "] must index the tokens of cos and sin, which are ",
                        in.cos.shape, ", got ", position);
    }
  }
}

TensorType infer_rotary(const RotaryInputs& in, const RotaryOptions& options) {
  check_rotary(in, options);
  return {in.x.dtype, in.x.shape};
}

namespace table {

std::vector<Operator> rotary_operators() {
  using Input = RotaryInputs;
  using Option = RotaryOptions;
  return {{.name = "rotary",
           .parameters = {{"x", &Input::x, Need::kRequired},
                          {"cos", &Input::cos, Need::kRequired},
                          {"sin", &Input::sin, Need::kRequired},
                          {"positions", &Input::positions, Role::kLengths},
                          {"lengths", &Input::lengths, Role::kLengths},
                          {"num_heads", &Option::num_heads, Need::kRequired},
                          {"interleaved", &Option::interleaved},
                          {"rotated", &Option::rotated}},
           .outputs = {{"y"}},
           .functions = functions_of<infer_rotary, rotary>(),
           .independent = Independent::kNothing}};
}

}  // namespace table
}  // namespace onepass
