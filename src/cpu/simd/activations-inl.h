// The activations. GELU and SiLU are x * sigmoid(a polynomial in x), which takes one short
// exponential and one division. NaN in gives NaN out.

#if defined(ONEPASS_CPU_ACTIVATIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_ACTIVATIONS_INL_H_
#undef ONEPASS_CPU_ACTIVATIONS_INL_H_
#else
#define ONEPASS_CPU_ACTIVATIONS_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "cpu/simd/specialize-inl.h"
#include "onepass/activation.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// 2^k, from k + kRounder + 127.
HWY_INLINE Vector power_of_two(Vector biased) {
  return from_bits(hn::ShiftLeft<23>(bits_of(biased)));
}
ONEPASS_LIFT(powers_of_two, power_of_two)

/// addend + 2^t, where t = x * slope lies in [-127.4, 128.4]; 2^t is 0 below -126.5, and +Inf from
/// 127.5. The relative error of 2^t is at most 1.1e-4 at degree 3, 2.9e-6 at degree 4 and 2e-7 at
/// degree 5 (minimax on
/// [-0.5, 0.5], exact at 0).
template <int kDegree, class Slope>
HWY_INLINE Floats exp2_plus(Floats x, Slope slope, float addend) {
  const Floats biased = mul_add(x, slope, kRounder + 127);
  const Floats r = mul_add(x, slope, sub(kRounder + 127, biased));
  Floats fraction = r;
  if constexpr (kDegree == 3) {
    fraction = polynomial(r, 1.0F, 0.693282927F, 0.24221096F, 0.0550089318F);
  } else if constexpr (kDegree == 4) {
    fraction = polynomial(r, 1.0F, 0.693124193F, 0.240240986F, 0.0559064247F, 0.00958285306F);
  } else {
    fraction = polynomial(r, 1.0F, 0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151264F,
                          0.00132647291F);
  }
  return mul_add(fraction, powers_of_two(biased), addend);
}

template <int kDegree, class Slope>
HWY_INLINE Floats one_plus_exp2(Floats x, Slope slope) {
  return exp2_plus<kDegree>(x, slope, 1.0F);
}

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kQuickSlope = 1.702F;

/// The degree that keeps an activation within the contract once it is rounded to a format.
template <class Format>
inline constexpr int kDegreeFor =
    std::is_same_v<Format, Float16> || std::is_same_v<Format, BFloat16> ? 3 : 4;

/// 1 / (what the activation multiplies x by). Each lower limit is where the exponent reaches 128,
/// which makes the factor exactly 0; past each upper one it is exactly 1.
template <Activation kActivation, int kDegree>
HWY_INLINE Floats inverse_factor(Floats x) {
  if constexpr (kActivation == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kLinear = -1.5957691216F * kLog2E;
    x = at_least(-10.061F, at_most(9.0F, x));
    return one_plus_exp2<kDegree>(x, polynomial(mul(x, x), kLinear, kLinear * 0.044715F));
  } else if constexpr (kActivation == Activation::kGelu) {
    // A minimax fit of the normal distribution's logit: with an exact exponential it gives the
    // distribution within 9e-8 for every x.
    x = at_least(-7.321F, at_most(6.5F, x));
    return one_plus_exp2<kDegree>(
        x, polynomial(mul(x, x), -2.30220633F, -0.104845052F, 1.03303761e-4F, 1.56145345e-4F,
                      -1.08699655e-5F, 3.39940633e-7F, -3.98820744e-9F));
  } else if constexpr (kActivation == Activation::kQuickGelu) {
    return one_plus_exp2<kDegree>(at_least(-52.11F, at_most(47.0F, x)), -kQuickSlope * kLog2E);
  } else {
    return one_plus_exp2<kDegree>(at_least(-88.7F, at_most(80.0F, x)), -kLog2E);
  }
}

template <Activation kActivation, int kDegree>
HWY_INLINE Floats activate(Floats x) {
  if constexpr (kActivation == Activation::kNone) {
    return x;
  } else if constexpr (kActivation == Activation::kRelu) {
    return at_least(0.0F, x);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return div(1.0F, inverse_factor<kActivation, kDegree>(x));
  } else {
    return div(x, inverse_factor<kActivation, kDegree>(x));
  }
}

HWY_INLINE Vector one_if_positive(Vector x) {
  return hn::IfThenElseZero(hn::Gt(x, hn::Zero(F32())), hn::Set(F32(), 1));
}
ONEPASS_LIFT(steps_up, one_if_positive)

/// Returns the activation's derivative, and sets `value` to the activation.
template <Activation kActivation>
HWY_INLINE Floats differentiate(Floats x, Floats& value) {
  constexpr int kDegree = 5;
  if constexpr (kActivation == Activation::kNone || kActivation == Activation::kRelu) {
    value = activate<kActivation, kDegree>(x);
    return kActivation == Activation::kNone ? splat(1) : steps_up(x);
  } else {
    const Floats factor = div(1.0F, inverse_factor<kActivation, kDegree>(x));
    const Floats bell = mul(factor, sub(1.0F, factor));
    value = kActivation == Activation::kSigmoid ? factor : mul(x, factor);
    if constexpr (kActivation == Activation::kSigmoid) return bell;
    if constexpr (kActivation == Activation::kSilu) return mul_add(x, bell, factor);
    if constexpr (kActivation == Activation::kQuickGelu) {
      return mul_add(mul(x, bell), kQuickSlope, factor);
    }
    const Floats square = at_most(176.0F, mul(x, x));
    if constexpr (kActivation == Activation::kGelu) {
      return mul_add(mul(x, 0.39894228F), exp2_plus<kDegree>(square, -0.5F * kLog2E, 0.0F), factor);
    }
    return mul_add(mul(x, bell), polynomial(square, 1.59576912F, 0.214064449F), factor);
  }
}

template <Activation kActivation>
using ActivationTag = std::integral_constant<Activation, kActivation>;

/// Calls body(tag), with the activation as a constant, if it is one of those listed.
template <Activation... kChoices, class Body>
HWY_INLINE void with_activation(Activation activation, const Body& body) {
  ((activation == kChoices ? body(ActivationTag<kChoices>()) : void()), ...);
}

/// Calls body(format, tag) for a type and one of the activations that may follow a norm.
template <class Body>
HWY_INLINE void with_norm_activation(DType dtype, Activation activation, const Body& body) {
  using enum Activation;
  with_format(dtype, [&](auto format) ONEPASS_LAMBDA {
    with_activation<kNone, kSilu, kGelu, kGeluTanh, kRelu, kQuickGelu>(
        activation, [&](auto tag) ONEPASS_LAMBDA { body(format, tag); });
  });
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
