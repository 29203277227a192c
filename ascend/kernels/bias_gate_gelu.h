#pragma once

// BiasGateGelu. Bands are dealt to the cores in turn. A core takes one slice of the columns through
// all of its bands, so that slice of the bias is read once and stays in UB.

#include "kernel_operator.h"
#include "kernels/activations.h"
#include "kernels/operands.h"

namespace onepass::ascend::kernel {

class BiasGateGelu {
 public:
  __aicore__ inline BiasGateGelu(AscendC::TPipe& pipe, const GateTiling& tiling, GM_ADDR x,
                                 GM_ADDR bias)
      : tiling_(tiling),
        grid_(tiling.grid),
        bias_{bias, tiling.bias, grid_.width},
        gate_(pipe, grid_, {x, tiling.x, int64_t{2} * grid_.width}),
        up_(pipe, grid_, {x + bytes_in(tiling.x, grid_.width), tiling.x, int64_t{2} * grid_.width}),
        bias_reader_(pipe, grid_.pitch, bytes_in(tiling.bias, grid_.pitch)),
        biases_(pipe, tiling.bias != kAbsent ? 2 * grid_.pitch : 0),
        spare_(pipe, grid_.pitch),
        writer_(pipe, grid_) {}

  __aicore__ inline void run(GM_ADDR y) {
    const int64_t first = AscendC::GetBlockIdx() * grid_.band_rows;
    const int64_t step = AscendC::GetBlockNum() * grid_.band_rows;
    for (int32_t column = 0; column < grid_.width; column += grid_.pitch) {
      read_biases(column);
      for (int64_t row = first; row < grid_.rows; row += step) {
        const Tile tile = tile_of(row, column);
        writer_.write({y, tiling_.x, grid_.width}, tile, gated(tile, tile_of(row + step, column)));
      }
    }
  }

 private:
  __aicore__ inline Tile tile_of(int64_t row, int32_t column) const {
    return tile_at(grid_, {row, at_most(grid_.band_rows, grid_.rows - row)}, row, column);
  }

  /// The bias is a matrix of two rows: the gate's half, and the other.
  __aicore__ inline void read_biases(int32_t column) {
    if (bias_.type == kAbsent) return;
    const int32_t count = at_most(grid_.pitch, grid_.width - column);
    bias_reader_.read(biases_.from(0), bias_, {0, 1, column, count});
    bias_reader_.read(biases_.from(grid_.pitch), bias_, {1, 1, column, count});
  }

  __aicore__ inline Floats gated(const Tile& tile, const Tile& next) {
    const Band band{tile.row, tile.rows};
    const Floats gates = gate_.read(band, tile, next);
    const Floats ups = up_.read(band, tile, next);
    for (int32_t row = 0; row < tile.rows; ++row) {
      const Floats gate = gates[row * grid_.pitch];
      const Floats up = ups[row * grid_.pitch];
      if (bias_.type != kAbsent) {
        AscendC::Add(gate, gate, biases_.from(0), tile.columns);
        AscendC::Add(up, up, biases_.from(grid_.pitch), tile.columns);
      }
      activate(kGeluTanh, gate, spare_.from(0), tile.columns);
      AscendC::Mul(gate, gate, up, tile.columns);
    }
    return gates;
  }

  const GateTiling& tiling_;
  const Grid& grid_;
  Matrix bias_;
  Input gate_;
  Input up_;
  Reader bias_reader_;
  Buffer biases_;
  Buffer spare_;
  Writer writer_;
};

}  // namespace onepass::ascend::kernel
