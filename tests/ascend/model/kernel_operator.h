#pragma once

// Stands in for CANN's header of this name. It declares just the calls that the kernels make, and
// hands each to the model, which throws a Fault for what the chip would not do as written.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/scalar.h"
#include "core.h"
#include "cube_unit.h"
#include "global_memory.h"
#include "launch.h"
#include "vector_unit.h"

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses)
#define __aicore__
#define __global__
#define __vector__
#define __mix__(cubes, vectors)
#define __schedmode__(mode)
#define __gm__
#define ASCEND_IS_AIC (onepass::model::Core::current().identity().cube)
#define GM_ADDR uint8_t*
#define ONEPASS_ON_MODEL
#define KERNEL_TASK_TYPE_DEFAULT(type)
#define REGISTER_TILING_DEFAULT(type) using RegisteredTiling = type
#define GET_TILING_DATA(name, address) \
  const auto name = onepass::load_unaligned<RegisteredTiling>(reinterpret_cast<std::byte*>(address))
#define TILING_KEY_IS(key) (onepass::model::tiling_key == (key))
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)

/// In place of entry<<<cores, 0, stream>>>.
#define ONEPASS_ON_CORES(entry, cores, stream) \
  onepass::model::on_cores(onepass::model::launch, entry, cores, stream)
/// The same for a __mix__ kernel.
#define ONEPASS_ON_AI_CORES(entry, cores, stream) \
  onepass::model::on_cores(onepass::model::launch_mixed, entry, cores, stream)

/// The scalar unit converts it, and has no arithmetic on it.
struct half {
  half() = default;
  explicit half(float number) : bits(onepass::model::to_half(number)) {}
  explicit operator float() const {
    return decode(onepass::model::Element::kHalf, reinterpret_cast<const std::byte*>(&bits), 0);
  }
  std::uint16_t bits;
};
struct bfloat16_t {
  std::uint16_t bits;
};

struct fp8_e4m3fn_t {
  std::uint8_t bits;
};
struct fp8_e5m2_t {
  std::uint8_t bits;
};
struct hifloat8_t {
  std::uint8_t bits;
};

enum pipe_t : std::uint8_t { PIPE_V = 1, PIPE_MTE2, PIPE_MTE3, PIPE_MTE1, PIPE_M, PIPE_FIX };

namespace AscendC {
struct int4b_t {};
}  // namespace AscendC

namespace onepass::model {

template <class Entry>
auto on_cores(decltype(launch)* start, Entry* entry, std::uint32_t cores, void* /*stream*/) {
  return [=](const auto&... arguments) { start(cores, [&] { entry(arguments...); }); };
}

template <class T>
inline constexpr Element kElementOf = std::is_same_v<T, float>              ? Element::kFloat
                                      : std::is_same_v<T, half>             ? Element::kHalf
                                      : std::is_same_v<T, bfloat16_t>       ? Element::kBFloat16
                                      : std::is_same_v<T, std::int32_t>     ? Element::kInt32
                                      : std::is_same_v<T, std::int8_t>      ? Element::kInt8
                                      : std::is_same_v<T, fp8_e4m3fn_t>     ? Element::kE4M3
                                      : std::is_same_v<T, fp8_e5m2_t>       ? Element::kE5M2
                                      : std::is_same_v<T, hifloat8_t>       ? Element::kHiFloat8
                                      : std::is_same_v<T, AscendC::int4b_t> ? Element::kInt4
                                                                            : Element::kOther;

/// An int4 has no address of its own.
template <class T>
concept Addressable = !std::is_same_v<T, AscendC::int4b_t>;

constexpr std::uint8_t event(Pipe from, Pipe to) { return from * kPipes + to; }

}  // namespace onepass::model

namespace AscendC {

namespace model = onepass::model;

using RoundMode = model::Rounding;
using TEventID = std::int8_t;

enum class TPosition : std::uint8_t { VECIN, VECOUT, VECCALC, B1, A2, B2, CO1, A1 };

enum class HardEvent : std::uint8_t {
  S_V = event(model::kScalar, model::kVector),
  S_MTE3 = event(model::kScalar, model::kCopyOut),
  V_S = event(model::kVector, model::kScalar),
  MTE2_MTE3 = event(model::kCopyIn, model::kCopyOut),
  MTE3_MTE2 = event(model::kCopyOut, model::kCopyIn),
};

inline std::int64_t GetBlockIdx() { return model::Core::current().identity().index; }
inline std::int64_t GetBlockNum() { return model::Core::current().identity().count; }

/// The model allocates none of what CANN reserves.
inline std::uint8_t* GetUserWorkspace(std::uint8_t* workspace) { return workspace; }

namespace Std {
inline float sqrt(float value) { return std::sqrt(value); }
}  // namespace Std

template <model::Addressable T>
struct GlobalTensor {
  void SetGlobalBuffer(T* address) { at = {address}; }
  GlobalTensor operator[](std::uint64_t index) const {
    return {{at.base, at.offset + static_cast<std::int64_t>(index * sizeof(T))}};
  }

  T GetValue(std::uint64_t index) const {
    model::Core::current().pipes().issue(model::kScalar);
    T value;
    std::memcpy(&value, read_global((*this)[index].at, sizeof(T)), sizeof(T));
    return value;
  }

  model::Global at;
};

template <class T>
struct LocalTensor {
  LocalTensor() = default;
  LocalTensor(int buffer, std::int64_t offset) : at{buffer, offset, model::kElementOf<T>} {}

  LocalTensor operator[](std::uint32_t index) const
    requires model::Addressable<T>
  {
    return {at.buffer, at.offset + index * std::int64_t{sizeof(T)}};
  }

  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return {at.buffer, at.offset};
  }

  T GetValue(std::uint32_t index) const {
    model::Core& core = model::Core::current();
    core.pipes().issue(model::kScalar);
    T value;
    std::memcpy(&value, core.read((*this)[index].at, sizeof(T), sizeof(T)), sizeof(T));
    return value;
  }

  void SetValue(std::uint32_t index, T value) const {
    model::Core& core = model::Core::current();
    core.pipes().issue(model::kScalar);
    std::memcpy(core.write((*this)[index].at, sizeof(T), sizeof(T)), &value, sizeof(T));
  }

  model::Local at;
};

template <TPosition kPosition, std::int32_t kDepth>
  requires(kPosition != TPosition::VECCALC)
struct TQue {
  template <class T>
  LocalTensor<T> AllocTensor() {
    return {model::Core::current().allocate(queue), 0};
  }
  template <class T>
  void EnQue(const LocalTensor<T>& tensor) {
    model::Core::current().enqueue(queue, tensor.at.buffer);
  }
  template <class T>
  LocalTensor<T> DeQue() {
    return {model::Core::current().dequeue(queue), 0};
  }
  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    model::Core::current().release(queue, tensor.at.buffer);
  }

  int queue = -1;
};

template <TPosition kPosition>
struct TBuf {
  template <class T>
  LocalTensor<T> Get() {
    return {buffer, 0};
  }

  int buffer = -1;
};

struct TPipe {
  template <TPosition kPosition, std::int32_t kDepth>
  void InitBuffer(TQue<kPosition, kDepth>& queue, std::uint8_t buffers, std::uint32_t bytes) {
    const auto side =
        kPosition == TPosition::A1 ? model::Position::kL1 : static_cast<model::Position>(kPosition);
    queue.queue = model::Core::current().add_queue(side, kDepth, buffers, bytes);
  }
  void InitBuffer(TBuf<TPosition::VECCALC>& buffer, std::uint32_t bytes) {
    buffer.buffer = model::Core::current().add_buffer(model::Position::kCompute, bytes);
  }
  /// Queues use none of the modelled events, so the first of each is free.
  TEventID FetchEventID(HardEvent /*event*/) { return 0; }
};

template <HardEvent kEvent>
void SetFlag(std::int32_t id) {
  constexpr auto kPair = static_cast<std::uint8_t>(kEvent);
  model::Core::current().set_flag(model::Pipe{kPair / model::kPipes},
                                  model::Pipe{kPair % model::kPipes}, id);
}

template <HardEvent kEvent>
void WaitFlag(std::int32_t id) {
  constexpr auto kPair = static_cast<std::uint8_t>(kEvent);
  model::Core::current().wait_flag(model::Pipe{kPair / model::kPipes},
                                   model::Pipe{kPair % model::kPipes}, id);
}

template <pipe_t kPipe>
void PipeBarrier() {
  constexpr auto kWhich = static_cast<model::Pipe>(kPipe);
  model::Pipes& pipes = model::Core::current().pipes();
  pipes.wait(kWhich, pipes.signal(kWhich));
}

template <std::uint8_t kMode, pipe_t kPipe>
  requires(kMode == 0 || kMode == 2)
void CrossCoreSetFlag(std::uint16_t id) {
  set_cross_core_flag(model::Meeting{kMode}, static_cast<model::Pipe>(kPipe), id);
}

inline void CrossCoreWaitFlag(std::uint16_t id) { model::wait_cross_core_flag(id); }

struct DataCopyExtParams {
  std::uint16_t blockCount;
  std::uint32_t blockLen;
  std::uint32_t srcStride;
  std::uint32_t dstStride;
  std::uint32_t rsv;
};

template <class T>
struct DataCopyPadExtParams {
  bool isPad;
  std::uint8_t leftPadding;
  std::uint8_t rightPadding;
  T paddingValue;
};

template <class T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from,
                 const DataCopyExtParams& copy, const DataCopyPadExtParams<T>& pad) {
  model::require(pad.leftPadding == 0 && pad.rightPadding == 0, model::Fault::Kind::kArgument,
                 "the model has no padding");
  copy_in(to.at, from.at, {copy.blockCount, copy.blockLen, copy.srcStride, copy.dstStride});
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from,
                 const DataCopyExtParams& copy) {
  copy_out(to.at, from.at, {copy.blockCount, copy.blockLen, copy.dstStride, copy.srcStride});
}

template <class T>
void Add(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, int count) {
  compute(model::Operation::kAdd, to.at, a.at, b.at, count);
}
template <class T>
void Sub(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, int count) {
  compute(model::Operation::kSub, to.at, a.at, b.at, count);
}
template <class T>
void Max(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, int count) {
  compute(model::Operation::kMax, to.at, a.at, b.at, count);
}
template <class T>
void Mul(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, int count) {
  compute(model::Operation::kMul, to.at, a.at, b.at, count);
}
template <class T>
void Div(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, int count) {
  compute(model::Operation::kDiv, to.at, a.at, b.at, count);
}

template <class T>
void Adds(const LocalTensor<T>& to, const LocalTensor<T>& a, const T& b, int count) {
  compute(model::Operation::kAdd, to.at, a.at, b, count);
}
template <class T>
void Muls(const LocalTensor<T>& to, const LocalTensor<T>& a, const T& b, int count) {
  compute(model::Operation::kMul, to.at, a.at, b, count);
}
template <class T>
void Maxs(const LocalTensor<T>& to, const LocalTensor<T>& a, const T& b, int count) {
  compute(model::Operation::kMax, to.at, a.at, b, count);
}

template <class T>
void Abs(const LocalTensor<T>& to, const LocalTensor<T>& from, int count) {
  compute(model::Operation::kAbs, to.at, from.at, 0, count);
}
template <class T>
void Exp(const LocalTensor<T>& to, const LocalTensor<T>& from, int count) {
  compute(model::Operation::kExp, to.at, from.at, 0, count);
}

template <class T>
void Duplicate(const LocalTensor<T>& to, const T& value, int count) {
  fill(to.at, value, count);
}

template <class T>
void ReduceSum(const LocalTensor<T>& to, const LocalTensor<T>& from,
               const LocalTensor<T>& temporary, int count) {
  reduce(model::Operation::kAdd, to.at, from.at, temporary.at, count);
}
template <class T>
void ReduceMax(const LocalTensor<T>& to, const LocalTensor<T>& from,
               const LocalTensor<T>& temporary, int count, bool with_index) {
  model::require(!with_index, model::Fault::Kind::kArgument, "the model has no index of a maximum");
  reduce(model::Operation::kMax, to.at, from.at, temporary.at, count);
}

inline void SetDeqScale(half scale) {
  model::Core::current().deq_scale = static_cast<float>(scale);
}

template <class To, class From>
void Cast(const LocalTensor<To>& to, const LocalTensor<From>& from, RoundMode mode,
          std::uint32_t count) {
  cast(to.at, from.at, mode, count);
}

struct Nd2NzParams {
  std::uint16_t ndNum, nValue, dValue, srcNdMatrixStride, srcDValue, dstNzC0Stride, dstNzNStride,
      dstNzMatrixStride;
};

template <class T>
void DataCopy(const LocalTensor<T>& to, const GlobalTensor<T>& from, const Nd2NzParams& copy) {
  model::require(copy.ndNum == 1, model::Fault::Kind::kArgument, "the model copies one matrix");
  copy_to_fractals(
      to.at, from.at,
      {copy.nValue, copy.dValue, copy.srcDValue, copy.dstNzC0Stride, copy.dstNzNStride});
}

struct LoadData2DParams {
  std::uint16_t startIndex = 0;
  std::uint8_t repeatTimes = 0;
  std::uint16_t srcStride = 0;
  std::uint16_t dstGap = 0;
};

template <class T>
void LoadData(const LocalTensor<T>& to, const LocalTensor<T>& from, const LoadData2DParams& load) {
  load_fractals(to.at, from.at,
                {load.startIndex, load.repeatTimes, load.srcStride, load.dstGap, 0});
}

struct LoadData2dTransposeParams {
  std::uint16_t startIndex = 0;
  std::uint8_t repeatTimes = 0;
  std::uint16_t srcStride = 0;
  std::uint16_t dstGap = 0;
  std::uint16_t dstFracGap = 0;
};

template <class T>
void LoadDataWithTranspose(const LocalTensor<T>& to, const LocalTensor<T>& from,
                           const LoadData2dTransposeParams& load) {
  load_transposed(
      to.at, from.at,
      {load.startIndex, load.repeatTimes, load.srcStride, load.dstGap, load.dstFracGap});
}

struct MmadParams {
  std::uint16_t m = 0, n = 0, k = 0;
  bool cmatrixInitVal = true;
};

template <class Sum, class A, class B>
void Mmad(const LocalTensor<Sum>& c, const LocalTensor<A>& a, const LocalTensor<B>& b,
          const MmadParams& sizes) {
  multiply(c.at, a.at, b.at, {sizes.m, sizes.n, sizes.k, !sizes.cmatrixInitVal});
}

struct FixpipeParamsV220 {
  std::uint16_t nSize = 0, mSize = 0, srcStride = 0;
  std::uint32_t dstStride = 0;
};

template <class T>
  requires(sizeof(T) == 4)
void Fixpipe(const GlobalTensor<T>& to, const LocalTensor<T>& from, const FixpipeParamsV220& copy) {
  copy_from_fractals(to.at, from.at, {copy.mSize, copy.nSize, copy.srcStride, copy.dstStride});
}

}  // namespace AscendC
