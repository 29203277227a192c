// Exact dot products of 16-bit integers, two to a lane.

#if defined(ONEPASS_CPU_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_PAIRS_INL_H_
#undef ONEPASS_CPU_PAIRS_INL_H_
#else
#define ONEPASS_CPU_PAIRS_INL_H_
#endif

#include <cstdint>
#include <cstring>

#include "cpu/simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Smaller magnitudes get this one's scale, so that no multiplier overflows.
inline constexpr float kLeastRounded = 1e-30F;

/// Rounds two vectors, each times its multiplier, into the halves of one vector's lanes.
template <class D>
HWY_INLINE hn::Vec<D> pair_of(D d, hn::Vec<D> low, hn::Vec<D> low_multiplier, hn::Vec<D> high,
                              hn::Vec<D> high_multiplier) {
  const hn::RebindToSigned<D> bits;
  const hn::Repartition<std::int16_t, D> halves;
  const auto even = hn::MulAdd(low, low_multiplier, hn::Set(d, kRounder));
  const auto odd = hn::BitCast(bits, hn::MulAdd(high, high_multiplier, hn::Set(d, kRounder)));
  return hn::BitCast(
      d, hn::OddEven(hn::BitCast(halves, hn::ShiftLeft<16>(odd)), hn::BitCast(halves, even)));
}

/// Adds to each lane the product of its pair and the one at `left`. kHasDot asks for VNNI.
template <bool kHasDot>
HWY_INLINE Ints dot_pairs(Ints sums, const void* left, hn::Vec<I16> right) {
  std::int32_t pair = 0;
  std::memcpy(&pair, left, sizeof(pair));
  const auto spread = hn::BitCast(I16(), ints(pair));
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // In assembly for the same reason as `dot`.
  if constexpr (!kHasDot) {
    const Ints products = hn::WidenMulPairwiseAdd(I32(), spread, right);
    asm("vpaddd %1, %0, %0" : "+v"(sums.raw) : "v"(products.raw));
  } else if constexpr (ONEPASS_AVX512) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(spread.raw), "v"(right.raw));
  } else {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(spread.raw), "v"(right.raw));
  }
  return sums;
#else
  return hn::Add(sums, hn::WidenMulPairwiseAdd(I32(), spread, right));
#endif
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
