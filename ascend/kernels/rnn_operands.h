#pragma once

// Makes the Cube's operands for DynamicRNNV2, on a vector core.

#include "kernel_operator.h"
#include "kernels/quantizers.h"
#include "kernels/transfers.h"

namespace onepass::ascend::kernel {

class RnnOperands {
 public:
  /// `spare` has room for three slices of `pitch` floats.
  __aicore__ inline RnnOperands(AscendC::TPipe& pipe, int32_t pitch, Reader& reader, Writer& writer,
                                const Floats& spare)
      : pitch_(pitch),
        reader_(reader),
        writer_(writer),
        reducer_(pipe),
        values_(spare),
        work_(spare[pitch]),
        factors_(spare[2 * pitch]) {}

  /// Writes a row as the sum of `parts` rows, each `part_rows` below the last. Two of float16, or
  /// three of bfloat16, hold all of a float32 that matters.
  __aicore__ inline void split(const Matrix& to, int64_t row, const Floats& from, int32_t parts,
                               int32_t part_rows) {
    for (Tile tile = slice_of(to, row, 0); tile.columns > 0; tile = next_slice(to, tile)) {
      Floats rest = from[tile.column];
      for (int32_t part = 0; part < parts; ++part) {
        const Bytes staged = writer_.stage();
        narrow(staged, rest, to.type, tile.columns);
        if (part + 1 < parts) {
          widen(work_, staged, to.type, tile.columns);
          AscendC::Sub(values_, rest, work_, tile.columns);
          rest = values_;
        }
        writer_.send(to, {row + int64_t{part} * part_rows, 1, tile.column, tile.columns}, staged);
      }
    }
  }

  /// Quantizes a row that is in UB, and returns its scale.
  __aicore__ inline float quantize(const Matrix& to, int64_t row, const Floats& from) {
    float absmax = 0;
    for (Tile tile = slice_of(to, row, 0); tile.columns > 0; tile = next_slice(to, tile)) {
      AscendC::Abs(work_, from[tile.column], tile.columns);
      absmax = larger_absmax(absmax, reducer_.largest(work_, tile.columns));
    }
    const RowScale scale = scale_for(absmax, kLargestInt8);
    for (Tile tile = slice_of(to, row, 0); tile.columns > 0; tile = next_slice(to, tile)) {
      apply_scale(values_, from[tile.column], scale, tile.columns);
      send_quantized(to, tile);
    }
    return scale.scale;
  }

  /// Quantizes `depth` rows with a scale for each column. All vector cores share the columns.
  __aicore__ inline void quantize_columns(const Matrix& to, GM_ADDR scales, const Matrix& from,
                                          int32_t depth) {
    const auto width = static_cast<int32_t>(from.stride);
    const auto cores = static_cast<int32_t>(kVectorCores * AscendC::GetBlockNum());
    const int32_t each = at_most(pitch_, (width / cores / kLanes + 1) * kLanes);
    for (auto column = static_cast<int32_t>(AscendC::GetBlockIdx()) * each; column < width;
         column += cores * each) {
      const int32_t count = at_most(each, width - column);
      AscendC::Duplicate(factors_, kSmallestAbsmax, count);
      for (int32_t k = 0; k < depth; ++k) {
        reader_.read(values_, from, {k, 1, column, count});
        AscendC::Abs(values_, values_, count);
        AscendC::Max(factors_, factors_, values_, count);
      }
      AscendC::Duplicate(work_, kLargestInt8, count);
      AscendC::Div(values_, factors_, work_, count);
      writer_.write({scales, kFloat32, width}, {0, 1, column, count}, values_);
      AscendC::Div(factors_, work_, factors_, count);
      for (int32_t k = 0; k < depth; ++k) {
        reader_.read(values_, from, {k, 1, column, count});
        AscendC::Mul(values_, values_, factors_, count);
        send_quantized(to, {k, 1, column, count});
      }
    }
  }

 private:
  __aicore__ inline Tile slice_of(const Matrix& matrix, int64_t row, int32_t column) const {
    return {row, 1, column, at_most(pitch_, matrix.stride - column)};
  }
  __aicore__ inline Tile next_slice(const Matrix& matrix, const Tile& tile) const {
    return slice_of(matrix, tile.row, tile.column + pitch_);
  }

  __aicore__ inline void send_quantized(const Matrix& to, const Tile& tile) {
    const Bytes staged = writer_.stage();
    encode(staged, values_, work_, kInt8, tile.columns);
    writer_.send(to, tile, staged);
  }

  int32_t pitch_;
  Reader& reader_;
  Writer& writer_;
  Reducer reducer_;
  Floats values_;
  Floats work_;
  Floats factors_;
};

}  // namespace onepass::ascend::kernel
