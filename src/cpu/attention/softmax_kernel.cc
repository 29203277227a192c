#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/softmax_kernel.cc"
#include <hwy/foreach_target.h>

#include <limits>

#include "cpu/attention/softmax_kernels.h"
#include "cpu/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

ONEPASS_LIFT(larger, hn::Max)

/// For x up to 0. It is exactly 1 there, and exactly 0 from -87.7 down.
HWY_INLINE Floats exponential(Floats x) { return exp2_plus<5>(at_least(-88.0F, x), kLog2E, 0.0F); }

void softmax_step(const Columns& shared, const Softmax& softmax) {
  const Columns scores = shared;
  const std::int64_t stride = scores.stride;
  for (std::int64_t column = 0; column < scores.count; column += lanes()) {
    float* const first = scores.data + column;
    float* const end = first + round_up(scores.rows, 4) * stride;
    for (float* at = first + scores.rows * stride; at != end; at += stride) {
      hn::StoreU(hn::Set(F32(), kHidden), F32(), at);
    }
    const auto four_keys = [&](const float* at) ONEPASS_LAMBDA {
      return floats(hn::LoadU(F32(), at), hn::LoadU(F32(), at + stride),
                    hn::LoadU(F32(), at + 2 * stride), hn::LoadU(F32(), at + 3 * stride));
    };
    const Vector before = hn::LoadU(F32(), softmax.maxima + column);
    Floats tops = floats(before, before, before, before);
    for (const float* at = first; at != end; at += 4 * stride) tops = larger(tops, four_keys(at));
    const Vector top =
        hn::Max(hn::Max(part<0>(tops), part<1>(tops)), hn::Max(part<2>(tops), part<3>(tops)));
    Floats sums = splat(0);
    for (float* at = first; at != end; at += 4 * stride) {
      const Floats weights = exponential(sub(four_keys(at), top));
      hn::StoreU(part<0>(weights), F32(), at);
      hn::StoreU(part<1>(weights), F32(), at + stride);
      hn::StoreU(part<2>(weights), F32(), at + 2 * stride);
      hn::StoreU(part<3>(weights), F32(), at + 3 * stride);
      sums = add(sums, weights);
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

void mask_scores(const Columns& scores, const float* last) {
  change_columns(
      scores, [&](std::int64_t column) ONEPASS_LAMBDA { return hn::LoadU(F32(), last + column); },
      [](Vector score, Vector limit, std::int64_t row, std::int64_t /*offset*/) ONEPASS_LAMBDA {
        return hn::IfThenElse(hn::Gt(hn::Set(F32(), static_cast<float>(row)), limit),
                              hn::Set(F32(), kHidden), score);
      });
}

template <class Factor>
HWY_INLINE void scale_columns(const Columns& columns, const Factor& factor_of) {
  change_columns(columns, factor_of,
                 [](Vector value, Vector factor, std::int64_t /*row*/, std::int64_t /*offset*/)
                     ONEPASS_LAMBDA { return hn::Mul(value, factor); });
}

void multiply_columns(const Columns& columns, float factor) {
  scale_columns(columns,
                [&](std::int64_t /*column*/) ONEPASS_LAMBDA { return hn::Set(F32(), factor); });
}

void divide_columns(const Columns& columns, const float* totals) {
  scale_columns(columns, [&](std::int64_t column) ONEPASS_LAMBDA {
    const Vector total = hn::LoadU(F32(), totals + column);
    return hn::IfThenZeroElse(hn::Eq(total, hn::Zero(F32())), hn::Div(hn::Set(F32(), 1), total));
  });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void softmax_step(const Columns& scores, const Softmax& softmax) {
  ONEPASS_DISPATCH(softmax_step)(scores, softmax);
}

void add_scores(const Columns& scores, const float* bias) {
  ONEPASS_DISPATCH(add_scores)(scores, bias);
}

void mask_scores(const Columns& scores, const float* last) {
  ONEPASS_DISPATCH(mask_scores)(scores, last);
}

void multiply_columns(const Columns& columns, float factor) {
  ONEPASS_DISPATCH(multiply_columns)(columns, factor);
}

void divide_columns(const Columns& columns, const float* totals) {
  ONEPASS_DISPATCH(divide_columns)(columns, totals);
}

}  // namespace onepass::cpu
#endif
