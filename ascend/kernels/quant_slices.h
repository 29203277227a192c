#pragma once

// AddRmsNormDynamicQuantV2 for a row that arrives in slices, in three sweeps: the sum and its
// squares; y and the absolute maximum of each branch; the quantized values. x1 and x2 are read
// once. Between sweeps the float32 sum stays in UB, or under slice_d in the core's row of the
// workspace.

#include "kernel_operator.h"
#include "kernels/quantizers.h"
#include "kernels/statistics.h"

namespace onepass::ascend::kernel {

class QuantSlices {
 public:
  __aicore__ inline QuantSlices(AscendC::TPipe& pipe, const QuantTiling& tiling,
                                const QuantTensors& tensors)
      : pipe_(pipe),
        tiling_(tiling),
        grid_(tiling.grid),
        tensors_(tensors),
        share_(grid_, 1),
        sum_(pipe, grid_, rows_of(tensors.x1, tiling.x1)),
        x2_(pipe, grid_.pitch, bytes_in(tiling.x2, grid_.pitch)),
        spilled_(pipe, grid_.pitch, sum_.stays() ? 0 : grid_.pitch * kFloatBytes),
        vectors_(pipe, grid_),
        gamma_(vectors_.add(tensors.gamma, tiling.gamma, tiling.gamma_offset)),
        beta_(vectors_.add(tensors.beta, tiling.beta)),
        first_(branch_of(tensors.smooth1, tiling.smooth1, tensors.y1, tiling.y1, tensors.scale1)),
        second_(branch_of(tensors.smooth2, tiling.smooth2, tensors.y2, tiling.y2, tensors.scale2)),
        work_(pipe, grid_.pitch),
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
      choose_scale(first_, band);
      choose_scale(second_, band);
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
  struct Branch {
    Vector smooth;
    Matrix quantized;
    GM_ADDR scales;
    float absmax;
    RowScale scale;
  };

  __aicore__ inline Matrix rows_of(GM_ADDR data, int32_t type) const {
    return {data, type, grid_.width};
  }

  __aicore__ inline Branch branch_of(GM_ADDR smooth, int32_t smooth_type, GM_ADDR quantized,
                                     int32_t quantized_type, GM_ADDR scales) {
    return {vectors_.add(smooth, smooth_type), rows_of(quantized, quantized_type), scales, {}, {}};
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
      AscendC::Add(sum, sum, work_.from(0), tile.columns);
    }
    writer_.write(rows_of(tensors_.x, tiling_.x1), tile, sum);
    if (!sum_.stays()) writer_.write(workspace(), tile, sum);
    return sum;
  }

  /// Turns a slice of the sum into y, in place.
  __aicore__ inline Floats normalized(const Tile& tile) {
    const Floats y = fetch(tile, Pass::kAgain);
    statistics_.normalize(y, 0, tile.columns);
    AscendC::Mul(y, y, vectors_.slice(gamma_, tile), tile.columns);
    return y;
  }

  /// Turns a slice of y into y + beta, in place.
  __aicore__ inline Floats shifted(const Floats& y, const Tile& tile) {
    if (present(beta_)) AscendC::Add(y, y, vectors_.slice(beta_, tile), tile.columns);
    return y;
  }

  /// A slice of y + beta, times the branch's smoothing.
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
      find_absmax(first_, values, tile);
      find_absmax(second_, values, tile);
    }
  }

  __aicore__ inline void find_absmax(Branch& branch, const Floats& values, const Tile& tile) {
    if (branch.quantized.type == kAbsent) return;
    AscendC::Abs(spare_.from(0), smoothed(branch, values, tile), tile.columns);
    branch.absmax = larger_absmax(tile.column == 0 ? tiling_.min_absmax : branch.absmax,
                                  reducer_.largest(spare_.from(0), tile.columns));
  }

  __aicore__ inline void choose_scale(Branch& branch, const Band& band) {
    if (branch.quantized.type == kAbsent) return;
    branch.scale = scale_for(branch.absmax, tiling_.largest_quantized);
    scalars_.write(branch.scales, band, {{branch.scale.scale}});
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
    apply_scale(work_.from(0), smoothed(branch, values, tile), branch.scale, tile.columns);
    encode(staged, work_.from(0), spare_.from(0), type, tile.columns);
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
