// Conversions between a tensor's type and float32.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/convert.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/convert.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class From, class To>
HWY_INLINE void convert(const void* source, void* target, std::int64_t count, DType dtype) {
  const auto row_at = [&]<class Format>(Format, const void* data) ONEPASS_LAMBDA {
    return Operand{static_cast<std::byte*>(const_cast<void*>(data)), 0, 0,
                   Format::kSize == 4 ? DType::kFloat32 : dtype, false};
  };
  const Operand from = row_at(From(), source);
  const Operand to = row_at(To(), target);
  sweep_tile({1, count}, [&](std::int64_t /*row*/, auto positions) ONEPASS_LAMBDA {
    sweep(positions,
          [&](auto at) ONEPASS_LAMBDA { store<To>(at, to, load<From>(at, from), false); });
  });
}

// Rows are often short, so these take their arguments in registers: loading a copied structure
// would wait for the stores of the row before.

void widen(const std::byte* from, DType dtype, std::int64_t count, float* to) {
  with_format(dtype, [&]<class Format>(Format)
                         ONEPASS_LAMBDA { convert<Format, Float32>(from, to, count, dtype); });
}

void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype) {
  with_format(dtype, [&]<class Format>(Format)
                         ONEPASS_LAMBDA { convert<Float32, Format>(from, to, count, dtype); });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void widen(const std::byte* from, DType dtype, std::int64_t count, float* to) {
  ONEPASS_DISPATCH(widen)(from, dtype, count, to);
}

void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype) {
  ONEPASS_DISPATCH(narrow)(from, count, to, dtype);
}

}  // namespace onepass::cpu
#endif
