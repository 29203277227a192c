#pragma once

// Questions about the memory behind views. Each view must have passed Checker's size checks.

#include "onepass/tensor.h"

namespace onepass {

/// Whether two views name the same elements in the same order.
bool same_view(const ConstTensor& a, const ConstTensor& b);

/// Whether two views have a byte in common. Views that interleave without touching, such as two
/// column ranges of one matrix, do not. A layout too tangled to decide quickly counts as overlap.
bool overlap(const ConstTensor& a, const ConstTensor& b);

/// Whether two indices of a view may name one element.
bool overlaps_itself(const ConstTensor& tensor);

}  // namespace onepass
