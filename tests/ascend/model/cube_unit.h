#pragma once

// The Cube unit's instructions. They work on fractals: 16 rows of 32 bytes each. Garbage may be
// moved, as the unused part of a fractal always is, but never multiplied.

#include <cstdint>

#include "core.h"
#include "global_memory.h"

namespace onepass::model {

/// A row-major matrix in global memory, and how its 32-byte pieces are spread over L1.
struct ToFractals {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;  ///< in global memory, in elements
  std::int64_t piece_step;  ///< from one piece of a row to the next, in units of 32 bytes
  std::int64_t row_step;    ///< likewise, from one row to the next
};

/// ND to NZ. The last piece of each row is filled with zeros.
void copy_to_fractals(const Local& to, const Global& from, const ToFractals& layout);

/// From L1 to L0A or L0B.
struct Load {
  std::int64_t first;  ///< in the source, in fractals or squares
  std::int64_t repeats;
  std::int64_t stride;   ///< likewise
  std::int64_t gap;      ///< after each repeat's first fractal in the destination, in fractals
  std::int64_t between;  ///< the two fractals of a transposed square, in fractals
};

void load_fractals(const Local& to, const Local& from, const Load& load);
/// Transposes squares, which are one fractal of 16-bit elements, or two of any other.
void load_transposed(const Local& to, const Local& from, const Load& load);

struct Product {
  std::int64_t m, n, k;
  bool accumulates;
};

/// C [+]= A B, with A in the order Zz, B in Zn and C in Nz. With m = 1, A is one plain row.
void multiply(const Local& c, const Local& a, const Local& b, const Product& product);

struct FromFractals {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t padded_rows;  ///< in L0C
  std::int64_t row_stride;   ///< in global memory, in elements
};

/// Fixpipe, from NZ in L0C to ND in global memory.
void copy_from_fractals(const Global& to, const Local& from, const FromFractals& layout);

}  // namespace onepass::model
