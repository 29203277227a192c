#pragma once

// The rotary position embedding. H is num_heads and D the head size.

#include <cstdint>

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

struct RotaryInputs {
  /// Packed, as [T, H * D] with one sequence after another, or batched, as [B, S, H * D] or
  /// [B, S, H, D].
  ConstTensor x{};
  /// [B, S, rotated], with an entry for each column, or [B, S, rotated / 2], with one for each
  /// pair. B and S may be 1, and B may be left out.
  ConstTensor cos{};
  ConstTensor sin{};  ///< the shape of cos
  /// Integers, [T], optional: the index of each packed token along S. By default it is the token's
  /// place in its sequence.
  ConstTensor positions{};
  /// Integers, [B], optional. They add up to T; without them there is one packed sequence.
  ConstTensor lengths{};
};

struct RotaryOptions {
  int num_heads = 0;  ///< must be set
  /// The columns of a pair are neighbours. Otherwise they are rotated / 2 apart.
  bool interleaved = false;
  /// So many of each head's first columns turn, and the others are copied. 0 means D.
  std::int64_t rotated = 0;
};

/// Turns each pair (a, b) into (a cos - b sin, b cos + a sin). y has the shape and the type of x,
/// and may be exactly x.
ONEPASS_API void rotary(const RotaryInputs& in, const Tensor& y, const RotaryOptions& options,
                        const Context& context = {});
ONEPASS_API TensorType infer_rotary(const RotaryInputs& in, const RotaryOptions& options);

}  // namespace onepass
