#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/transformer/rotary.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/storage-inl.h"
#include "cpu/transformer/rotary.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

void rotate_halves(const Operand& heads, Extent extent, const float* cos, const float* sin) {
  const std::int64_t half = extent.columns / 2;
  sweep_tile({extent.rows, half}, [&](std::int64_t head, auto positions) ONEPASS_LAMBDA {
    const Operand first = heads.row(head);
    const Operand second = first.column(half);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const auto table = [&](const float* from)
                             ONEPASS_LAMBDA { return load<Float32>(at, float_rows(from)); };
      const Floats a = load<Mixed>(at, first);
      const Floats b = load<Mixed>(at, second);
      store<Mixed>(at, first, mul_sub(a, table(cos), mul(b, table(sin))), false);
      store<Mixed>(at, second, mul_add(b, table(cos + half), mul(a, table(sin + half))), false);
    });
  });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void rotate_halves(const Operand& heads, Extent extent, const float* cos, const float* sin) {
  ONEPASS_DISPATCH(rotate_halves)(heads, extent, cos, sin);
}

}  // namespace onepass::cpu
#endif
