#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/mask_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <limits>

#include "cpu/attention/mask_kernels.h"
#include "cpu/simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

using Flags = hn::Rebind<std::uint8_t, F32>;
constexpr float kNever = -std::numeric_limits<float>::infinity();

/// Calls body(index, size) for each vector of `count` elements. The size of a whole one is a
/// constant there.
template <class D, class Body>
HWY_INLINE void each_vector(D d, std::int64_t count, const Body& body) {
  const auto step = static_cast<std::int64_t>(hn::Lanes(d));
  std::int64_t index = 0;
  for (; index + step <= count; index += step) body(index, hn::Lanes(d));
  if (index < count) body(index, static_cast<std::size_t>(count - index));
}

/// NaN is not hidden: it reaches the result.
HWY_INLINE hn::Mask<F32> is_visible(Vector terms) {
  return hn::Not(hn::Le(terms, hn::Set(F32(), kHidingTerm)));
}

HWY_INLINE Vector load_terms(const float* terms, std::size_t size) {
  return hn::LoadNOr(hn::Set(F32(), kNever), F32(), terms, size);
}

void scan_flags(const std::uint8_t* flags, std::int64_t key, std::int64_t count, std::uint8_t* seen,
                Sight& sight) {
  Sight found = sight;
  each_vector(U8(), count, [&](std::int64_t index, std::size_t size) ONEPASS_LAMBDA {
    const Bytes bytes = hn::LoadN(U8(), flags + index, size);
    const auto visible = hn::Ne(bytes, hn::Zero(U8()));
    if (hn::AllFalse(U8(), visible)) return;
    if (found.count == 0) found.first = key + index + hn::FindFirstTrue(U8(), visible);
    found.end = key + index + hn::FindLastTrue(U8(), visible) + 1;
    found.count += static_cast<std::int64_t>(hn::CountTrue(U8(), visible));
    hn::StoreU(hn::Or(hn::LoadU(U8(), seen + index), bytes), U8(), seen + index);
  });
  sight = found;
}

void flags_of_terms(const float* terms, std::int64_t count, std::uint8_t* flags, Sight& sight) {
  auto adds = hn::MaskFalse(F32());
  auto is_finite = hn::MaskFalse(F32());
  each_vector(F32(), count, [&](std::int64_t index, std::size_t size) ONEPASS_LAMBDA {
    const Vector term = load_terms(terms + index, size);
    const auto visible = is_visible(term);
    adds = hn::Or(adds, hn::AndNot(hn::Eq(term, hn::Zero(F32())), visible));
    is_finite = hn::Or(is_finite, hn::Gt(term, hn::Set(F32(), kNever)));
    const auto ones = hn::BitCast(U32(), hn::VecFromMask(F32(), visible));
    hn::StoreN(hn::TruncateTo(Flags(), ones), Flags(), flags + index, size);
  });
  sight.adds = sight.adds || !hn::AllFalse(F32(), adds);
  sight.has_finite = sight.has_finite || !hn::AllFalse(F32(), is_finite);
}

void terms_of_flags(const std::uint8_t* flags, std::int64_t count, float* terms) {
  each_vector(F32(), count, [&](std::int64_t index, std::size_t size) ONEPASS_LAMBDA {
    const Ints wide = hn::PromoteTo(I32(), hn::LoadN(Flags(), flags + index, size));
    const auto hidden = hn::RebindMask(F32(), hn::Eq(wide, ints(0)));
    hn::StoreN(hn::IfThenElseZero(hidden, hn::Set(F32(), kNever)), F32(), terms + index, size);
  });
}

bool shows_any(const float* terms, std::int64_t stride, Extent extent) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    auto visible = hn::MaskFalse(F32());
    each_vector(F32(), extent.columns, [&](std::int64_t index, std::size_t size) ONEPASS_LAMBDA {
      visible = hn::Or(visible, is_visible(load_terms(terms + row * stride + index, size)));
    });
    if (!hn::AllFalse(F32(), visible)) return true;
  }
  return false;
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void scan_flags(const std::uint8_t* flags, std::int64_t key, std::int64_t count, std::uint8_t* seen,
                Sight& sight) {
  ONEPASS_DISPATCH(scan_flags)(flags, key, count, seen, sight);
}

void flags_of_terms(const float* terms, std::int64_t count, std::uint8_t* flags, Sight& sight) {
  ONEPASS_DISPATCH(flags_of_terms)(terms, count, flags, sight);
}

void terms_of_flags(const std::uint8_t* flags, std::int64_t count, float* terms) {
  ONEPASS_DISPATCH(terms_of_flags)(flags, count, terms);
}

bool shows_any(const float* terms, std::int64_t stride, Extent extent) {
  return ONEPASS_DISPATCH(shows_any)(terms, stride, extent);
}

}  // namespace onepass::cpu
#endif
