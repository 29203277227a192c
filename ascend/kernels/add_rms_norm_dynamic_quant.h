#pragma once

// AddRmsNormDynamicQuantV2, in three sweeps over a band: the sum and its squares; y and the
// absolute maximum of each branch; the quantized values. Under every tiling x1 and x2 are read
// once. Between sweeps the float32 sum stays in UB, or under slice_d in the core's row of the
// workspace.

#include "kernel_operator.h"
#include "kernels/encoders.h"
#include "kernels/statistics.h"

namespace onepass::ascend::kernel {

struct QuantTensors {
  GM_ADDR x1;
  GM_ADDR x2;
  GM_ADDR gamma;
  GM_ADDR smooth1;
  GM_ADDR smooth2;
  GM_ADDR beta;
  GM_ADDR y1;
  GM_ADDR y2;
  GM_ADDR y3;
  GM_ADDR y4;
  GM_ADDR x;
  GM_ADDR scale1;
  GM_ADDR scale2;
  GM_ADDR workspace;
};

class AddRmsNormDynamicQuant {
 public:
  __aicore__ inline AddRmsNormDynamicQuant(AscendC::TPipe& pipe, const QuantTiling& tiling,
                                           const QuantTensors& tensors)
      : pipe_(pipe),
        tiling_(tiling),
        grid_(tiling.grid),
        tensors_(tensors),
        share_(grid_, 1),
        sum_(pipe, grid_, rows_of(tensors.x1, tiling.x1)),
        x2_(pipe, grid_.pitch, bytes_in(tiling.x2, grid_.tile_rows * grid_.pitch)),
        spilled_(pipe, grid_.pitch, sum_.stays() ? 0 : grid_.pitch * kFloatBytes),
        vectors_(pipe, grid_),
        gamma_(vectors_.add(tensors.gamma, tiling.gamma, tiling.gamma_offset)),
        beta_(vectors_.add(tensors.beta, tiling.beta)),
        first_(branch_of(tensors.smooth1, tiling.smooth1, tensors.y1, tiling.y1, tensors.scale1)),
        second_(branch_of(tensors.smooth2, tiling.smooth2, tensors.y2, tiling.y2, tensors.scale2)),
        work_(pipe, grid_.tile_rows * grid_.pitch),
        spare_(pipe, grid_.pitch),
        reducer_(pipe),
        statistics_(grid_, Norm::kRms, tiling.epsilon, reducer_, spare_.from(0)),
        writer_(pipe, grid_),
        scalars_(pipe) {}

  __aicore__ inline void run() {
    prepare_to_encode();
    for (; share_.band().rows > 0; share_.advance()) {
      const Band band = share_.band();
      statistics_.measure(*this, band);
      normalize(band);
      choose_scales(first_, band);
      choose_scales(second_, band);
      quantize(band);
    }
  }

  /// A tile of x1 + x2. The first pass also writes it out.
  __aicore__ inline Floats fetch(const Tile& tile, Pass pass) {
    const Band band = share_.band();
    if (pass == Pass::kFirst) return add(band, tile);
    const Floats sum = sum_.place(band, tile);
    if (sum_.stays()) return sum;
    // No queue orders a write to global memory against a read of it.
    if (tile.column == 0) order<AscendC::HardEvent::MTE3_MTE2>(pipe_);
    spilled_.read(sum, workspace(), tile, next_tile(grid_, band, tile));
    return sum;
  }

 private:
  /// Below this absolute maximum, a row counts as zeros.
  static constexpr float kSmallestAbsmax = 1e-30F;

  struct Branch {
    Vector smooth;
    Matrix quantized;
    GM_ADDR scales;
    PerRow<float> absmaxes;
    PerRow<float> multipliers;  ///< 0 for a row whose quantized values are all 0
  };

  __aicore__ inline Matrix rows_of(GM_ADDR data, int32_t type) const {
    return {data, type, grid_.width};
  }

  __aicore__ inline Branch branch_of(GM_ADDR smooth, int32_t smooth_type, GM_ADDR quantized,
                                     int32_t code_type, GM_ADDR scales) {
    return {vectors_.add(smooth, smooth_type), rows_of(quantized, code_type), scales, {}, {}};
  }

  /// With a stride of 0, every row of this core's lands in the same place.
  __aicore__ inline Matrix workspace() const {
    return {tensors_.workspace + AscendC::GetBlockIdx() * grid_.padded_width * kFloatBytes,
            kFloat32, 0};
  }

  __aicore__ inline Floats add(const Band& band, const Tile& tile) {
    const Tile next = next_tile(grid_, band, tile, share_.following());
    const Floats sum = sum_.read(band, tile, next);
    if (tiling_.x2 != kAbsent) {
      x2_.read(work_.from(0), rows_of(tensors_.x2, tiling_.x2), tile, next);
      for (int32_t start = 0; start < tile.rows * grid_.pitch; start += grid_.pitch) {
        AscendC::Add(sum[start], sum[start], work_.from(start), tile.columns);
      }
    }
    writer_.write(rows_of(tensors_.x, tiling_.x1), tile, sum);
    if (!sum_.stays()) writer_.write(workspace(), tile, sum);
    return sum;
  }

  /// Turns a tile of the sum into y, in place.
  __aicore__ inline Floats normalized(const Tile& tile) {
    const Floats values = fetch(tile, Pass::kAgain);
    for (int32_t row = 0; row < tile.rows; ++row) {
      const Floats y = values[row * grid_.pitch];
      statistics_.normalize(y, row, tile.columns);
      AscendC::Mul(y, y, vectors_.slice(gamma_, tile), tile.columns);
    }
    return values;
  }

  /// Turns a tile of y into y + beta, in place.
  __aicore__ inline Floats shifted(const Floats& y, const Tile& tile) {
    if (!present(beta_)) return y;
    for (int32_t start = 0; start < tile.rows * grid_.pitch; start += grid_.pitch) {
      AscendC::Add(y[start], y[start], vectors_.slice(beta_, tile), tile.columns);
    }
    return y;
  }

  /// One row of a tile of y + beta, times the branch's smoothing.
  __aicore__ inline Floats smoothed(const Branch& branch, const Floats& row, const Tile& tile) {
    if (!present(branch.smooth)) return row;
    AscendC::Mul(work_.from(0), row, vectors_.slice(branch.smooth, tile), tile.columns);
    return work_.from(0);
  }

  __aicore__ inline void normalize(const Band& band) {
    for (Tile tile = first_tile(grid_, band); tile.rows > 0; tile = next_tile(grid_, band, tile)) {
      const Floats y = normalized(tile);
      writer_.write(rows_of(tensors_.y3, tiling_.y3), tile, y);
      writer_.write(rows_of(tensors_.y4, tiling_.y4), tile, y);
      const Floats values = shifted(y, tile);
      find_absmaxes(first_, values, tile);
      find_absmaxes(second_, values, tile);
    }
  }

  __aicore__ inline void find_absmaxes(Branch& branch, const Floats& values, const Tile& tile) {
    if (branch.quantized.type == kAbsent) return;
    for (int32_t row = 0; row < tile.rows; ++row) {
      AscendC::Abs(spare_.from(0), smoothed(branch, values[row * grid_.pitch], tile), tile.columns);
      const float absmax = reducer_.largest(spare_.from(0), tile.columns);
      float& total = branch.absmaxes.at[row];
      if (tile.column == 0) total = tiling_.min_absmax;
      if (absmax > total || !is_finite(absmax)) total = absmax;
    }
  }

  __aicore__ inline void choose_scales(Branch& branch, const Band& band) {
    if (branch.quantized.type == kAbsent) return;
    PerRow<float> scales{};
    for (int32_t row = 0; row < band.rows; ++row) {
      const float absmax = branch.absmaxes.at[row];
      const bool usable = is_finite(absmax) && absmax >= kSmallestAbsmax;
      // Times zero, a absolute maximum that is too small gives 0, and one that is not finite gives
      // NaN.
      scales.at[row] = usable ? absmax / tiling_.largest_quantized : absmax * 0;
      branch.multipliers.at[row] = usable ? tiling_.largest_quantized / absmax : 0;
    }
    scalars_.write(branch.scales, band, scales);
  }

  __aicore__ inline void quantize(const Band& band) {
    for (Tile tile = first_tile(grid_, band); tile.rows > 0; tile = next_tile(grid_, band, tile)) {
      const Floats values = sum_.stays() ? sum_.place(band, tile) : shifted(normalized(tile), tile);
      write_quantized(first_, values, tile);
      write_quantized(second_, values, tile);
    }
  }

  __aicore__ inline void write_quantized(const Branch& branch, const Floats& values,
                                         const Tile& tile) {
    const int32_t type = branch.quantized.type;
    if (type == kAbsent) return;
    const Bytes staged = writer_.stage();
    for (int32_t row = 0; row < tile.rows; ++row) {
      const int32_t start = row * grid_.pitch;
      const float multiplier = branch.multipliers.at[row];
      if (multiplier == 0) {
        AscendC::Duplicate(work_.from(0), 0.0F, tile.columns);
      } else {
        AscendC::Muls(work_.from(0), smoothed(branch, values[start], tile), multiplier,
                      tile.columns);
      }
      encode(staged[bytes_in(type, start)], work_.from(0), spare_.from(0), type, tile.columns);
    }
    writer_.send(branch.quantized, tile, staged);
  }

  AscendC::TPipe& pipe_;
  const QuantTiling& tiling_;
  const Grid& grid_;
  const QuantTensors& tensors_;
  Share share_;
  Input sum_;
  Reader x2_;
  Reader spilled_;
  Vectors vectors_;
  Vector gamma_;
  Vector beta_;
  Branch first_;
  Branch second_;
  Buffer work_;
  Buffer spare_;
  Reducer reducer_;
  Statistics statistics_;
  Writer writer_;
  ScalarWriter scalars_;
};

}  // namespace onepass::ascend::kernel
