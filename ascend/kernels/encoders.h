#pragma once

// Rounds float32 to the quantized types. A2 has no cast to int8 or int4, and one through half alone
// would round twice. So of three casts the first rounds, to int32, and the other two are exact.

#include "kernel_operator.h"
#include "kernels/buffers.h"

namespace onepass::ascend::kernel {

/// Sets the factor of the cast from int32 to half, once for a kernel.
__aicore__ inline void prepare_to_encode() {
  AscendC::SetDeqScale(static_cast<half>(1.0F));
  AscendC::PipeBarrier<PIPE_V>();
}

/// Overwrites `values` and `spare`.
__aicore__ inline void encode(const Bytes& to, const Floats& values, const Floats& spare,
                              int32_t type, int32_t count) {
  constexpr AscendC::RoundMode kToEven = AscendC::RoundMode::CAST_RINT;
#if ONEPASS_HAS_FLOAT8
  if (type == kFloat8E4M3FN)
    return AscendC::Cast(to.ReinterpretCast<fp8_e4m3fn_t>(), values, kToEven, count);
  if (type == kFloat8E5M2)
    return AscendC::Cast(to.ReinterpretCast<fp8_e5m2_t>(), values, kToEven, count);
  if (type == kHiFloat8) {
    return AscendC::Cast(to.ReinterpretCast<hifloat8_t>(), values, AscendC::RoundMode::CAST_ROUND,
                         count);
  }
#endif
  const auto integers = spare.ReinterpretCast<int32_t>();
  const auto halves = values.ReinterpretCast<half>();
  AscendC::Cast(integers, values, kToEven, count);
  AscendC::Cast(halves, integers, AscendC::RoundMode::CAST_NONE, count);
  if (type == kInt8) {
    AscendC::Cast(to.ReinterpretCast<int8_t>(), halves, kToEven, count);
  } else {
    AscendC::Cast(to.ReinterpretCast<AscendC::int4b_t>(), halves, kToEven, count);
  }
}

}  // namespace onepass::ascend::kernel
