#pragma once

// Turns rows of int8 weights into floats again: for tables, and for whoever asks for a weight.

#include <cstddef>
#include <cstdint>

#include "base/checker.h"
#include "onepass/linear.h"

namespace onepass {

inline constexpr Checker kLookUp("look_up");
inline constexpr Checker kRestoreRows("RestoreRows");

/// out[i] is row indices[i] of the weight that a layer stands for. Without indices it is row i.
void look_up(const PackedLinear& layer, const ConstTensor& indices, const Tensor& out,
             const Context& context);

/// Rows of a weight in its portable form, such as those that a Gather has picked.
struct StoredRows {
  ConstTensor weight;        ///< int8 [..., K], dense
  ConstTensor weight_scale;  ///< float32 [...], dense
  ConstTensor smooth_scale;  ///< float32 [K], dense
};

TensorType infer_restore_rows(const StoredRows& in, DType dtype);
/// It undoes the rotation too. `out` is dense.
void restore_rows(const StoredRows& in, const Tensor& out, const Context& context);

}  // namespace onepass
