#pragma once

// Moves queries into the lanes, and results out of them. Each lane has a float32 row of its own,
// and `columns.rows` is a multiple of 4.

#include <cstddef>

#include "cpu/attention/softmax_kernels.h"

namespace onepass::cpu {

/// Each column becomes its row times `factor`. There are rows for whole vectors of columns.
void gather_columns(std::byte* const* rows, float factor, const Columns& columns);

/// Each row becomes its column over its total, or zeros if that is 0. There are rows for a multiple
/// of 4 columns.
void scatter_columns(const Columns& columns, const float* totals, std::byte* const* rows);

}  // namespace onepass::cpu
