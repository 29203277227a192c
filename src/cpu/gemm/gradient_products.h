#pragma once

// The large products of a backward pass. Matrices are of any float type, with any strides. They run
// under FloatMode.

#include "cpu/gemm/packed_matrix.h"
#include "onepass/context.h"

namespace onepass {

/// out = a' b, for a [N, M] and b [N, K]. `sums` is optional, and gets the sum of a's rows.
void multiply_transposed(const Checker& check, const ConstTensor& a, const ConstTensor& b,
                         const Tensor& out, const Tensor& sums, const Context& context);

/// out = rows * matrix, for float32 rows.
void multiply_rows(const Checker& check, const cpu::Rows& rows, const PackedMatrix& matrix,
                   const Tensor& out, const Context& context);

}  // namespace onepass
