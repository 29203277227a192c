#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rotary/rotary_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/rotary/rotary_kernels.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// One row of each operand.
struct Head {
  Operand x, y, cos, sin;
};

/// Calls body(format, position, head) all over the rows.
template <class Body>
HWY_INLINE void sweep_heads(const Head all, Extent extent, const Body& body) {
  with_float32_or_mixed({all.x.dtype, all.y.dtype}, [&](auto format) ONEPASS_LAMBDA {
    sweep_tile(extent, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
      const Head head{all.x.row(row), all.y.row(row), all.cos.row(row), all.sin.row(row)};
      sweep(positions, [&](auto at) ONEPASS_LAMBDA { body(format, at, head); });
    });
  });
}

void rotate_halves(const Operand& from, const Operand& to, Extent extent, const Operand& cos,
                   const Operand& sin) {
  const std::int64_t half = extent.columns / 2;
  sweep_heads({from, to, cos, sin}, {extent.rows, half},
              [&]<class Format>(Format, auto at, const Head& head) ONEPASS_LAMBDA {
                const auto table = [&](const Operand& entries, std::int64_t first) ONEPASS_LAMBDA {
                  return load<Float32>(at, float_rows(as<float>(entries.data) + first));
                };
                const Floats a = load<Format>(at, head.x);
                const Floats b = load<Format>(at, head.x.column(half));
                store<Format>(at, head.y,
                              mul_sub(a, table(head.cos, 0), mul(b, table(head.sin, 0))), false);
                store<Format>(at, head.y.column(half),
                              mul_add(b, table(head.cos, half), mul(a, table(head.sin, half))),
                              false);
              });
}

/// (a, b) becomes (-b, a).
HWY_INLINE Vector quarter_turn(Vector pairs) {
  const Vector swapped = hn::Reverse2(F32(), pairs);
  return hn::OddEven(swapped, hn::Neg(swapped));
}
ONEPASS_LIFT(quarter_turns, quarter_turn)

void rotate_neighbours(const Operand& from, const Operand& to, Extent extent, const Operand& cos,
                       const Operand& sin) {
  sweep_heads({from, to, cos, sin}, extent,
              [&]<class Format>(Format, auto at, const Head& head) ONEPASS_LAMBDA {
                const Floats pairs = load<Format>(at, head.x);
                const Floats turned = mul(quarter_turns(pairs), load<Float32>(at, head.sin));
                store<Format>(at, head.y, mul_add(pairs, load<Float32>(at, head.cos), turned),
                              false);
              });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void rotate_halves(const Operand& from, const Operand& to, Extent extent, const Operand& cos,
                   const Operand& sin) {
  ONEPASS_DISPATCH(rotate_halves)(from, to, extent, cos, sin);
}

void rotate_neighbours(const Operand& from, const Operand& to, Extent extent, const Operand& cos,
                       const Operand& sin) {
  ONEPASS_DISPATCH(rotate_neighbours)(from, to, extent, cos, sin);
}

}  // namespace onepass::cpu
#endif
