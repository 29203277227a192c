#pragma once

// AddRmsNormDynamicQuantV2 where a tile holds whole rows. The scalar unit waits once a tile for the
// sums of squares, and once for each branch's absolute maxima. An instruction that needs nothing
// from a row's statistics covers the whole tile.

#include "kernel_operator.h"
#include "kernels/quantizers.h"
#include "kernels/statistics.h"

namespace onepass::ascend::kernel {

/// A row that is too long for the parameters to stay beside it shares their queue and buffer.
class QuantRows {
 public:
  __aicore__ inline QuantRows(AscendC::TPipe& pipe, const QuantTiling& tiling,
                              const QuantTensors& tensors)
      : tiling_(tiling),
        grid_(tiling.grid),
        tensors_(tensors),
        shares_(grid_.resident == 0),
        size_(grid_.tile_rows * grid_.pitch),
        share_(grid_, 1),
        x1_(pipe, grid_.pitch, shares_ ? 0 : bytes_in(tiling.x1, size_)),
        x2_(pipe, grid_.pitch, shares_ ? 0 : bytes_in(tiling.x2, size_)),
        vectors_(pipe, grid_),
        gamma_(vectors_.add(tensors.gamma, tiling.gamma, tiling.gamma_offset)),
        beta_(vectors_.add(tensors.beta, tiling.beta)),
        smooth1_(vectors_.add(tensors.smooth1, tiling.smooth1)),
        smooth2_(vectors_.add(tensors.smooth2, tiling.smooth2)),
        values_(Buffer(pipe, size_).from(0)),
        work_(Buffer(pipe, size_).from(0)),
        spare_(shares_ ? vectors_.buffer() : Buffer(pipe, size_).from(0)),
        reducer_(pipe),
        statistics_(grid_, Norm::kRms, tiling.epsilon, reducer_, spare_),
        writer_(pipe, grid_.pitch, size_ * grid_.output_bytes, shares_ ? 1 : 2),
        scalars_(pipe) {}

  __aicore__ inline void run() {
    prepare_to_encode();
    for (; share_.band().rows > 0; share_.advance()) {
      const Tile tile = first_tile(grid_, share_.band());
      statistics_.measure(*this, share_.band());
      normalize(tile);
      quantize(tile, smooth1_, rows_of(tensors_.y1, tiling_.y1), tensors_.scale1);
      quantize(tile, smooth2_, rows_of(tensors_.y2, tiling_.y2), tensors_.scale2);
    }
  }

  /// The tile of x1 + x2. The first pass also writes it out.
  __aicore__ inline Floats fetch(const Tile& tile, Pass pass) {
    if (pass != Pass::kFirst) return values_;
    const Tile next = shares_ ? Tile{} : first_tile(grid_, share_.following());
    (shares_ ? vectors_.reader() : x1_).read(values_, rows_of(tensors_.x1, tiling_.x1), tile, next);
    if (tiling_.x2 != kAbsent) {
      (shares_ ? vectors_.reader() : x2_).read(work_, rows_of(tensors_.x2, tiling_.x2), tile, next);
      const Spans spans = spans_of(tile, grid_.pitch);
      for (int32_t start = 0; start < spans.end; start += spans.step) {
        AscendC::Add(values_[start], values_[start], work_[start], spans.length);
      }
    }
    writer_.write(rows_of(tensors_.x, tiling_.x1), tile, values_);
    return values_;
  }

 private:
  __aicore__ inline Matrix rows_of(GM_ADDR data, int32_t type) const {
    return {data, type, grid_.width};
  }

  /// Turns the sum into y, writes that, and adds beta.
  __aicore__ inline void normalize(const Tile& tile) {
    const Floats gamma = vectors_.slice(gamma_, tile);
    for (int32_t row = 0; row < tile.rows; ++row) {
      const Floats y = values_[row * grid_.pitch];
      statistics_.normalize(y, row, tile.columns);
      AscendC::Mul(y, y, gamma, tile.columns);
    }
    writer_.write(rows_of(tensors_.y3, tiling_.y3), tile, values_);
    writer_.write(rows_of(tensors_.y4, tiling_.y4), tile, values_);
    if (!present(beta_)) return;
    const Floats beta = vectors_.slice(beta_, tile);
    for (int32_t start = 0; start < tile.rows * grid_.pitch; start += grid_.pitch) {
      AscendC::Add(values_[start], values_[start], beta, tile.columns);
    }
  }

  __aicore__ inline Floats smoothed(const Tile& tile, const Vector& smooth) {
    if (!present(smooth)) return values_;
    const Floats factors = vectors_.slice(smooth, tile);
    for (int32_t start = 0; start < tile.rows * grid_.pitch; start += grid_.pitch) {
      AscendC::Mul(work_[start], values_[start], factors, tile.columns);
    }
    return work_;
  }

  __aicore__ inline void quantize(const Tile& tile, const Vector& smooth, const Matrix& quantized,
                                  GM_ADDR scales) {
    if (quantized.type == kAbsent) return;
    const Floats values = smoothed(tile, smooth);
    const Spans spans = spans_of(tile, grid_.pitch);
    for (int32_t start = 0; start < spans.end; start += spans.step) {
      AscendC::Abs(spare_[start], values[start], spans.length);
    }
    for (int32_t row = 0; row < tile.rows; ++row) {
      reducer_.start_largest(row, spare_[row * grid_.pitch], tile.columns);
    }
    // The one wait then covers this buffer's last copy too.
    const Floats staged_scales = scalars_.stage();
    reducer_.wait();
    for (int32_t row = 0; row < tile.rows; ++row) {
      const float absmax = larger_absmax(tiling_.min_absmax, reducer_.result(row));
      const RowScale scale = scale_for(absmax, tiling_.largest_quantized);
      staged_scales.SetValue(row, scale.scale);
      apply_scale(work_[row * grid_.pitch], values[row * grid_.pitch], scale, tile.columns);
    }
    reducer_.release();
    scalars_.send(scales, {tile.row, tile.rows}, staged_scales);
    const Bytes staged = writer_.stage();
    for (int32_t start = 0; start < spans.end; start += spans.step) {
      encode(staged[bytes_in(quantized.type, start)], work_[start], spare_[start], quantized.type,
             spans.length);
    }
    writer_.send(quantized, tile, staged);
  }

  const QuantTiling& tiling_;
  const Grid& grid_;
  const QuantTensors& tensors_;
  bool shares_;
  int32_t size_;  ///< of a tile
  Share share_;
  Reader x1_;
  Reader x2_;
  Vectors vectors_;
  Vector gamma_;
  Vector beta_;
  Vector smooth1_;
  Vector smooth2_;
  Floats values_;
  Floats work_;
  Floats spare_;
  Reducer reducer_;
  Statistics statistics_;
  Writer writer_;
  ScalarWriter scalars_;
};

}  // namespace onepass::ascend::kernel
