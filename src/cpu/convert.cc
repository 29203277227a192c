// Conversions between a tensor's type and float32.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/convert.cc"
#include <hwy/foreach_target.h>

#include "cpu/convert.h"
#include "cpu/forms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

void convert(const Operand from, const Operand to, std::int64_t count) {
  const bool widens = to.dtype == DType::kFloat32;
  with_format(widens ? from.dtype : to.dtype, [&]<class Format>(Format) ONEPASS_LAMBDA {
    sweep(0, count, [&](auto at) ONEPASS_LAMBDA {
      if (widens) {
        store<Float32>(at, to, load<Format>(at, from), false);
      } else {
        store<Format>(at, to, load<Float32>(at, from), false);
      }
    });
  });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

namespace {

Operand row_at(const void* data, DType dtype) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), 0, 0, dtype, false};
}

}  // namespace

void widen(const std::byte* from, DType dtype, std::int64_t count, float* to) {
  ONEPASS_DISPATCH(convert)(row_at(from, dtype), row_at(to, DType::kFloat32), count);
}

void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype) {
  ONEPASS_DISPATCH(convert)(row_at(from, DType::kFloat32), row_at(to, dtype), count);
}

}  // namespace onepass::cpu
#endif
