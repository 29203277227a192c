#pragma once

// GroupNorm over [N, C, *]. A band is one group of one sample, and a row is one channel, padded in
// UB so that each starts on a 32-byte boundary. A group that fits UB is read once, and goes
// through the function of local_group_norm.h. Any other is read twice.

#include "kernel_operator.h"
#include "kernels/activations.h"
#include "kernels/local_group_norm.h"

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

  /// Leaves the values of a whole group in UB instead.
  __aicore__ inline void read_all(const Floats& to, const ChannelValues& from, const Band& group) {
    if (from.type == kAbsent) return AscendC::Duplicate(to, from.otherwise, group.rows);
    for (int32_t row = 0; row < group.rows; row += kMaxTileRows) {
      reader_.read(to[row], {from.data, from.type, 1},
                   {(group.row + row) % from.size, 1, 0, at_most(kMaxTileRows, group.rows - row)});
    }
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
      : pipe_(pipe),
        tiling_(tiling),
        grid_(tiling.grid),
        share_(grid_, grid_.band_rows),
        x_(pipe, grid_, {x, tiling.x, grid_.width}),
        gamma_{gamma, tiling.gamma, tiling.gamma_size, 1},
        beta_{beta, tiling.beta, tiling.beta_size, 0},
        bias_{bias, tiling.bias, tiling.bias_size, 0},
        channels_(pipe),
        scratch_(pipe, kReducerFloats + grid_.pitch),
        spare_(scratch_.from(kReducerFloats)),
        reducer_(pipe, scratch_.from(0)),
        statistics_(grid_, Norm::kGroup, tiling.epsilon, reducer_, spare_),
        affine_(pipe, x_.stays() ? 2 * padded_channels() + 2 * kOneBlock : 0),
        writer_(pipe, grid_),
        scalars_(pipe) {}

  __aicore__ inline void run(GM_ADDR y, GM_ADDR mean, GM_ADDR variance) {
    for (; share_.band().rows > 0; share_.advance()) {
      const Band group = share_.band();
      const Band where{group.row / group.rows, 1};
      if (x_.stays()) {
        normalize_in_ub(group);
      } else {
        statistics_.measure(*this, group);
      }
      if (tiling_.stats != kAbsent) {
        scalars_.write(mean, where,
                       {{x_.stays() ? local_mean().GetValue(0) : statistics_.mean(0)}});
        scalars_.write(variance, where,
                       {{x_.stays() ? local_variance().GetValue(0) : statistics_.variance(0)}});
      }
      for (Tile tile = first_tile(grid_, group); tile.rows > 0;
           tile = next_tile(grid_, group, tile)) {
        const Floats values = x_.stays() ? x_.place(group, tile) : normalized(tile);
        for (int32_t row = 0; row < tile.rows; ++row) {
          activate(tiling_.activation, values[row * grid_.pitch], spare_, tile.columns);
        }
        writer_.write({y, tiling_.x, grid_.width}, tile, values);
      }
    }
  }

  /// A tile of x + bias.
  __aicore__ inline Floats fetch(const Tile& tile, Pass pass) {
    const Floats x = revisit(x_, grid_, share_, tile, pass);
    if (bias_.type == kAbsent) return x;
    const PerRow<float> bias = channels_.read(bias_, tile);
    for (int32_t row = 0; row < tile.rows; ++row) {
      AscendC::Adds(x[row * grid_.pitch], x[row * grid_.pitch], bias.at[row], tile.columns);
    }
    return x;
  }

 private:
  /// The floats in 32 bytes.
  static constexpr int32_t kOneBlock = 8;

  __aicore__ inline int32_t padded_channels() const {
    return (grid_.band_rows + kOneBlock - 1) / kOneBlock * kOneBlock;
  }
  __aicore__ inline Floats local_mean() { return affine_.from(2 * padded_channels()); }
  __aicore__ inline Floats local_variance() { return local_mean()[kOneBlock]; }

  __aicore__ inline void normalize_in_ub(const Band& group) {
    const Floats gamma = affine_.from(0);
    const Floats beta = affine_.from(padded_channels());
    channels_.read_all(gamma, gamma_, group);
    channels_.read_all(beta, beta_, group);
    AscendC::Adds(gamma, gamma, tiling_.gamma_offset, group.rows);
    for (Tile tile = first_tile(grid_, group); tile.rows > 0;
         tile = next_tile(grid_, group, tile)) {
      fetch(tile, Pass::kFirst);
    }
    const Floats x = x_.place(group, first_tile(grid_, group));
    group_norm<float, true>(pipe_, x, local_mean(), local_variance(), x, gamma, beta,
                            scratch_.from(0).ReinterpretCast<uint8_t>(), tiling_.local);
  }

  __aicore__ inline Floats normalized(const Tile& tile) {
    const PerRow<float> gamma = channels_.read(gamma_, tile);
    const PerRow<float> beta = channels_.read(beta_, tile);
    const Floats values = fetch(tile, Pass::kLast);
    for (int32_t row = 0; row < tile.rows; ++row) {
      const Floats x = values[row * grid_.pitch];
      statistics_.normalize(x, row, tile.columns);
      AscendC::Muls(x, x, gamma.at[row] + tiling_.gamma_offset, tile.columns);
      AscendC::Adds(x, x, beta.at[row], tile.columns);
    }
    return values;
  }

  AscendC::TPipe& pipe_;
  const GroupNormTiling& tiling_;
  const Grid& grid_;
  Share share_;
  Input x_;
  ChannelValues gamma_;
  ChannelValues beta_;
  ChannelValues bias_;
  ChannelReader channels_;
  Buffer scratch_;
  Floats spare_;
  Reducer reducer_;
  Statistics statistics_;
  Buffer affine_;  ///< the group's gamma, beta, mean and variance
  Writer writer_;
  ScalarWriter scalars_;
};

}  // namespace onepass::ascend::kernel
