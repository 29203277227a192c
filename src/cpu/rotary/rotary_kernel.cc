#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rotary/rotary_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/rotary/rotary_kernels.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Calls body(format, position, x, y) all over the heads.
template <class Body>
HWY_INLINE void sweep_heads(const Operand from, const Operand to, Extent extent, const Body& body) {
  with_float32_or_mixed({from.dtype, to.dtype}, [&](auto format) ONEPASS_LAMBDA {
    sweep_tile(extent, [&](std::int64_t head, auto positions) ONEPASS_LAMBDA {
      sweep(positions,
            [&](auto at) ONEPASS_LAMBDA { body(format, at, from.row(head), to.row(head)); });
    });
  });
}

void rotate_halves(const Operand& from, const Operand& to, Extent extent, const float* cos,
                   const float* sin) {
  const std::int64_t half = extent.columns / 2;
  sweep_heads(
      from, to, {extent.rows, half},
      [&]<class Format>(Format, auto at, const Operand& x, const Operand& y) ONEPASS_LAMBDA {
        const auto table = [&](const float* entries)
                               ONEPASS_LAMBDA { return load<Float32>(at, float_rows(entries)); };
        const Floats a = load<Format>(at, x);
        const Floats b = load<Format>(at, x.column(half));
        store<Format>(at, y, mul_sub(a, table(cos), mul(b, table(sin))), false);
        store<Format>(at, y.column(half), mul_add(b, table(cos + half), mul(a, table(sin + half))),
                      false);
      });
}

/// (a, b) becomes (-b, a).
HWY_INLINE Vector quarter_turn(Vector pairs) {
  const Vector swapped = hn::Reverse2(F32(), pairs);
  return hn::OddEven(swapped, hn::Neg(swapped));
}
ONEPASS_LIFT(quarter_turns, quarter_turn)

void rotate_neighbours(const Operand& from, const Operand& to, Extent extent, const float* cos,
                       const float* sin) {
  sweep_heads(
      from, to, extent,
      [&]<class Format>(Format, auto at, const Operand& x, const Operand& y) ONEPASS_LAMBDA {
        const Floats pairs = load<Format>(at, x);
        const Floats turned = mul(quarter_turns(pairs), load<Float32>(at, float_rows(sin)));
        store<Format>(at, y, mul_add(pairs, load<Float32>(at, float_rows(cos)), turned), false);
      });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void rotate_halves(const Operand& from, const Operand& to, Extent extent, const float* cos,
                   const float* sin) {
  ONEPASS_DISPATCH(rotate_halves)(from, to, extent, cos, sin);
}

void rotate_neighbours(const Operand& from, const Operand& to, Extent extent, const float* cos,
                       const float* sin) {
  ONEPASS_DISPATCH(rotate_neighbours)(from, to, extent, cos, sin);
}

}  // namespace onepass::cpu
#endif
