#pragma once

// LayerNorm. A row is read once if it fits UB, and otherwise twice.

#include "kernel_operator.h"
#include "kernels/statistics.h"

namespace onepass::ascend::kernel {

class LayerNorm {
 public:
  __aicore__ inline LayerNorm(AscendC::TPipe& pipe, const LayerNormTiling& tiling, GM_ADDR x,
                              GM_ADDR gamma, GM_ADDR beta)
      : tiling_(tiling),
        grid_(tiling.grid),
        share_(grid_, 1),
        x_(pipe, grid_, {x, tiling.x, grid_.width}),
        vectors_(pipe, grid_),
        gamma_(vectors_.add(gamma, tiling.gamma, tiling.gamma_offset)),
        beta_(vectors_.add(beta, tiling.beta)),
        spare_(pipe, grid_.pitch),
        reducer_(pipe),
        statistics_(grid_, Norm::kLayer, tiling.epsilon, reducer_, spare_.from(0)),
        writer_(pipe, grid_),
        scalars_(pipe) {}

  __aicore__ inline void run(GM_ADDR y, GM_ADDR mean, GM_ADDR variance) {
    for (; share_.band().rows > 0; share_.advance()) {
      const Band band = share_.band();
      statistics_.measure(*this, band);
      if (tiling_.stats != kAbsent) statistics_.write(scalars_, mean, variance, band);
      for (Tile tile = first_tile(grid_, band); tile.rows > 0;
           tile = next_tile(grid_, band, tile)) {
        const Floats x = fetch(tile, Pass::kLast);
        for (int32_t row = 0; row < tile.rows; ++row) apply(x[row * grid_.pitch], row, tile);
        writer_.write({y, tiling_.y, grid_.width}, tile, x);
      }
    }
  }

  __aicore__ inline Floats fetch(const Tile& tile, Pass pass) {
    return revisit(x_, grid_, share_, tile, pass);
  }

 private:
  __aicore__ inline void apply(const Floats& x, int32_t row, const Tile& tile) {
    statistics_.normalize(x, row, tile.columns);
    if (present(gamma_)) {
      AscendC::Mul(x, x, vectors_.slice(gamma_, tile), tile.columns);
    } else if (tiling_.gamma_offset != 0) {
      AscendC::Muls(x, x, 1 + tiling_.gamma_offset, tile.columns);
    }
    if (present(beta_)) AscendC::Add(x, x, vectors_.slice(beta_, tile), tile.columns);
  }

  const LayerNormTiling& tiling_;
  const Grid& grid_;
  Share share_;
  Input x_;
  Vectors vectors_;
  Vector gamma_;
  Vector beta_;
  Buffer spare_;
  Reducer reducer_;
  Statistics statistics_;
  Writer writer_;
  ScalarWriter scalars_;
};

}  // namespace onepass::ascend::kernel
