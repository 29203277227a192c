#pragma once

// GroupNorm over [N, C, *]. A band is one group of one sample, and a row is one channel, padded in
// UB so that each starts on a 32-byte boundary. A group is read once if it fits UB, or else twice.

#include "kernel_operator.h"
#include "kernels/activations.h"
#include "kernels/statistics.h"

namespace onepass::ascend::kernel {

/// A parameter of shape [C] or [N, C].
struct ChannelValues {
  GM_ADDR data;
  int32_t type;
  int64_t size;
  float otherwise;  ///< every value, if it is absent
};

/// Brings the values of a tile's channels to the scalar unit.
class ChannelReader {
 public:
  __aicore__ inline explicit ChannelReader(AscendC::TPipe& pipe)
      : pipe_(pipe),
        reader_(pipe, kMaxTileRows, kMaxTileRows * kFloatBytes),
        values_(pipe, kMaxTileRows) {}

  __aicore__ inline PerRow<float> read(const ChannelValues& from, const Tile& tile) {
    PerRow<float> result{};
    if (from.type == kAbsent) {
      for (int32_t row = 0; row < tile.rows; ++row) result.at[row] = from.otherwise;
      return result;
    }
    const Floats values = values_.from(0);
    reader_.read(values, {from.data, from.type, 1}, {tile.row % from.size, 1, 0, tile.rows});
    order<AscendC::HardEvent::V_S>(pipe_);
    for (int32_t row = 0; row < tile.rows; ++row) result.at[row] = values.GetValue(row);
    order<AscendC::HardEvent::S_V>(pipe_);
    return result;
  }

 private:
  AscendC::TPipe& pipe_;
  Reader reader_;
  Buffer values_;
};

class GroupNorm {
 public:
  __aicore__ inline GroupNorm(AscendC::TPipe& pipe, const GroupNormTiling& tiling, GM_ADDR x,
                              GM_ADDR gamma, GM_ADDR beta, GM_ADDR bias)
      : tiling_(tiling),
        grid_(tiling.grid),
        share_(grid_, grid_.band_rows),
        x_(pipe, grid_, {x, tiling.x, grid_.width}),
        gamma_{gamma, tiling.gamma, tiling.gamma_size, 1},
        beta_{beta, tiling.beta, tiling.beta_size, 0},
        bias_{bias, tiling.bias, tiling.bias_size, 0},
        channels_(pipe),
        spare_(pipe, grid_.pitch),
        reducer_(pipe),
        statistics_(grid_, Norm::kGroup, tiling.epsilon, reducer_, spare_.from(0)),
        writer_(pipe, grid_),
        scalars_(pipe) {}

  __aicore__ inline void run(GM_ADDR y, GM_ADDR mean, GM_ADDR variance) {
    for (; share_.band().rows > 0; share_.advance()) {
      const Band group = share_.band();
      statistics_.measure(*this, group);
      if (tiling_.stats != kAbsent) {
        statistics_.write(scalars_, mean, variance, {group.row / group.rows, 1});
      }
      for (Tile tile = first_tile(grid_, group); tile.rows > 0;
           tile = next_tile(grid_, group, tile)) {
        writer_.write({y, tiling_.x, grid_.width}, tile, normalized(tile));
      }
    }
  }

  /// A tile of x + bias.
  __aicore__ inline Floats fetch(const Tile& tile, Pass pass) {
    const Floats x = revisit(x_, grid_, share_, tile, pass);
    if (bias_.type == kAbsent || (x_.stays() && pass != Pass::kFirst)) return x;
    const PerRow<float> bias = channels_.read(bias_, tile);
    for (int32_t row = 0; row < tile.rows; ++row) {
      AscendC::Adds(x[row * grid_.pitch], x[row * grid_.pitch], bias.at[row], tile.columns);
    }
    return x;
  }

 private:
  __aicore__ inline Floats normalized(const Tile& tile) {
    const PerRow<float> gamma = channels_.read(gamma_, tile);
    const PerRow<float> beta = channels_.read(beta_, tile);
    const Floats values = fetch(tile, Pass::kLast);
    for (int32_t row = 0; row < tile.rows; ++row) {
      const Floats x = values[row * grid_.pitch];
      statistics_.normalize(x, row, tile.columns);
      AscendC::Muls(x, x, gamma.at[row] + tiling_.gamma_offset, tile.columns);
      AscendC::Adds(x, x, beta.at[row], tile.columns);
      activate(tiling_.activation, x, spare_.from(0), tile.columns);
    }
    return values;
  }

  const GroupNormTiling& tiling_;
  const Grid& grid_;
  Share share_;
  Input x_;
  ChannelValues gamma_;
  ChannelValues beta_;
  ChannelValues bias_;
  ChannelReader channels_;
  Buffer spare_;
  Reducer reducer_;
  Statistics statistics_;
  Writer writer_;
  ScalarWriter scalars_;
};

}  // namespace onepass::ascend::kernel
