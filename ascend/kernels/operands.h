#pragma once

// Where a kernel's inputs live in UB under each tiling.

#include "kernel_operator.h"
#include "kernels/transfers.h"

namespace onepass::ascend::kernel {

/// An input with the grid's shape. A whole band of it stays in UB, or under slice_d one tile.
class Input {
 public:
  __aicore__ inline Input(AscendC::TPipe& pipe, const Grid& grid, const Matrix& matrix)
      : grid_(grid),
        matrix_(matrix),
        reader_(pipe, grid.pitch, bytes_in(matrix.type, grid.tile_rows * grid.pitch)),
        values_(pipe, stays() ? grid.band_rows * grid.padded_width : grid.tile_rows * grid.pitch) {}

  __aicore__ inline bool stays() const { return grid_.key != kSliceD; }

  __aicore__ inline Floats place(const Band& band, const Tile& tile) {
    const auto row = static_cast<int32_t>(tile.row - band.row);
    return values_.from(stays() ? row * grid_.padded_width + tile.column : 0);
  }

  /// Reads a tile into its place, and starts to copy `next`.
  __aicore__ inline Floats read(const Band& band, const Tile& tile, const Tile& next) {
    const Floats values = place(band, tile);
    reader_.read(values, matrix_, tile, next);
    return values;
  }

 private:
  const Grid& grid_;
  Matrix matrix_;
  Reader reader_;
  Buffer values_;
};

/// One of the sweeps that a norm makes over a band.
enum class Pass : uint8_t { kFirst, kAgain, kLast };

/// A tile of a norm's input, from UB if it has stayed there. Otherwise it is read, and the copy of
/// the tile that will be read after it starts.
__aicore__ inline Floats revisit(Input& input, const Grid& grid, const Share& share,
                                 const Tile& tile, Pass pass) {
  const Band band = share.band();
  if (input.stays() && pass != Pass::kFirst) return input.place(band, tile);
  const bool leaves = input.stays() || pass == Pass::kLast;
  return input.read(band, tile, next_tile(grid, band, tile, leaves ? share.following() : band));
}

/// A parameter with an element for each column.
struct Vector {
  Matrix matrix;
  float offset;   ///< is added to each element
  int32_t start;  ///< where it is in UB, if resident
};

/// The grid's vectors. Resident ones are read once; the others a slice at a time, at each use.
class Vectors {
 public:
  __aicore__ inline Vectors(AscendC::TPipe& pipe, const Grid& grid)
      : grid_(grid),
        reader_(pipe, grid.pitch, grid.pitch * grid.vector_bytes),
        values_(pipe, grid.resident != 0 ? grid.vectors * grid.padded_width : grid.pitch) {}

  __aicore__ inline Vector add(GM_ADDR data, int32_t type, float offset = 0) {
    const Vector vector{{data, type, 0}, offset, used_};
    if (type == kAbsent || grid_.resident == 0) return vector;
    for (int32_t column = 0; column < grid_.width; column += grid_.pitch) {
      read(values_.from(used_ + column), vector, column);
    }
    used_ += grid_.padded_width;
    return vector;
  }

  /// The tile's columns of a vector, good until the next call.
  __aicore__ inline Floats slice(const Vector& vector, const Tile& tile) {
    if (grid_.resident != 0) return values_.from(vector.start + tile.column);
    read(values_.from(0), vector, tile.column);
    return values_.from(0);
  }

  /// Where they are not resident, a kernel may use these between slices.
  __aicore__ inline Reader& reader() { return reader_; }
  __aicore__ inline Floats buffer() { return values_.from(0); }

 private:
  __aicore__ inline void read(const Floats& to, const Vector& vector, int32_t column) {
    const int32_t count = at_most(grid_.pitch, grid_.width - column);
    reader_.read(to, vector.matrix, {0, 1, column, count});
    if (vector.offset != 0) AscendC::Adds(to, to, vector.offset, count);
  }

  const Grid& grid_;
  Reader reader_;
  Buffer values_;
  int32_t used_ = 0;
};

__aicore__ inline bool present(const Vector& vector) { return vector.matrix.type != kAbsent; }

}  // namespace onepass::ascend::kernel
