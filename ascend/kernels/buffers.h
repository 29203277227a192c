#pragma once

// Float32 buffers in UB, and the way from them to the scalar unit.

#include "kernel_operator.h"
#include "kernels/tiling.h"

// A cast that the chip lacks does not compile, even where it never runs. The host model has all.
#if defined(__NPU_ARCH__) && (__NPU_ARCH__ == 3003 || __NPU_ARCH__ == 3113)
#define ONEPASS_ON_KIRIN 1
#else
#define ONEPASS_ON_KIRIN 0
#endif
#if defined(ONEPASS_ON_MODEL) || (defined(__NPU_ARCH__) && __NPU_ARCH__ == 3510)
#define ONEPASS_HAS_FLOAT8 1
#else
#define ONEPASS_HAS_FLOAT8 0
#endif

namespace onepass::ascend::kernel {

using Bytes = AscendC::LocalTensor<uint8_t>;
using Floats = AscendC::LocalTensor<float>;

constexpr float kLargestFloat = 0x1.fffffep127F;
constexpr float kNotANumber = __builtin_nanf("");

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

/// Turns vectors into scalars. Many reductions can be started, and then cost one wait.
class Reducer {
 public:
  __aicore__ inline explicit Reducer(AscendC::TPipe& pipe)
      : Reducer(pipe, Buffer(pipe, kReducerFloats).from(0)) {}
  /// In the caller's kReducerFloats.
  __aicore__ inline Reducer(AscendC::TPipe& pipe, const Floats& scratch)
      : pipe_(pipe), results_(scratch), temporary_(scratch[2 * kReducerResults]) {}

  __aicore__ inline void start_sum(int32_t index, const Floats& x, int32_t count) {
    AscendC::ReduceSum(results_[2 * index], x, temporary_, count);
  }
  /// NaN if any element is.
  __aicore__ inline void start_largest(int32_t index, const Floats& x, int32_t count) {
    AscendC::ReduceMax(results_[2 * index], x, temporary_, count, false);
  }

  /// Results can be read between wait() and release().
  __aicore__ inline void wait() { order<AscendC::HardEvent::V_S>(pipe_); }
  __aicore__ inline float result(int32_t index) const { return results_.GetValue(2 * index); }
  __aicore__ inline void release() { order<AscendC::HardEvent::S_V>(pipe_); }

  __aicore__ inline float first(const Floats& x) {
    wait();
    const float value = x.GetValue(0);
    release();
    return value;
  }

  __aicore__ inline float sum(const Floats& x, int32_t count) {
    start_sum(0, x, count);
    return first(results_);
  }

  __aicore__ inline float largest(const Floats& x, int32_t count) {
    start_largest(0, x, count);
    return first(results_);
  }

 private:
  AscendC::TPipe& pipe_;
  Floats results_;
  Floats temporary_;
};

}  // namespace onepass::ascend::kernel
