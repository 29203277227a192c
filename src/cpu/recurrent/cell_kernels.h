#pragma once

// The gates and state updates of the recurrent layers. They run under FloatMode.

#include <cstdint>

#include "cpu/gemm/gemm_kernels.h"

namespace onepass::cpu {

/// Rows of a kernel's own floats. They are read and written in whole chunks, so each row has room
/// for kUnitBlock more than it holds.
struct Table {
  float* data;
  std::int64_t stride;  ///< in floats

  float* row(std::int64_t index) const { return data + index * stride; }
  Table from(std::int64_t first_row, std::int64_t column) const {
    return {row(first_row) + column, stride};
  }
};

/// What is computed. Gates are in the order i, f, g, o, or r, z, n.
enum class Update : std::uint8_t {
  kLstm,          ///< updates `cell`, and gives h
  kLstmAndGates,  ///< and keeps i, f, g, o and tanh(c) in `gates`, kUnitBlock apart
  kGru,           ///< gives h, with the reset gate applied to h's product
  kGruAndGates,   ///< and keeps r, z, n and h's product for n in `gates`
  kGruReset,      ///< gives r * previous, and keeps z in `cell`
  kGruCandidate,  ///< then gives h, from the product of that
};

/// One block of units, for some sequences.
struct CellTile {
  std::int64_t rows;
  std::int64_t width;  ///< columns from one gate to the next
  Table from_x;        ///< the two products, with their biases
  Table from_h;
  Table previous;  ///< h of the step before
  Table cell;
  Table result;
  Table gates;
};

void update_cells(Update update, const CellTile& tile);

/// One step backwards, for one sequence. Gates lie `units` apart, with no padding.
struct CellGradient {
  std::int64_t units;
  const float*
      tape;         ///< i, f, g, o and the c before; or r, z, n, h's product for n and the h before
  const float* dh;  ///< of this step's h, before any projection. It is padded to whole chunks.
  /// An LSTM's dc, which becomes that of the step before. A GRU gets what reaches its h before
  /// directly. It is padded too.
  float* carry;
  float* from_x;  ///< the gradients of the two products
  float*
      from_h;  ///< In an LSTM they are equal, and this gets the h before a projection, or is null.
};

void lstm_gradient(const CellGradient& cell);
void gru_gradient(const CellGradient& cell);

}  // namespace onepass::cpu
