// The tile of sums that every product keeps in registers, and its loop for floats.

#if defined(ONEPASS_CPU_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_TILE_INL_H_
#undef ONEPASS_CPU_TILE_INL_H_
#else
#define ONEPASS_CPU_TILE_INL_H_
#endif

#include <cstdint>
#include <utility>

#include "cpu/simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// A tile's sums fill the registers, but for a row of the right side and an element of the left.
inline constexpr int kFloatRows = HWY_TARGET == HWY_SSE2 ? 2 : 6;
inline constexpr int kTallVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;

/// Maps the index of a tile's sum to its row and its column. The longer side changes more slowly,
/// so that only the shorter side's operands are held in registers.
template <int kRows, int kVectors>
struct TileOrder {
  static constexpr int row(int index) {
    return kRows < kVectors ? index % kRows : index / kVectors;
  }
  static HWY_INLINE std::int64_t column(int index) {
    return lanes() * (kRows < kVectors ? index / kRows : index % kVectors);
  }
};

/// Adds left(row, k) * right(column, k) to each sum, in the order of k, and hands it to
/// finish(sum, row, column). The sums are a pack of parameters, as SVE vectors cannot form an
/// array.
template <class Order, class Before, class Left, class Right, class Finish, int... kIndex,
          class... Sums>
HWY_INLINE void sum_floats(std::int64_t count, const Before& before, const Left& left,
                           const Right& right, const Finish& finish,
                           std::integer_sequence<int, kIndex...> /*indices*/, Sums... sums) {
#pragma GCC unroll 2
  for (std::int64_t k = 0; k < count; ++k) {
    before(k);
    ((sums = hn::MulAdd(hn::Set(F32(), left(Order::row(kIndex), k)),
                        right(Order::column(kIndex), k), sums)),
     ...);
  }
  (finish(sums, Order::row(kIndex), Order::column(kIndex)), ...);
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
