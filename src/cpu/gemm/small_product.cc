#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/small_product.cc"
#include <hwy/foreach_target.h>

#include "base/arithmetic.h"
#include "cpu/gemm/dot-inl.h"
#include "cpu/gemm/pairs-inl.h"
#include "cpu/gemm/small_product.h"
#include "cpu/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// The ways to sum a tile, which starts at a row and a column.
struct InFloats {
  template <class Order, int... kIndex>
  static HWY_INLINE void sum(const SmallProduct& p, std::int64_t first, std::int64_t strip,
                             std::integer_sequence<int, kIndex...> indices) {
    const float* const left = p.left + first * p.left_row_stride;
    float* const out = p.out + first * p.out_stride + strip;
    sum_floats<Order>(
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
};

template <bool kHasDot>
struct InPairs {
  template <class Order, int... kIndex>
  static HWY_INLINE void sum(const SmallProduct& p, std::int64_t first, std::int64_t strip,
                             std::integer_sequence<int, kIndex...> /*indices*/) {
    const auto tile = [&](auto... sums) ONEPASS_LAMBDA {
      const float* left = p.left + first * p.left_row_stride;
      const float* right = p.right + strip;
#pragma GCC unroll 2
      for (std::int64_t k = 0; k < p.depth; ++k) {
        ((sums = dot_pairs<kHasDot>(
              sums, left + Order::row(kIndex) * p.left_row_stride,
              hn::BitCast(I16(), hn::LoadU(F32(), right + Order::column(kIndex))))),
         ...);
        left += p.left_depth_stride;
        right += p.right_stride;
      }
      const auto finish = [&](Ints sum, std::int64_t row, std::int64_t column,
                              const auto& last) ONEPASS_LAMBDA {
        float* const to = p.out + row * p.out_stride + column;
        const Vector scaled =
            hn::Mul(float_of<Int8<true>>(sum), hn::LoadU(F32(), p.column_scales + column));
        hn::StoreU(last(scaled, to, row, column), F32(), to);
      };
      const auto finish_all = [&](const auto& last) ONEPASS_LAMBDA {
        (finish(sums, first + Order::row(kIndex), strip + Order::column(kIndex), last), ...);
      };
      if (p.keep != nullptr) {
        finish_all([&](Vector x, const float* to, std::int64_t /*row*/,
                       std::int64_t column) ONEPASS_LAMBDA {
          return hn::MulAdd(hn::LoadU(F32(), to), hn::LoadU(F32(), p.keep + column), x);
        });
      } else {
        const float* const scales = p.row_scales;
        finish_all([&](Vector x, const float* /*to*/, std::int64_t row, std::int64_t /*column*/)
                       ONEPASS_LAMBDA {
                         return scales != nullptr ? hn::Mul(x, hn::Set(F32(), scales[row])) : x;
                       });
      }
    };
    tile((static_cast<void>(kIndex), ints(0))...);
  }
};

/// So many tiles of one strip, from a row on.
template <class Way, int kRows, int kVectors>
HWY_NOINLINE void sum_tiles(const SmallProduct& shared, std::int64_t first, std::int64_t strip,
                            std::int64_t tiles) {
  const SmallProduct product = shared;  // A copy, which no store can change.
  for (; tiles > 0; --tiles, first += kRows) {
    Way::template sum<TileOrder<kRows, kVectors>>(
        product, first, strip, std::make_integer_sequence<int, kRows * kVectors>());
  }
}

/// Covers the rows from `first` on. A last tile of a row or two would wait on its own sums, so the
/// tile before it gives up some of its rows.
template <class Way, int kRows, int kVectors>
HWY_INLINE void sum_strip(const SmallProduct& product, std::int64_t first, std::int64_t strip) {
  const std::int64_t rows = product.rows - first;
  const std::int64_t spare = rows % kRows;
  const bool shares = kRows > 4 && rows > kRows && spare > 0 && spare < kRows / 2;
  const std::int64_t tiles = rows / kRows - (shares ? 1 : 0);
  if (tiles > 0) sum_tiles<Way, kRows, kVectors>(product, first, strip, tiles);
  if constexpr (kRows > 1) {
    sum_strip<Way, (kRows > 4 ? kRows - 2 : kRows / 2), kVectors>(product, first + tiles * kRows,
                                                                  strip);
  }
}

template <class Way>
HWY_INLINE void multiply_small(const SmallProduct& product) {
  const std::int64_t columns = round_up(product.columns, lanes());
  std::int64_t strip = 0;
  for (; strip + kTallVectors * lanes() <= columns; strip += kTallVectors * lanes()) {
    sum_strip<Way, kFloatRows, kTallVectors>(product, 0, strip);
  }
  if constexpr (kTallVectors > 2) {
    if (strip + 2 * lanes() <= columns) {
      sum_strip<Way, kFloatRows, 2>(product, 0, strip);
      strip += 2 * lanes();
    }
  }
  if (strip < columns) sum_strip<Way, 8, 1>(product, 0, strip);
}

void multiply_floats(const SmallProduct& product) { multiply_small<InFloats>(product); }

void multiply_pairs(const SmallProduct& product) {
  if constexpr (HWY_TARGET == HWY_AVX2) {
    if (active_instruction_set().int8 != Int8Unit::kPlain) {
      return multiply_small<InPairs<true>>(product);
    }
  }
  multiply_small<InPairs<ONEPASS_AVX512>>(product);
}

ProductWidths product_widths() { return {lanes(), kTallVectors * lanes()}; }

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void multiply_floats(const SmallProduct& product) { ONEPASS_DISPATCH(multiply_floats)(product); }

void multiply_pairs(const SmallProduct& product) { ONEPASS_DISPATCH(multiply_pairs)(product); }

bool pairs_are_quicker() {
  // Arm widens as many products in an instruction as it has floats. So does AVX-512 without VNNI,
  // in effect, as its additions take the multipliers' ports.
  const InstructionSet& set = active_instruction_set();
  return set.vectors == Vectors::kSse2 || set.vectors == Vectors::kAvx2 ||
         (set.vectors == Vectors::kAvx512 && set.int8 != Int8Unit::kPlain);
}

ProductWidths product_widths() { return ONEPASS_DISPATCH(product_widths)(); }

}  // namespace onepass::cpu
#endif
