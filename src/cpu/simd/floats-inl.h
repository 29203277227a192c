// Floats: four float32 vectors, the unit that every formula is written in. Each operation is
// issued for all four before the next, which keeps four independent chains in flight.

#if defined(ONEPASS_CPU_FLOATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_FLOATS_INL_H_
#undef ONEPASS_CPU_FLOATS_INL_H_
#else
#define ONEPASS_CPU_FLOATS_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

/// Follows the parameters of every lambda in a kernel.
#ifdef __OPTIMIZE__
#define ONEPASS_LAMBDA HWY_ATTR __attribute__((always_inline))
#else
#define ONEPASS_LAMBDA HWY_ATTR
#endif

#define ONEPASS_AVX512 (HWY_TARGET == HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using F32 = hn::ScalableTag<float>;
using I32 = hn::RebindToSigned<F32>;
using U32 = hn::RebindToUnsigned<F32>;
using U16 = hn::Repartition<std::uint16_t, F32>;
using I16 = hn::Repartition<std::int16_t, F32>;
using U8 = hn::Repartition<std::uint8_t, F32>;
using I8 = hn::Repartition<std::int8_t, F32>;
using Vector = hn::Vec<F32>;
using Ints = hn::Vec<I32>;
using Bytes = hn::Vec<U8>;

#if HWY_TARGET_IS_SVE
// SVE vectors have no size, so they cannot be members.
using Floats = hn::Vec4<F32>;
HWY_INLINE Floats floats(Vector a, Vector b, Vector c, Vector d) {
  return hn::Create4(F32(), a, b, c, d);
}
template <int kIndex>
HWY_INLINE Vector part(Floats all) {
  return hn::Get4<kIndex>(all);
}
#else
struct Floats {
  Vector a, b, c, d;
};
HWY_INLINE Floats floats(Vector a, Vector b, Vector c, Vector d) { return {a, b, c, d}; }
template <int kIndex>
HWY_INLINE Vector part(Floats all) {
  return kIndex == 0 ? all.a : kIndex == 1 ? all.b : kIndex == 2 ? all.c : all.d;
}
#endif

/// A single vector or a float stands for all four parts.
template <int kIndex>
HWY_INLINE Vector part(Vector vector) {
  return vector;
}
template <int kIndex>
HWY_INLINE Vector part(float value) {
  return hn::Set(F32(), value);
}

/// Elements in one vector, and in a chunk: the four vectors of one Floats.
HWY_INLINE std::int64_t lanes() { return static_cast<std::int64_t>(hn::Lanes(F32())); }
HWY_INLINE std::int64_t chunk() {
  std::int64_t elements = 4 * lanes();
#if HWY_TARGET_IS_SVE
  // GCC 12 crashes on some comparisons with a multiple of the vector length that it can see.
  asm("" : "+r"(elements));
#endif
  return elements;
}
inline constexpr std::size_t kMaxChunk = 4 * hn::MaxLanes(F32());

template <class D>
HWY_INLINE hn::Mask<D> first_lanes(D d, std::int64_t count) {
  return hn::FirstN(d, static_cast<std::size_t>(count));
}

HWY_INLINE Floats splat(float value) {
  const Vector vector = hn::Set(F32(), value);
  return floats(vector, vector, vector, vector);
}

/// Defines `name` as a function of vectors applied to each part of its arguments.
#define ONEPASS_LIFT(name, function)                                       \
  template <class... Args>                                                 \
  HWY_INLINE Floats name(Args... args) {                                   \
    return floats(function(part<0>(args)...), function(part<1>(args)...),  \
                  function(part<2>(args)...), function(part<3>(args)...)); \
  }

ONEPASS_LIFT(add, hn::Add)
ONEPASS_LIFT(sub, hn::Sub)
ONEPASS_LIFT(mul, hn::Mul)
ONEPASS_LIFT(div, hn::Div)
ONEPASS_LIFT(mul_add, hn::MulAdd)
ONEPASS_LIFT(mul_sub, hn::MulSub)

// x limited from below or above; NaN stays NaN, as x86's own instructions keep their second
// operand.
#if HWY_ARCH_X86
ONEPASS_LIFT(at_least, hn::Max)
ONEPASS_LIFT(at_most, hn::Min)
#else
HWY_INLINE Vector raised(Vector limit, Vector x) {
  return hn::IfThenElse(hn::Gt(limit, x), limit, x);
}
HWY_INLINE Vector lowered(Vector limit, Vector x) {
  return hn::IfThenElse(hn::Lt(limit, x), limit, x);
}
ONEPASS_LIFT(at_least, raised)
ONEPASS_LIFT(at_most, lowered)
#endif

HWY_INLINE Ints bits_of(Vector vector) { return hn::BitCast(I32(), vector); }
HWY_INLINE Vector from_bits(Ints bits) { return hn::BitCast(F32(), bits); }
HWY_INLINE Ints ints(std::int32_t value) { return hn::Set(I32(), value); }
HWY_INLINE Ints magnitude_bits(Vector vector) { return hn::And(bits_of(vector), ints(0x7FFFFFFF)); }

/// Adding this to a float below 2^22 rounds it to an integer, which the low bits then hold.
inline constexpr float kRounder = 0x1.8p23F;

/// The sum of all lanes, in a fixed order.
HWY_INLINE float sum_of(Floats all) {
  return hn::ReduceSum(
      F32(), hn::Add(hn::Add(part<0>(all), part<1>(all)), hn::Add(part<2>(all), part<3>(all))));
}

/// Raises a running absolute maximum to the magnitudes in `all`. Compared as integers, NaN beats
/// everything.
HWY_INLINE Ints raise_absmax(Ints absmax, Floats all) {
  return hn::Max(absmax,
                 hn::Max(hn::Max(magnitude_bits(part<0>(all)), magnitude_bits(part<1>(all))),
                         hn::Max(magnitude_bits(part<2>(all)), magnitude_bits(part<3>(all)))));
}

HWY_INLINE float absmax_of(Ints absmax) {
  return hwy::BitCastScalar<float>(hn::ReduceMax(I32(), absmax));
}

/// c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 1) {
    return mul_add(x, rest..., first);
  } else {
    return mul_add(x, polynomial(x, rest...), first);
  }
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
