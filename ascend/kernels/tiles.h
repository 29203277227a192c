#pragma once

// Which rows a core takes, and the order of their tiles.

#include "kernel_operator.h"
#include "kernels/tiling.h"

namespace onepass::ascend::kernel {

struct Band {
  int64_t row;
  int32_t rows;  ///< 0 past the last band
};

struct Tile {
  int64_t row;
  int32_t rows;  ///< 0 past the last tile
  int32_t column;
  int32_t columns;
};

/// `limit`, or what is left if that is less.
__aicore__ inline int32_t at_most(int32_t limit, int64_t left) {
  if (left < 0) return 0;
  return left < limit ? static_cast<int32_t>(left) : limit;
}

__aicore__ inline Tile tile_at(const Grid& grid, const Band& band, int64_t row, int32_t column) {
  return {row, at_most(grid.tile_rows, band.row + band.rows - row), column,
          at_most(grid.pitch, grid.width - column)};
}

__aicore__ inline Tile first_tile(const Grid& grid, const Band& band) {
  return tile_at(grid, band, band.row, 0);
}

__aicore__ inline Tile next_tile(const Grid& grid, const Band& band, const Tile& tile) {
  const int32_t column = tile.column + tile.columns;
  return column < grid.width ? tile_at(grid, band, tile.row, column)
                             : tile_at(grid, band, tile.row + tile.rows, 0);
}

/// The next tile, which after the band's last is the first of `following`.
__aicore__ inline Tile next_tile(const Grid& grid, const Band& band, const Tile& tile,
                                 const Band& following) {
  const Tile next = next_tile(grid, band, tile);
  return next.rows > 0 ? next : first_tile(grid, following);
}

/// The runs of a tile in UB that hold no padding: all of it, or else each row.
struct Spans {
  int32_t end;
  int32_t step;
  int32_t length;
};

__aicore__ inline Spans spans_of(const Tile& tile, int32_t pitch) {
  const int32_t end = tile.rows * pitch;
  return tile.columns == pitch ? Spans{end, end, end} : Spans{end, pitch, tile.columns};
}

/// This core's bands. The rows are spread evenly over the cores, `unit` at a time.
class Share {
 public:
  __aicore__ inline Share(const Grid& grid, int32_t unit) : band_rows_(grid.band_rows) {
    const int64_t core = AscendC::GetBlockIdx();
    const int64_t cores = AscendC::GetBlockNum();
    const int64_t each = grid.rows / unit / cores;
    const int64_t extra = grid.rows / unit % cores;
    row_ = (core * each + (core < extra ? core : extra)) * unit;
    end_ = row_ + (core < extra ? each + 1 : each) * unit;
  }

  __aicore__ inline Band band() const { return {row_, at_most(band_rows_, end_ - row_)}; }
  __aicore__ inline Band following() const {
    return {row_ + band_rows_, at_most(band_rows_, end_ - row_ - band_rows_)};
  }
  __aicore__ inline void advance() { row_ += band_rows_; }

 private:
  int32_t band_rows_;
  int64_t row_;
  int64_t end_;
};

}  // namespace onepass::ascend::kernel
