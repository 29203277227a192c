// The kernel that writes the results of the four row norms.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm/norm_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/norm/norm_kernels.h"
#include "cpu/rows/row_terms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Specialization>
HWY_NOINLINE void normalize_rows(Specialization spec, const NormOperands& shared, Extent extent,
                                 RowStates states) {
  using Data = typename Specialization::Data;
  const NormOperands operands = shared;  // A copy, which no store can change.
  sweep_output<Data>(extent, operands.y, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const RowSum<Specialization, Phase::kWrite> source(spec, operands.x, extent, row);
    const RowAffine affine(spec, operands.affine, row);
    const Operand y = operands.y.row(row);
    const Normalizer norm = states.norm(row);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const Floats x = source(at);
      source.keep(at, x);
      const Floats unit = normalized(spec, x, norm);
      const Floats result = spec.has(kBeta) ? mul_add(unit, affine.gamma(at), affine.beta(at))
                                            : mul(unit, affine.gamma(at));
      store<Data>(at, y, result, spec.has(kStream));
    });
  });
}

void normalize(const NormOperands& operands, Extent extent, RowStates states) {
  const auto& [x, affine, y] = operands;
  const Options options =
      options_of(x, Phase::kWrite) | options_of(affine) |
      option_if(can_stream(y) || (y.stream && shifts_rows(y, extent)), kStream) |
      (affine.beta.present() ? kMove : options_of(states, extent.rows));
  constexpr Options kLayer = kMove | kGamma | kBeta;
  constexpr Options kAfterAdd = kOffset | kStream | kBias | kSum;
  specialize<Variant<kGamma, kOffset | kStream>, Variant<kLayer, kStream>,
             Variant<kAdd | kGamma, kAfterAdd>, Variant<kAdd | kLayer, kAfterAdd & ~kOffset>>(
      options, {x.x1.dtype, x.x2.dtype, y.dtype},
      {x.bias.dtype, affine.gamma.dtype, affine.beta.dtype},
      [&](auto spec) ONEPASS_LAMBDA { normalize_rows(spec, operands, extent, states); });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void normalize(const NormOperands& operands, Extent extent, RowStates states) {
  ONEPASS_DISPATCH(normalize)(operands, extent, states);
}

}  // namespace onepass::cpu
#endif
