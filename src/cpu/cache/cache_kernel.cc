#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cache/cache_kernel.cc"
#include <hwy/foreach_target.h>

#include <limits>
#include <utility>

#include "cpu/cache/cache_kernels.h"
#include "cpu/gemm/pairs-inl.h"
#include "cpu/gemm/tile-inl.h"
#include "cpu/simd/activations-inl.h"
#include "cpu/simd/row_scale.h"
#include "cpu/simd/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// One side of a block, and what to prefetch while it is read.
struct Panel {
  const std::int16_t* left;
  const std::byte* right;
  const std::byte* ahead;
};

struct Panels {
  std::int64_t first;
  std::int64_t end;
  std::int64_t pairs;  ///< in each
  std::int64_t line;   ///< bytes from one pair to the next
  std::int64_t left_stride;
};

HWY_INLINE Ints add_pair(Ints sums, const std::int16_t* left, const std::byte* right) {
  const auto narrow = hn::LoadU(hn::Rebind<std::int8_t, I16>(), as<std::int8_t>(right));
  return dot_pairs<false>(sums, left, hn::PromoteTo(I16(), narrow));
}

template <class Order, int kVectors, class PanelAt, class Finish, int... kIndex, class... Sums>
HWY_INLINE void sum_tile(const Panels panels, std::int64_t column, const PanelAt& panel_at,
                         const Finish& finish, std::integer_sequence<int, kIndex...> /*indices*/,
                         Sums... sums) {
  for (std::int64_t index = panels.first; index < panels.end; ++index) {
    auto [left, right, ahead] = panel_at(index);
    right += 2 * column;
    ahead += 2 * column * panels.pairs;
#pragma GCC unroll 2
    for (std::int64_t pair = 0; pair < panels.pairs; ++pair) {
      __builtin_prefetch(ahead);
      ((sums = add_pair(sums, left + Order::row(kIndex) * panels.left_stride,
                        right + 2 * Order::column(kIndex))),
       ...);
      left += 2;
      right += panels.line;
      ahead += 2 * kVectors * lanes();
    }
  }
  (finish(hn::ConvertTo(F32(), sums), Order::row(kIndex), column + Order::column(kIndex)), ...);
}

/// Hands each sum to finish(sum, row, column), for up to kRows rows and all columns.
template <int kRows = kCacheRows, class PanelAt, class Finish>
HWY_INLINE void multiply_panels(std::int64_t rows, const Panels& panels, const PanelAt& panel_at,
                                const Finish& finish) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_panels<kRows - 1>(rows, panels, panel_at, finish);
  }
  std::int64_t column = 0;
  const auto tiles =
      [&]<int... kIndex>(std::integer_sequence<int, kIndex...> indices) ONEPASS_LAMBDA {
        constexpr int kVectors = sizeof...(kIndex) / kRows;
        for (; column + kVectors * lanes() <= panels.line / 2; column += kVectors * lanes()) {
          sum_tile<TileOrder<kRows, kVectors>, kVectors>(panels, column, panel_at, finish, indices,
                                                         (static_cast<void>(kIndex), ints(0))...);
        }
      };
  if constexpr (kRows <= 2) tiles(std::make_integer_sequence<int, 4 * kRows>());
  tiles(std::make_integer_sequence<int, 2 * kRows>());
  tiles(std::make_integer_sequence<int, kRows>());
}

void score_keys(const Int16Rows& queries, const float* scales, const Chunk& chunk, float* scores) {
  const Panels panels{0, 1, chunk.layout.pairs, 2 * kBlockTokens, queries.stride};
  for (std::int64_t index = chunk.first; index < chunk.end; ++index) {
    const std::byte* const block = chunk.blocks[static_cast<std::size_t>(index)];
    const std::byte* const keys = block + HeadLayout::kScaleBytes;
    const Panel panel{queries.data, keys, keys + chunk.layout.values()};
    float* const own = scores + index * kBlockTokens;
    __builtin_prefetch(block + chunk.layout.values());
    __builtin_prefetch(block + chunk.layout.values() + kCacheLine);
    multiply_panels(
        queries.count, panels, [&](std::int64_t /*index*/) ONEPASS_LAMBDA { return panel; },
        [&](Vector sum, int row, std::int64_t key) ONEPASS_LAMBDA {
          const Vector scaled = hn::Mul(sum, hn::LoadU(F32(), as<float>(block) + key));
          hn::StoreU(hn::Mul(scaled, hn::Set(F32(), scales[row])), F32(),
                     own + row * kChunkKeys + key);
        });
  }
}

void sum_values(const Int16Rows& weights, const Chunk& chunk, float* sums, std::int64_t stride) {
  const std::int64_t offset = chunk.layout.values() + HeadLayout::kScaleBytes;
  multiply_panels(
      weights.count,
      {chunk.first, chunk.end, kBlockTokens / 2, 2 * chunk.layout.width, weights.stride},
      [&](std::int64_t index) ONEPASS_LAMBDA {
        const std::byte* const block = chunk.blocks[static_cast<std::size_t>(index)];
        const std::byte* const next = chunk.next[static_cast<std::size_t>(index)];
        return Panel{weights.data + index * kBlockTokens, block + offset,
                     next != nullptr ? next : block};
      },
      [&](Vector sum, int row, std::int64_t column)
          ONEPASS_LAMBDA { hn::StoreU(sum, F32(), sums + row * stride + column); });
}

void round_to_int16(const float* values, std::int64_t count, float multiplier, std::int16_t* to) {
  const hn::Rebind<std::int16_t, F32> narrow;
  for (std::int64_t index = 0; index < count; index += lanes()) {
    const Vector biased =
        hn::Add(hn::Mul(hn::LoadU(F32(), values + index), hn::Set(F32(), multiplier)),
                hn::Set(F32(), kRounder));
    const Ints rounded = hn::Sub(bits_of(biased), bits_of(hn::Set(F32(), kRounder)));
    hn::StoreU(hn::DemoteTo(narrow, rounded), narrow, to + index);
  }
}

/// A hidden key's scale may be anything.
HWY_INLINE Vector times_unless_zero(Vector weight, Vector scale) {
  return hn::IfThenZeroElse(hn::Eq(weight, hn::Zero(F32())), hn::Mul(weight, scale));
}
ONEPASS_LIFT(scaled_weights, times_unless_zero)
ONEPASS_LIFT(maxima, hn::Max)

ChunkSum weigh_keys(float* scores, const float* value_scales, std::int64_t count,
                    std::int16_t* weights) {
  Floats tops = splat(std::numeric_limits<float>::lowest());
  for (std::int64_t key = 0; key < count; key += chunk()) {
    tops = maxima(tops, load_table(scores + key));
  }
  const float top = hn::ReduceMax(
      F32(), hn::Max(hn::Max(part<0>(tops), part<1>(tops)), hn::Max(part<2>(tops), part<3>(tops))));
  Floats totals = splat(0);
  Ints absmax = ints(0);
  for (std::int64_t key = 0; key < count; key += chunk()) {
    const Floats own =
        exp2_plus<4>(at_least(-88.0F, sub(load_table(scores + key), top)), kLog2E, 0.0F);
    const Floats scaled = scaled_weights(own, load_table(value_scales + key));
    store_table(scaled, scores + key);
    totals = add(totals, own);
    absmax = raise_absmax(absmax, scaled);
  }
  const RowScale scaling = row_scale(absmax_of(absmax), INT16_MAX);
  HWY_NAMESPACE::round_to_int16(scores, count, scaling.multiplier, weights);
  return {top, sum_of(totals), scaling.scale};
}

void blend(float* to, float keep, const float* from, float factor, std::int64_t count) {
  for (std::int64_t index = 0; index < count; index += lanes()) {
    const Vector added = hn::Mul(hn::LoadU(F32(), from + index), hn::Set(F32(), factor));
    hn::StoreU(hn::MulAdd(hn::LoadU(F32(), to + index), hn::Set(F32(), keep), added), F32(),
               to + index);
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void round_to_int16(const float* values, std::int64_t count, float multiplier, std::int16_t* to) {
  ONEPASS_DISPATCH(round_to_int16)(values, count, multiplier, to);
}

void score_keys(const Int16Rows& queries, const float* scales, const Chunk& chunk, float* scores) {
  ONEPASS_DISPATCH(score_keys)(queries, scales, chunk, scores);
}

ChunkSum weigh_keys(float* scores, const float* value_scales, std::int64_t count,
                    std::int16_t* weights) {
  return ONEPASS_DISPATCH(weigh_keys)(scores, value_scales, count, weights);
}

void sum_values(const Int16Rows& weights, const Chunk& chunk, float* sums, std::int64_t stride) {
  ONEPASS_DISPATCH(sum_values)(weights, chunk, sums, stride);
}

void blend(float* to, float keep, const float* from, float factor, std::int64_t count) {
  ONEPASS_DISPATCH(blend)(to, keep, from, factor, count);
}

}  // namespace onepass::cpu
#endif
