#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/float_product.cc"
#include <hwy/foreach_target.h>

#include "base/arithmetic.h"
#include "cpu/gemm/float_product.h"
#include "cpu/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// So many tiles of one strip, from a row on.
template <int kRows, int kVectors, int... kIndex>
HWY_NOINLINE void sum_tiles(const FloatProduct& shared, std::int64_t first, std::int64_t strip,
                            std::int64_t tiles, std::integer_sequence<int, kIndex...> indices) {
  const FloatProduct p = shared;  // A copy, which no store can change.
  for (; tiles > 0; --tiles, first += kRows) {
    const float* const left = p.left + first * p.left_row_stride;
    float* const out = p.out + first * p.out_stride + strip;
    sum_floats<TileOrder<kRows, kVectors>>(
        p.depth, [](std::int64_t /*k*/) ONEPASS_LAMBDA {},
        [&](int row, std::int64_t k)
            ONEPASS_LAMBDA { return (left + k * p.left_depth_stride)[row * p.left_row_stride]; },
        [&](std::int64_t column, std::int64_t k) ONEPASS_LAMBDA {
          return hn::LoadU(F32(), p.right + strip + k * p.right_stride + column);
        },
        [&](Vector sum, int row, std::int64_t column) ONEPASS_LAMBDA {
          float* const to = out + row * p.out_stride + column;
          if (p.keep != nullptr) {
            sum = hn::MulAdd(hn::LoadU(F32(), to), hn::LoadU(F32(), p.keep + strip + column), sum);
          }
          hn::StoreU(sum, F32(), to);
        },
        indices, (static_cast<void>(kIndex), hn::Zero(F32()))...);
  }
}

/// Covers the rows from `first` on. A last tile of a row or two would wait on its own sums, so the
/// tile before it gives up some of its rows.
template <int kRows, int kVectors>
HWY_INLINE void sum_strip(const FloatProduct& product, std::int64_t first, std::int64_t strip) {
  const std::int64_t rows = product.rows - first;
  const std::int64_t spare = rows % kRows;
  const bool shares = kRows > 4 && rows > kRows && spare > 0 && spare < kRows / 2;
  const std::int64_t tiles = rows / kRows - (shares ? 1 : 0);
  if (tiles > 0) {
    sum_tiles<kRows, kVectors>(product, first, strip, tiles,
                               std::make_integer_sequence<int, kRows * kVectors>());
  }
  if constexpr (kRows > 1) {
    sum_strip<(kRows > 4 ? kRows - 2 : kRows / 2), kVectors>(product, first + tiles * kRows, strip);
  }
}

void multiply_floats(const FloatProduct& product) {
  const std::int64_t columns = round_up(product.columns, lanes());
  std::int64_t strip = 0;
  for (; strip + kTallVectors * lanes() <= columns; strip += kTallVectors * lanes()) {
    sum_strip<kFloatRows, kTallVectors>(product, 0, strip);
  }
  if constexpr (kTallVectors > 2) {
    if (strip + 2 * lanes() <= columns) {
      sum_strip<kFloatRows, 2>(product, 0, strip);
      strip += 2 * lanes();
    }
  }
  if (strip < columns) sum_strip<8, 1>(product, 0, strip);
}

ProductWidths product_widths() { return {lanes(), kTallVectors * lanes()}; }

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void multiply_floats(const FloatProduct& product) { ONEPASS_DISPATCH(multiply_floats)(product); }

ProductWidths product_widths() { return ONEPASS_DISPATCH(product_widths)(); }

}  // namespace onepass::cpu
#endif
