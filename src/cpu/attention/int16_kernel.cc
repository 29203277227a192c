#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/int16_kernel.cc"
#include <hwy/foreach_target.h>

#include <array>

#include "cpu/attention/int16_kernels.h"
#include "cpu/gemm/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

using Step = hn::CappedTag<float, kInt16HeadStep>;

void round_queries(const Columns& shared, float* pairs, float* scales) {
  const Columns queries = shared;
  const std::int64_t half = queries.rows / 2 * queries.stride;
  for (std::int64_t column = 0; column < queries.count; column += lanes()) {
    const float* const first = queries.data + column;
    Ints absmax = bits_of(hn::Set(F32(), kLeastRounded));
    Vector total = hn::Zero(F32());
    for (std::int64_t at = 0; at < half; at += queries.stride) {
      const Ints a = magnitude_bits(hn::LoadU(F32(), first + at));
      const Ints b = magnitude_bits(hn::LoadU(F32(), first + at + half));
      absmax = hn::Max(absmax, hn::Max(a, b));
      total = hn::Add(total, hn::Add(from_bits(a), from_bits(b)));
    }
    // Rounding adds up to kLargestInt16Head / 2 to the sum of the magnitudes.
    const Ints size = hn::Max(absmax, magnitude_bits(hn::Mul(total, hn::Set(F32(), 0.504F))));
    const Vector multiplier = hn::Div(hn::Set(F32(), INT16_MAX), from_bits(size));
    hn::StoreU(hn::Mul(from_bits(size), hn::Set(F32(), 1.0F / INT16_MAX)), F32(), scales + column);
    for (std::int64_t at = 0; at < half; at += queries.stride) {
      hn::StoreU(pair_of(F32(), hn::LoadU(F32(), first + at), multiplier,
                         hn::LoadU(F32(), first + at + half), multiplier),
                 F32(), pairs + column + at);
    }
  }
}

/// Sets the rows' scales, and returns what multiplies each to `largest`.
HWY_INLINE std::array<float, kRoundedRows> find_scales(const HeadRows& rows, float largest,
                                                       float* scales) {
  const hn::RebindToSigned<Step> bits;
  const hn::FixedTag<float, kRoundedRows> four;
  const hn::RebindToSigned<decltype(four)> four_bits;
  const auto absmax = [&](const float* row) ONEPASS_LAMBDA {
    auto top = hn::BitCast(bits, hn::Set(Step(), kLeastRounded));
    for (std::int64_t index = 0; index < rows.depth; index += std::int64_t(hn::Lanes(bits))) {
      top = hn::Max(top, hn::BitCast(bits, hn::Abs(hn::LoadU(Step(), row + index))));
    }
    return hn::ReduceMax(bits, top);
  };
  const auto sizes = hn::BitCast(
      four, hn::Dup128VecFromValues(four_bits, absmax(rows.data[0]), absmax(rows.data[1]),
                                    absmax(rows.data[2]), absmax(rows.data[3])));
  std::array<float, kRoundedRows> multipliers{};
  hn::StoreU(hn::Mul(sizes, hn::Set(four, 1 / largest)), four, scales);
  hn::StoreU(hn::Div(hn::Set(four, largest), sizes), four, multipliers.data());
  return multipliers;
}

/// Pairs `count` elements of two rows, which is a multiple of 4.
HWY_INLINE void pair_rows(const float* low, float low_multiplier, const float* high,
                          float high_multiplier, std::int64_t count, float* to) {
  std::int64_t index = 0;
  const auto pair_all = [&](auto d) ONEPASS_LAMBDA {
    const auto step = static_cast<std::int64_t>(hn::Lanes(d));
    for (; index + step <= count; index += step) {
      hn::StoreU(pair_of(d, hn::LoadU(d, low + index), hn::Set(d, low_multiplier),
                         hn::LoadU(d, high + index), hn::Set(d, high_multiplier)),
                 d, to + index);
    }
  };
  pair_all(F32());
  pair_all(hn::FixedTag<float, 4>());
}

void round_keys(const HeadRows& keys, float* pairs, float* scales) {
  const std::int64_t half = keys.depth / 2;
  const auto multipliers = find_scales(keys, INT16_MAX, scales);
  for (std::size_t key = 0; key < multipliers.size(); ++key, pairs += half) {
    pair_rows(keys.data[key], multipliers[key], keys.data[key] + half, multipliers[key], half,
              pairs);
  }
}

void round_values(const HeadRows& values, float* pairs, float* scales) {
  const auto multipliers = find_scales(values, kLargestValue, scales);
  for (std::size_t key = 0; key < multipliers.size(); key += 2, pairs += values.depth) {
    pair_rows(values.data[key], multipliers[key], values.data[key + 1], multipliers[key + 1],
              values.depth, pairs);
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void round_queries(const Columns& queries, float* pairs, float* scales) {
  ONEPASS_DISPATCH(round_queries)(queries, pairs, scales);
}

void round_keys(const HeadRows& keys, float* pairs, float* scales) {
  ONEPASS_DISPATCH(round_keys)(keys, pairs, scales);
}

void round_values(const HeadRows& values, float* pairs, float* scales) {
  ONEPASS_DISPATCH(round_values)(values, pairs, scales);
}

}  // namespace onepass::cpu
#endif
