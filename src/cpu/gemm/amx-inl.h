// The int8 product on Intel's Advanced Matrix Extensions. A panel of weights already has the layout
// of a right-hand tile, and the sums are exact, so the bits are those of the vector kernels.
//
// `Unit` gives the tile instructions: the processor's own, or a model of them in the tests.

#if defined(ONEPASS_CPU_AMX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_AMX_INL_H_
#undef ONEPASS_CPU_AMX_INL_H_
#else
#define ONEPASS_CPU_AMX_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/gemm/amx_unit.h"
#include "cpu/gemm/gemm_kernels.h"
#include "cpu/simd/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Multiplies blocks of kTall by kWide tiles. Registers 0 to 3 hold the sums, 4 and 5 the rows, and
/// 6 and 7 the weights. While the tile unit works on a block, the vector units scale the one
/// before.
template <class Unit, int kTall, int kWide>
class AmxBlocks {
 public:
  HWY_INLINE AmxBlocks(const Rows& rows, const Panels& panels, const Product& product,
                       std::int64_t height)
      : rows_(rows),
        panels_(panels),
        product_(product),
        height_(height),
        keeps_rows_(rows.count * panels.depth <= kKeptBytes) {}

  /// Computes the whole strips that fit from `column` on, and returns where they end.
  HWY_INLINE std::int64_t run(std::int64_t column) const {
    const std::int64_t block_rows = kTall * height_;
    const std::int64_t blocks = ceil_div(rows_.count, block_rows);
    const std::int64_t slices = ceil_div(panels_.depth, kTileBytes);
    const std::int64_t rows_a_slice = ceil_div(block_rows, slices);
    const std::int64_t lines_a_slice = blocks == 1 ? 0 : ceil_div(kTileRows, blocks);
    alignas(kCacheLine) Sums sums;
    Pending pending{};
    for (; column + kWide * kPanel <= product_.last; column += kWide * kPanel) {
      const std::byte* const weights = panels_.data + column / kPanel * panels_.stride;
      // Between them, the blocks of one strip prefetch the next.
      const std::byte* ahead = weights + kWide * panels_.stride;
      for (std::int64_t block = 0; block < blocks; ++block) {
        // The last block overlaps the one before, as all tiles have one height.
        const std::int64_t row = std::min(block * block_rows, rows_.count - block_rows);
        const std::byte* const left = rows_.data + row * rows_.stride + sizeof(QuantizedRow);
        clear();
        for (std::int64_t slice = 0; slice < slices; ++slice) {
          accumulate(left + slice * kTileBytes, weights + slice * kTileRows * kTileBytes);
          for (std::int64_t line = 0; line < lines_a_slice; ++line, ahead += kCacheLine) {
            __builtin_prefetch(ahead, 0, 2);
            if constexpr (kWide == 2) __builtin_prefetch(ahead + panels_.stride, 0, 2);
          }
          scale(sums, pending, rows_a_slice);
        }
        store(sums);
        pending = {row, column, 0, block_rows};
      }
    }
    scale(sums, pending, block_rows);
    return column;
  }

 private:
  /// Rows up to this size stay in the first-level cache. Beyond it, a strip of weights does.
  static constexpr std::int64_t kKeptBytes = 24 << 10;
  static constexpr std::int64_t kSumStride = kWide * kPanel;
  using Sums = std::array<std::int32_t, kTall * kTileRows * kSumStride>;

  /// A block whose sums have been stored, and are scaled up to its row `done`.
  struct Pending {
    std::int64_t row;
    std::int64_t column;
    std::int64_t done;
    std::int64_t rows;
  };

  static HWY_INLINE void clear() {
    Unit::template zero<0>();
    if constexpr (kWide == 2) Unit::template zero<1>();
    if constexpr (kTall == 2) Unit::template zero<2>();
    if constexpr (kTall == 2 && kWide == 2) Unit::template zero<3>();
  }

  template <int kTile>
  static HWY_INLINE void load(const std::byte* from, std::int64_t stride, bool keep) {
    keep ? Unit::template load<kTile>(from, stride) : Unit::template stream<kTile>(from, stride);
  }

  HWY_INLINE void accumulate(const std::byte* left, const std::byte* weights) const {
    load<4>(left, rows_.stride, keeps_rows_);
    load<6>(weights, kTileBytes, !keeps_rows_);
    Unit::template dot<0, 4, 6>();
    if constexpr (kWide == 2) {
      load<7>(weights + panels_.stride, kTileBytes, !keeps_rows_);
      Unit::template dot<1, 4, 7>();
    }
    if constexpr (kTall == 2) {
      load<5>(left + height_ * rows_.stride, rows_.stride, keeps_rows_);
      Unit::template dot<2, 5, 6>();
      if constexpr (kWide == 2) Unit::template dot<3, 5, 7>();
    }
  }

  HWY_INLINE void store(Sums& sums) const {
    std::int32_t* const lower = sums.data() + (kTall - 1) * height_ * kSumStride;
    Unit::template store<0>(sums.data(), 4 * kSumStride);
    if constexpr (kWide == 2) Unit::template store<1>(sums.data() + kPanel, 4 * kSumStride);
    if constexpr (kTall == 2) Unit::template store<2>(lower, 4 * kSumStride);
    if constexpr (kTall == 2 && kWide == 2) Unit::template store<3>(lower + kPanel, 4 * kSumStride);
  }

  /// Turns up to `count` more rows of sums into results.
  HWY_INLINE void scale(const Sums& sums, Pending& block, std::int64_t count) const {
    const std::int64_t end = std::min(block.rows, block.done + count);
    const float* const scales = panels_.scales + block.column;
    const float* const bias = panels_.bias + block.column;
    for (; block.done < end; ++block.done) {
      const std::int64_t row = block.row + block.done;
      const QuantizedRow header = *as<QuantizedRow>(rows_.data + row * rows_.stride);
      float* const out = product_.data + row * product_.stride + (block.column - product_.first);
#pragma GCC unroll 2
      for (std::int64_t at = 0; at < kSumStride; at += lanes()) {
        const Ints sum = hn::Add(hn::Load(I32(), sums.data() + block.done * kSumStride + at),
                                 ints(header.offset));
        const Vector scaled = hn::Mul(hn::ConvertTo(F32(), sum), hn::LoadU(F32(), scales + at));
        hn::StoreU(hn::MulAdd(scaled, hn::Set(F32(), header.scale), hn::LoadU(F32(), bias + at)),
                   F32(), out + at);
      }
    }
  }

  // Copies, which no store can change.
  Rows rows_;
  Panels panels_;
  Product product_;
  std::int64_t height_;
  bool keeps_rows_;
};

template <class Unit, int kTall>
HWY_INLINE void multiply_amx_blocks(const Rows& rows, const Panels& panels,
                                    const Product& product) {
  const std::int64_t blocks = ceil_div(rows.count, kTall * kTileRows);
  const std::int64_t height = std::min(ceil_div(rows.count, kTall * blocks), rows.count / kTall);
  // Other libraries configure the tiles for themselves, so no call relies on the one before.
  Unit::configure(tile_config(height));
  const std::int64_t column =
      AmxBlocks<Unit, kTall, 2>(rows, panels, product, height).run(product.first);
  AmxBlocks<Unit, kTall, 1>(rows, panels, product, height).run(column);
  Unit::release();
}

/// multiply, for int8 panels and at least one row. The rows have no spills.
template <class Unit>
HWY_NOINLINE void multiply_amx(const Rows& rows, const Panels& panels, const Product& product) {
  if (rows.count <= kTileRows) return multiply_amx_blocks<Unit, 1>(rows, panels, product);
  multiply_amx_blocks<Unit, 2>(rows, panels, product);
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
