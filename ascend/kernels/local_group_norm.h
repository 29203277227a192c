#pragma once

// GroupNorm for other kernels to call, on tensors that are in UB already. host/local_group_norm.h
// makes its tiling, and tells how large a temporary buffer it needs.

#include "kernel_operator.h"
#include "kernels/statistics.h"

namespace onepass::ascend::kernel {

/// Brings a slice of a channel into float32.
template <class T, bool kReuseSource>
class LocalChannels {
 public:
  __aicore__ inline LocalChannels(const AscendC::LocalTensor<T>& x, int32_t pitch,
                                  const Floats& work)
      : x_(x), pitch_(pitch), work_(work) {}

  __aicore__ inline int32_t start_of(const Tile& tile) const {
    return static_cast<int32_t>(tile.row) * pitch_ + tile.column;
  }

  __aicore__ inline Floats fetch(const Tile& tile, Pass /*pass*/) const {
    if constexpr (kReuseSource) {
      return x_[start_of(tile)];
    } else {
      widen(work_, x_[start_of(tile)].template ReinterpretCast<uint8_t>(), kType, tile.columns);
      return work_;
    }
  }

  static constexpr int32_t kType = sizeof(T) == kFloatBytes ? kFloat32 : kFloat16;

 private:
  AscendC::LocalTensor<T> x_;
  int32_t pitch_;
  Floats work_;
};

/// x and y are [N, C, pixels], with each channel `tiling.pitch` elements after the last, and y may
/// be x. gamma and beta are [C], and mean and variance [N, groups]. T is half or float.
///
/// With kReuseSource, which is for float, x is overwritten and the temporary buffer is smaller. The
/// vector pipe must be free to use all the tensors, and may go on to use the results.
template <class T, bool kReuseSource = false>
__aicore__ inline void group_norm(AscendC::TPipe& pipe, const AscendC::LocalTensor<T>& y,
                                  const AscendC::LocalTensor<T>& mean,
                                  const AscendC::LocalTensor<T>& variance,
                                  const AscendC::LocalTensor<T>& x,
                                  const AscendC::LocalTensor<T>& gamma,
                                  const AscendC::LocalTensor<T>& beta, const Bytes& temporary,
                                  const LocalGroupNormTiling& tiling) {
  static_assert(!kReuseSource || sizeof(T) == kFloatBytes, "only a float source can be reused");
  using Channels = LocalChannels<T, kReuseSource>;
  const Floats scratch = temporary.ReinterpretCast<float>();
  const Floats spare = scratch[kReducerFloats];
  const Grid& grid = tiling.grid;
  Channels channels(x, tiling.pitch, kReuseSource ? spare : spare[tiling.spare]);
  Reducer reducer(pipe, scratch);
  Statistics statistics(grid, Norm::kGroup, tiling.epsilon, reducer, spare);
  for (int32_t index = 0; index < grid.rows / grid.band_rows; ++index) {
    const Band group{int64_t{index} * grid.band_rows, grid.band_rows};
    statistics.measure(channels, group);
    mean.SetValue(index, static_cast<T>(statistics.mean(0)));
    variance.SetValue(index, static_cast<T>(statistics.variance(0)));
    for (Tile tile = first_tile(grid, group); tile.rows > 0; tile = next_tile(grid, group, tile)) {
      const auto channel = static_cast<int32_t>(tile.row % tiling.channels);
      const Floats values = channels.fetch(tile, Pass::kLast);
      statistics.normalize(values, 0, tile.columns);
      AscendC::Muls(values, values, static_cast<float>(gamma.GetValue(channel)), tile.columns);
      // The last instruction writes y, so that a float result takes no copy.
      const auto shift = static_cast<float>(beta.GetValue(channel));
      if constexpr (Channels::kType == kFloat32) {
        AscendC::Adds(y[channels.start_of(tile)], values, shift, tile.columns);
      } else {
        AscendC::Adds(values, values, shift, tile.columns);
        AscendC::Cast(y[channels.start_of(tile)], values, AscendC::RoundMode::CAST_RINT,
                      tile.columns);
      }
    }
  }
  order<AscendC::HardEvent::S_V>(pipe);
}

}  // namespace onepass::ascend::kernel
