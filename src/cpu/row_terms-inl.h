// The terms that the norm and quantization kernels share, each bound to one row.

#if defined(ONEPASS_CPU_ROW_TERMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_ROW_TERMS_INL_H_
#undef ONEPASS_CPU_ROW_TERMS_INL_H_
#else
#define ONEPASS_CPU_ROW_TERMS_INL_H_
#endif

#include <cstdint>

#include "cpu/row_kernels.h"
#include "cpu/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// x1 + x2 + bias in float32. Later sweeps add again from the cache, which costs no more than
/// keeping the sum would, and needs no scratch.
template <class Format>
class RowSum {
 public:
  HWY_INLINE RowSum(const SumOperands& x, std::int64_t row)
      : x1_(x.x1.row(row)), x2_(x.x2.row(row)), bias_(x.bias.row(row)) {}

  template <class At>
  HWY_INLINE Floats operator()(At at) const {
    Floats sum = load<Format>(at, x1_);
    if (x2_) {
      sum = add(sum, load<Format>(at, x2_));
      if (bias_) sum = add(sum, load_parameter<Format>(at, bias_));
    }
    return sum;
  }

  template <class At>
  HWY_INLINE void prefetch(At at) const {
    prefetch_ahead<Format>(at, x1_);
    if (x2_) prefetch_ahead<Format>(at, x2_);
  }

 private:
  Operand x1_;
  Operand x2_;
  Operand bias_;
};

/// gamma + offset, where an absent gamma is 1.
template <class Format>
class RowGamma {
 public:
  HWY_INLINE RowGamma(const Operand& gamma, float offset, std::int64_t row)
      : gamma_(gamma.row(row)), offset_(offset), has_offset_(offset != 0) {}

  template <class At>
  HWY_INLINE Floats operator()(At at) const {
    if (!gamma_) return splat(1 + offset_);
    const Floats gamma = load_parameter<Format>(at, gamma_);
    return has_offset_ ? add(gamma, offset_) : gamma;
  }

 private:
  Operand gamma_;
  float offset_;
  bool has_offset_;
};

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
