#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/softmax_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cfloat>
#include <limits>

#include "cpu/attention/int16_kernels.h"
#include "cpu/attention/mask_kernels.h"
#include "cpu/attention/softmax_kernels.h"
#include "cpu/gemm/pairs-inl.h"
#include "cpu/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

ONEPASS_LIFT(larger, hn::Max)

/// For x up to 0. It is exactly 1 there, and exactly 0 from -87.7 down.
template <int kDegree = 5>
HWY_INLINE Floats exponential(Floats x) {
  return exp2_plus<kDegree>(at_least(-88.0F, x), kLog2E, 0.0F);
}

/// One vector of each of four keys.
HWY_INLINE Floats load_keys(const float* at, std::int64_t stride) {
  return floats(hn::LoadU(F32(), at), hn::LoadU(F32(), at + stride),
                hn::LoadU(F32(), at + 2 * stride), hn::LoadU(F32(), at + 3 * stride));
}

HWY_INLINE void store_keys(Floats keys, float* at, std::int64_t stride) {
  hn::StoreU(part<0>(keys), F32(), at);
  hn::StoreU(part<1>(keys), F32(), at + stride);
  hn::StoreU(part<2>(keys), F32(), at + 2 * stride);
  hn::StoreU(part<3>(keys), F32(), at + 3 * stride);
}

/// Rounds one vector of columns, whose largest weights are given, and returns their scales.
HWY_INLINE Vector round_weights(float* first, const float* end, std::int64_t stride, Ints largest) {
  const Vector multiplier = hn::Div(hn::Set(F32(), kLargestWeight), from_bits(largest));
  float* to = first;
#pragma GCC unroll 2
  for (const float* at = first; at != end; at += 2 * stride, to += stride) {
    hn::StoreU(
        pair_of(F32(), hn::LoadU(F32(), at), multiplier, hn::LoadU(F32(), at + stride), multiplier),
        F32(), to);
  }
  return hn::Mul(from_bits(largest), hn::Set(F32(), 1 / kLargestWeight));
}

template <bool kRounds>
HWY_INLINE void take_keys(const Columns scores, const Softmax softmax, const float* value_scales,
                          float* scales) {
  const std::int64_t stride = scores.stride;
  for (std::int64_t column = 0; column < scores.count; column += lanes()) {
    float* const first = scores.data + column;
    float* const end = first + round_up(scores.rows, 4) * stride;
    for (float* at = first + scores.rows * stride; at != end; at += stride) {
      hn::StoreU(hn::Set(F32(), kHidden), F32(), at);
    }
    const Vector before = hn::LoadU(F32(), softmax.maxima + column);
    Floats tops = floats(before, before, before, before);
    for (const float* at = first; at != end; at += 4 * stride)
      tops = larger(tops, load_keys(at, stride));
    const Vector top =
        hn::Max(hn::Max(part<0>(tops), part<1>(tops)), hn::Max(part<2>(tops), part<3>(tops)));
    Floats sums = splat(0);
    Ints largest = bits_of(hn::Set(F32(), kLeastRounded));
    const float* scale = value_scales;
    for (float* at = first; at != end; at += 4 * stride) {
      Floats weights = exponential<kRounds ? 3 : 5>(sub(load_keys(at, stride), top));
      sums = add(sums, weights);
      if constexpr (kRounds) {
        weights = mul(weights, floats(part<0>(scale[0]), part<0>(scale[1]), part<0>(scale[2]),
                                      part<0>(scale[3])));
        // As integers, so that a value's NaN is kept.
        largest = hn::Max(largest,
                          hn::Max(hn::Max(bits_of(part<0>(weights)), bits_of(part<1>(weights))),
                                  hn::Max(bits_of(part<2>(weights)), bits_of(part<3>(weights)))));
        scale += 4;
      }
      store_keys(weights, at, stride);
    }
    if constexpr (kRounds) {
      hn::StoreU(round_weights(first, end, stride, largest), F32(), scales + column);
    }
    const Vector sum =
        hn::Add(hn::Add(part<0>(sums), part<1>(sums)), hn::Add(part<2>(sums), part<3>(sums)));
    const Vector keep = part<0>(exponential(sub(before, top)));
    float* const total = softmax.totals + column;
    hn::StoreU(hn::MulAdd(hn::LoadU(F32(), total), keep, sum), F32(), total);
    hn::StoreU(top, F32(), softmax.maxima + column);
    hn::StoreU(keep, F32(), softmax.keep + column);
  }
}

void softmax_step(const Columns& scores, const Softmax& softmax) {
  take_keys<false>(scores, softmax, nullptr, nullptr);
}

void softmax_step_in_int16(const Columns& scores, const Softmax& softmax, const float* value_scales,
                           float* scales) {
  take_keys<true>(scores, softmax, value_scales, scales);
}

/// Replaces each vector by change(vector, its column's term, row, offset).
template <class Term, class Change>
HWY_INLINE void change_columns(const Columns columns, const Term& term_of, const Change& change) {
  for (std::int64_t column = 0; column < columns.count; column += lanes()) {
    const Vector term = term_of(column);
    for (std::int64_t row = 0; row < columns.rows; ++row) {
      const std::int64_t offset = row * columns.stride + column;
      hn::StoreU(change(hn::LoadU(F32(), columns.data + offset), term, row, offset), F32(),
                 columns.data + offset);
    }
  }
}

void add_scores(const Columns& scores, const float* bias) {
  change_columns(
      scores, [](std::int64_t /*column*/) ONEPASS_LAMBDA { return hn::Zero(F32()); },
      [&](Vector score, Vector /*term*/, std::int64_t /*row*/, std::int64_t offset)
          ONEPASS_LAMBDA { return hn::Add(score, hn::LoadU(F32(), bias + offset)); });
}

void add_mask(const Columns& scores, const float* mask) {
  change_columns(
      scores, [](std::int64_t /*column*/) ONEPASS_LAMBDA { return hn::Set(F32(), kHidingTerm); },
      [&](Vector score, Vector limit, std::int64_t /*row*/, std::int64_t offset) ONEPASS_LAMBDA {
        const Vector term = hn::LoadU(F32(), mask + offset);
        return hn::IfThenElse(hn::Le(term, limit), hn::Set(F32(), kHidden), hn::Add(score, term));
      });
}

void hide_scores(const Columns& shared, const float* firsts, const float* ends) {
  const Columns scores = shared;
  for (std::int64_t column = 0; column < scores.count; column += lanes()) {
    const Vector first = hn::LoadU(F32(), firsts + column);
    const Vector end = hn::LoadU(F32(), ends + column);
    for (std::int64_t row = 0; row < scores.rows; ++row) {
      float* const at = scores.data + row * scores.stride + column;
      const Vector key = hn::Set(F32(), static_cast<float>(row));
      const auto is_seen = hn::And(hn::Ge(key, first), hn::Lt(key, end));
      hn::StoreU(hn::IfThenElse(is_seen, hn::LoadU(F32(), at), hn::Set(F32(), kHidden)), F32(), at);
    }
  }
}

HWY_INLINE Vector if_below_one(Vector x, Vector yes, Vector no) {
  return hn::IfThenElse(hn::Lt(x, hn::Set(F32(), 1)), yes, no);
}
ONEPASS_LIFT(where_below_one, if_below_one)
ONEPASS_LIFT(magnitudes, hn::Abs)
ONEPASS_LIFT(with_signs, hn::CopySignToAbs)

/// tanh(x) is Lambert's continued fraction below 1, where its five terms are within a relative
/// 6e-8, and (1 - e^-2x) / (1 + e^-2x) from there on, where that does not cancel.
void cap_scores(const Columns& shared, double cap) {
  const Columns scores = shared;
  const std::int64_t stride = scores.stride;
  const auto limit = static_cast<float>(cap);
  const auto inverse = static_cast<float>(std::min<double>(1 / cap, FLT_MAX));
  for (std::int64_t column = 0; column < scores.count; column += lanes()) {
    for (std::int64_t row = 0; row < scores.rows; row += 4) {
      float* const at = scores.data + row * stride + column;
      const Floats score = load_keys(at, stride);
      const Floats x = mul(magnitudes(score), inverse);
      const Floats square = mul(x, x);
      const Floats decay = exponential(mul(x, -2.0F));
      const Floats above =
          where_below_one(x, mul(score, polynomial(square, 1.0F, 1.0F / 9, 1.0F / 945)),
                          with_signs(mul(sub(1.0F, decay), limit), score));
      const Floats below =
          where_below_one(x, polynomial(square, 1.0F, 4.0F / 9, 1.0F / 63), add(1.0F, decay));
      store_keys(div(above, below), at, stride);
    }
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void softmax_step(const Columns& scores, const Softmax& softmax) {
  ONEPASS_DISPATCH(softmax_step)(scores, softmax);
}

void softmax_step_in_int16(const Columns& scores, const Softmax& softmax, const float* value_scales,
                           float* scales) {
  ONEPASS_DISPATCH(softmax_step_in_int16)(scores, softmax, value_scales, scales);
}

void add_scores(const Columns& scores, const float* bias) {
  ONEPASS_DISPATCH(add_scores)(scores, bias);
}

void add_mask(const Columns& scores, const float* mask) {
  ONEPASS_DISPATCH(add_mask)(scores, mask);
}

void hide_scores(const Columns& scores, const float* firsts, const float* ends) {
  ONEPASS_DISPATCH(hide_scores)(scores, firsts, ends);
}

void cap_scores(const Columns& scores, double cap) { ONEPASS_DISPATCH(cap_scores)(scores, cap); }

}  // namespace onepass::cpu
#endif
