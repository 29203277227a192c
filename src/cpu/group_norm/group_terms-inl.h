// What group_norm's kernels share to work on a vector of groups or of channels at a time.

#if defined(ONEPASS_CPU_GROUP_TERMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_GROUP_TERMS_INL_H_
#undef ONEPASS_CPU_GROUP_TERMS_INL_H_
#else
#define ONEPASS_CPU_GROUP_TERMS_INL_H_
#endif

#include <cstdint>

#include "cpu/group_norm/group_kernels.h"
#include "cpu/rows/totals-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Reads a table as if each entry stood `period` times in a row. It divides in fixed point, which
/// is exact while index * period < 2^24. The table needs a vector of padding.
class Repeats {
 public:
  explicit Repeats(std::int64_t period)
      : reciprocal_((kOne - 1) / static_cast<std::int32_t>(period) + 1) {}

  /// One vector, from `index` on.
  HWY_INLINE Vector operator()(const float* table, std::int64_t index) const {
    const std::int64_t quotient = index * reciprocal_;
    const Ints fractions = hn::Add(hn::Mul(hn::Iota(I32(), 0), ints(reciprocal_)),
                                   ints(static_cast<std::int32_t>(quotient & (kOne - 1))));
    return hn::TableLookupLanes(hn::LoadU(F32(), table + (quotient >> kBits)),
                                hn::IndicesFromVec(F32(), hn::ShiftRight<kBits>(fractions)));
  }

  /// One chunk. The table needs as much padding.
  HWY_INLINE Floats chunk_of(const float* table, std::int64_t index) const {
    return floats((*this)(table, index), (*this)(table, index + lanes()),
                  (*this)(table, index + 2 * lanes()), (*this)(table, index + 3 * lanes()));
  }

 private:
  static constexpr int kBits = 24;
  static constexpr std::int32_t kOne = 1 << kBits;

  std::int32_t reciprocal_;
};

/// `folds` for each lane.
HWY_INLINE hn::Mask<F32> lanes_fold(Vector factors) {
  const Vector size = hn::Abs(factors);
  return hn::Or(hn::Eq(size, hn::Zero(F32())), between(1 / kLargestFolded, size, kLargestFolded));
}

/// Whether each of these factors folds. The table needs a vector of padding.
HWY_INLINE bool factors_fold(const float* factors, std::int64_t count) {
  for (std::int64_t index = 0; index < count; index += lanes()) {
    if (!all_rows(lanes_fold(hn::LoadU(F32(), factors + index)), index, count)) return false;
  }
  return true;
}

/// How many of these groups come before the first whose normalization does not fold.
HWY_INLINE std::int64_t groups_that_fold(RowStates states, std::int64_t groups) {
  for (std::int64_t first = 0; first < groups; first += lanes()) {
    const auto field = [&](int index)
                           ONEPASS_LAMBDA { return hn::LoadU(F32(), &states.at(index, first)); };
    const Vector mean = field(RowStates::kScalar);
    const auto near = hn::Le(hn::Mul(mean, mean), hn::Mul(hn::Set(F32(), kFarthestFolded),
                                                          field(RowStates::kSecondScalar)));
    const auto plain = hn::And(hn::Eq(field(RowStates::kPrescale), hn::Set(F32(), 1)),
                               lanes_fold(field(RowStates::kGain)));
    const std::intptr_t lane =
        hn::FindFirstTrue(F32(), hn::AndNot(hn::And(near, plain), rows_from(first, groups)));
    if (lane >= 0) return first + lane;
  }
  return groups;
}

/// `fold` for every channel, to the bit. The extent is the groups, and the channels of each, with
/// at most kMostTabled in all. The tables need a vector of padding, and may be folded in place.
HWY_INLINE void fold_channels(RowStates states, Extent extent, const float* gamma,
                              const float* beta, float* weight, float* offset) {
  const Repeats groups(extent.columns);
  for (std::int64_t i = 0; i < extent.rows * extent.columns; i += lanes()) {
    const Vector product =
        hn::Mul(groups(&states.at(RowStates::kGain, 0), i), hn::LoadU(F32(), gamma + i));
    const Vector moved = hn::Mul(groups(&states.at(RowStates::kMean, 0), i), product);
    hn::StoreU(hn::Sub(hn::LoadU(F32(), beta + i), moved), F32(), offset + i);
    hn::StoreU(product, F32(), weight + i);
  }
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
