#pragma once

// Up to 16 rows times a row-major matrix of weights, on the Cube unit.
//
// The rows go to L1 whole, as NZ. The weights are cut into tiles, and a tile into strips of as many
// rows as a square has, which is what LoadDataWithTranspose turns into L0B's order.

#include "kernel_operator.h"
#include "kernels/tiles.h"

namespace onepass::ascend::kernel {

__aicore__ inline int32_t rounded_up(int32_t value, int32_t unit) {
  return (value + unit - 1) / unit * unit;
}

template <class T>
__aicore__ inline AscendC::GlobalTensor<T> global_at(GM_ADDR address) {
  AscendC::GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

/// T is half, bfloat16_t or float with a float Sum, or int8_t with int32_t.
template <class T, class Sum>
class CubeProduct {
 public:
  using Elements = AscendC::LocalTensor<T>;

  /// A matrix of `depth` rows. It is in L1 from keep() to drop(), or else passes a tile at a time.
  struct Weights {
    GM_ADDR data;
    int32_t depth;
    bool kept = false;
    Elements in_l1{};
    AscendC::TQue<AscendC::TPosition::B1, 1> queue{};
  };

  /// The left operand is the sum of `parts` matrices, which are `part_stride` elements apart.
  struct Rows {
    GM_ADDR data;
    int32_t rows;
    int32_t parts;
    int32_t part_stride;
  };

  __aicore__ inline CubeProduct(AscendC::TPipe& pipe, int32_t columns, int32_t rows_bytes,
                                bool streams)
      : pipe_(pipe), columns_(columns) {
    pipe.InitBuffer(rows_, 2, rows_bytes);
    if (streams) pipe.InitBuffer(tiles_, 2, kCubeTileBytes);
    pipe.InitBuffer(left_, 2, kFractalRows * kCubeDepthBytes);
    pipe.InitBuffer(right_, 2, kCubeTileBytes);
    pipe.InitBuffer(sums_, 2, kFractalRows * kCubeColumns * kFloatBytes);
  }

  __aicore__ inline void keep(Weights& weights) {
    const int32_t size = rounded_up(weights.depth, kSquare) * rounded_up(columns_, kSquare);
    pipe_.InitBuffer(weights.queue, 1, size * sizeof(T));
    const Elements all = weights.queue.template AllocTensor<T>();
    for (int32_t column = 0; column < columns_; column += kCubeColumns) {
      for (int32_t k = 0; k < weights.depth; k += kDepth) {
        const Tile tile = tile_of(weights, k, column);
        copy_tile(all[start_of(weights, tile)], weights, tile);
      }
    }
    weights.queue.EnQue(all);
    weights.in_l1 = weights.queue.template DeQue<T>();
    weights.kept = true;
  }

  __aicore__ inline void drop(Weights& weights) {
    if (weights.kept) weights.queue.FreeTensor(weights.in_l1);
  }

  /// Writes rows of sums that are `stride` apart, which must be a multiple of 16.
  __aicore__ inline void multiply(GM_ADDR to, int32_t stride, const Rows& from,
                                  const Weights& weights) {
    Elements rows = copy_rows(from, weights.depth);
    for (int32_t column = 0; column < columns_; column += kCubeColumns) {
      const AscendC::LocalTensor<Sum> sums = sums_.template AllocTensor<Sum>();
      for (int32_t k = 0; k < weights.depth; k += kDepth) {
        const Tile tile = tile_of(weights, k, column);
        Elements right = load_right(weights, tile);
        for (int32_t part = 0; part < from.parts; ++part) {
          Elements left = load_left(rows[part * part_size(weights.depth)], from.rows, tile);
          AscendC::MmadParams sizes;
          sizes.m = from.rows;
          sizes.n = tile.columns;
          sizes.k = tile.rows;
          sizes.cmatrixInitVal = k == 0 && part == 0;
          AscendC::Mmad(sums, left, right, sizes);
          // The hardware does not order products as small as these.
          AscendC::PipeBarrier<PIPE_M>();
          left_.FreeTensor(left);
        }
        right_.FreeTensor(right);
      }
      store(global_at<Sum>(to)[column], stride, sums, from.rows,
            at_most(kCubeColumns, columns_ - column));
    }
    rows_.FreeTensor(rows);
  }

 private:
  static constexpr int32_t kSize = sizeof(T);
  static constexpr int32_t kDepth = kCubeDepthBytes / kSize;
  static constexpr int32_t kSquare = kSize == 1 ? 2 * kFractalRows : kFractalRows;
  static constexpr int32_t kFractal = kFractalBytes / kSize;

  __aicore__ inline Tile tile_of(const Weights& weights, int32_t k, int32_t column) const {
    return {k, at_most(kDepth, weights.depth - k), column,
            at_most(kCubeColumns, columns_ - column)};
  }

  /// Where a tile of kept weights is in L1.
  __aicore__ static inline int32_t start_of(const Weights& weights, const Tile& tile) {
    return tile.column * rounded_up(weights.depth, kSquare) +
           static_cast<int32_t>(tile.row) * rounded_up(tile.columns, kSquare);
  }

  __aicore__ static inline int32_t part_size(int32_t depth) {
    return rounded_up(kFractalRows * depth, kFractal);
  }

  __aicore__ static inline AscendC::Nd2NzParams nd_to_nz(int32_t rows, int32_t columns,
                                                         int32_t stride, int32_t padded_rows) {
    AscendC::Nd2NzParams copy{};
    copy.ndNum = 1;
    copy.nValue = rows;
    copy.dValue = columns;
    copy.srcDValue = stride;
    copy.dstNzC0Stride = padded_rows;
    copy.dstNzNStride = 1;
    return copy;
  }

  /// Mmad reads a single row as it lies, and not as fractals.
  __aicore__ static inline int32_t padded(int32_t rows) { return rows == 1 ? 1 : kFractalRows; }

  __aicore__ inline Elements copy_rows(const Rows& from, int32_t depth) {
    const Elements rows = rows_.template AllocTensor<T>();
    for (int32_t part = 0; part < from.parts; ++part) {
      AscendC::DataCopy(rows[part * part_size(depth)],
                        global_at<T>(from.data)[int64_t{part} * from.part_stride],
                        nd_to_nz(from.rows, depth, depth, padded(from.rows)));
    }
    rows_.EnQue(rows);
    return rows_.template DeQue<T>();
  }

  __aicore__ inline void copy_tile(const Elements& to, const Weights& weights, const Tile& tile) {
    for (int32_t k = 0; k < tile.rows; k += kSquare) {
      AscendC::DataCopy(to[k * rounded_up(tile.columns, kSquare)],
                        global_at<T>(weights.data)[(tile.row + k) * columns_ + tile.column],
                        nd_to_nz(at_most(kSquare, tile.rows - k), tile.columns, columns_, kSquare));
    }
  }

  __aicore__ inline Elements load_left(const Elements& rows, int32_t count, const Tile& tile) {
    const Elements left = left_.template AllocTensor<T>();
    AscendC::LoadData2DParams load;
    load.repeatTimes = rounded_up(tile.rows * padded(count), kFractal) / kFractal;
    load.srcStride = 1;
    AscendC::LoadData(left, rows[static_cast<int32_t>(tile.row) * padded(count)], load);
    left_.EnQue(left);
    return left_.template DeQue<T>();
  }

  __aicore__ inline Elements load_right(const Weights& weights, const Tile& tile) {
    if (weights.kept) return transposed(weights.in_l1[start_of(weights, tile)], tile);
    Elements passing = tiles_.template AllocTensor<T>();
    copy_tile(passing, weights, tile);
    tiles_.EnQue(passing);
    passing = tiles_.template DeQue<T>();
    const Elements right = transposed(passing, tile);
    tiles_.FreeTensor(passing);
    return right;
  }

  /// A square becomes two fractals side by side in int8, and one above the other in float32.
  __aicore__ inline Elements transposed(const Elements& from, const Tile& tile) {
    const Elements right = right_.template AllocTensor<T>();
    const int32_t width = rounded_up(tile.columns, kSquare);
    AscendC::LoadData2dTransposeParams load;
    load.repeatTimes = width / kSquare;
    load.srcStride = 1;
    load.dstGap = kSize == 1 ? 1 : 0;
    load.dstFracGap = kSize == kFloatBytes ? width / kFractalRows - 1 : 0;
    // Mmad expects strips as wide as the columns in fractals. In int8 that may be one fractal less
    // than the squares make, so each strip overwrites the last one's surplus.
    const int32_t expected = rounded_up(tile.columns, kFractalRows);
    for (int32_t k = 0; k < tile.rows; k += kSquare) {
      AscendC::LoadDataWithTranspose(right[k * expected], from[k * width], load);
      if (expected != width) AscendC::PipeBarrier<PIPE_MTE1>();
    }
    right_.EnQue(right);
    return right_.template DeQue<T>();
  }

  __aicore__ inline void store(const AscendC::GlobalTensor<Sum>& to, int32_t stride,
                               const AscendC::LocalTensor<Sum>& computed, int32_t rows,
                               int32_t columns) {
    sums_.EnQue(computed);
    AscendC::LocalTensor<Sum> sums = sums_.template DeQue<Sum>();
    AscendC::FixpipeParamsV220 copy;
    copy.nSize = rounded_up(columns, kFractalRows);
    copy.mSize = rows;
    copy.srcStride = kFractalRows;
    copy.dstStride = stride;
    AscendC::Fixpipe(to, sums, copy);
    sums_.FreeTensor(sums);
  }

  AscendC::TPipe& pipe_;
  int32_t columns_;
  AscendC::TQue<AscendC::TPosition::A1, 1> rows_;
  AscendC::TQue<AscendC::TPosition::B1, 1> tiles_;
  AscendC::TQue<AscendC::TPosition::A2, 1> left_;
  AscendC::TQue<AscendC::TPosition::B2, 1> right_;
  AscendC::TQue<AscendC::TPosition::CO1, 1> sums_;
};

}  // namespace onepass::ascend::kernel
