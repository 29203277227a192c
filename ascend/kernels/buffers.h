#pragma once

// Float32 buffers in UB, and the way from them to the scalar unit.

#include "kernel_operator.h"
#include "kernels/tiling.h"

namespace onepass::ascend::kernel {

using Bytes = AscendC::LocalTensor<uint8_t>;
using Floats = AscendC::LocalTensor<float>;

constexpr float kLargestFloat = 0x1.fffffep127F;

__aicore__ inline bool is_finite(float value) {
  return value >= -kLargestFloat && value <= kLargestFloat;
}

/// Something for each row of a tile. Device code has no std::array.
template <class T>
struct PerRow {
  T at[kMaxTileRows];  // NOLINT(modernize-avoid-c-arrays)
};

/// Makes the event's second pipe wait for all that its first has been given.
template <AscendC::HardEvent kEvent>
__aicore__ inline void order(AscendC::TPipe& pipe) {
  const AscendC::TEventID id = pipe.FetchEventID(kEvent);
  AscendC::SetFlag<kEvent>(id);
  AscendC::WaitFlag<kEvent>(id);
}

class Buffer {
 public:
  __aicore__ inline Buffer(AscendC::TPipe& pipe, int32_t floats) {
    if (floats > 0) pipe.InitBuffer(buffer_, floats * kFloatBytes);
  }

  __aicore__ inline Floats from(int32_t index) { return buffer_.Get<float>()[index]; }

 private:
  AscendC::TBuf<AscendC::TPosition::VECCALC> buffer_;
};

/// Turns vectors into scalars.
class Reducer {
 public:
  __aicore__ inline explicit Reducer(AscendC::TPipe& pipe)
      : pipe_(pipe), buffer_(pipe, kResult + 2 * kMaxTileColumns / kLanes) {}

  __aicore__ inline float first(const Floats& x) {
    order<AscendC::HardEvent::V_S>(pipe_);
    const float value = x.GetValue(0);
    order<AscendC::HardEvent::S_V>(pipe_);
    return value;
  }

  __aicore__ inline float sum(const Floats& x, int32_t count) {
    AscendC::ReduceSum(buffer_.from(0), x, buffer_.from(kResult), count);
    return first(buffer_.from(0));
  }

  /// NaN if any element is.
  __aicore__ inline float largest(const Floats& x, int32_t count) {
    AscendC::ReduceMax(buffer_.from(0), x, buffer_.from(kResult), count, false);
    return first(buffer_.from(0));
  }

  __aicore__ inline float root(float value) {
    const Floats result = buffer_.from(0);
    AscendC::Duplicate(result, value, 1);
    AscendC::Sqrt(result, result, 1);
    return first(result);
  }

 private:
  static constexpr int32_t kResult = 8;

  AscendC::TPipe& pipe_;
  Buffer buffer_;
};

}  // namespace onepass::ascend::kernel
