// The model's refusals. Each test breaks one line of a kernel that is otherwise sound.

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "calls.h"
#include "kernel_operator.h"

namespace onepass::testing {
namespace {

using namespace AscendC;
using enum model::Fault::Kind;
using Floats = LocalTensor<float>;

constexpr std::uint32_t kCount = 16;
constexpr std::uint32_t kBytes = kCount * sizeof(float);

/// The parts of a kernel from x to y, each of kCount floats.
struct Kernel {
  Kernel(void* from, void* to) {
    x.SetGlobalBuffer(static_cast<float*>(from));
    y.SetGlobalBuffer(static_cast<float*>(to));
    pipe.InitBuffer(in, 2, kBytes);
    pipe.InitBuffer(out, 2, kBytes);
    pipe.InitBuffer(buffer, kBytes);
    spare = buffer.Get<float>();
  }

  static void copy(const Floats& to, const GlobalTensor<float>& from,
                   std::uint32_t bytes = kBytes) {
    DataCopyPad(to, from, {1, bytes, 0, 0, 0}, {});
  }
  static void copy(const GlobalTensor<float>& to, const Floats& from,
                   std::uint32_t bytes = kBytes) {
    DataCopyPad(to, from, {1, bytes, 0, 0, 0});
  }

  Floats load(const GlobalTensor<float>& from, std::uint32_t bytes = kBytes) {
    const Floats tile = in.AllocTensor<float>();
    copy(tile, from, bytes);
    in.EnQue(tile);
    return in.DeQue<float>();
  }

  /// Writes twice the tile, and frees it.
  void store(const GlobalTensor<float>& to, Floats tile, std::uint32_t count = kCount) {
    Floats result = out.AllocTensor<float>();
    Add(result, tile, tile, static_cast<int>(count));
    in.FreeTensor(tile);
    out.EnQue(result);
    result = out.DeQue<float>();
    copy(to, result, count * sizeof(float));
    out.FreeTensor(result);
  }

  Floats ones() const {
    Duplicate(spare, 1.0F, kCount);
    return spare;
  }

  template <class To, class From>
  void cast(RoundMode mode, std::uint32_t count = kCount) {
    Cast(out.AllocTensor<To>(), ones().ReinterpretCast<From>(), mode, count);
  }

  template <HardEvent kEvent>
  static void order() {
    SetFlag<kEvent>(0);
    WaitFlag<kEvent>(0);
  }

  TPipe pipe;
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  TBuf<TPosition::VECCALC> buffer;
  Floats spare;
  GlobalTensor<float> x;
  GlobalTensor<float> y;
};

using Body = std::function<void(Kernel&)>;

/// Runs a kernel with x full of threes, and returns y, which it must write whole.
Values run(const Body& body, int cores = 1) {
  const Array x(DType::kFloat32, {kCount}, {3});
  const Call call{{x}, {x.type()}, [&](const auto& in, const auto& out, const auto* device) {
                    if (device->plan_only != nullptr) return;
                    model::launch(cores, [&] {
                      Kernel kernel(const_cast<void*>(in[0].data), out[0].data);
                      body(kernel);
                    });
                  }};
  model::Core::become(ascend::kAscend910B);
  return Staged(call, {}).run()[0].values();
}

void refuses(model::Fault::Kind kind, const std::string& text, const Body& body, int cores = 1) {
  try {
    run(body, cores);
    ADD_FAILURE() << "no fault; expected: " << text;
  } catch (const model::Fault& fault) {
    EXPECT_TRUE(fault.kind() == kind && std::string(fault.what()).find(text) != std::string::npos)
        << fault.what() << "; expected: " << text;
  }
}

TEST(AscendModel, RunsSoundKernels) {
  EXPECT_EQ(run([](Kernel& k) { k.store(k.y, k.load(k.x)); }), Values(kCount, 6));
  const Body halves = [](Kernel& k) {
    const auto first = static_cast<std::uint64_t>(GetBlockIdx() * 8);
    k.store(k.y[first], k.load(k.x, kBytes / 2), 8);
  };
  EXPECT_EQ(run(halves, 2), Values(kCount, 6));
  const Body twice = [](Kernel& k) {
    k.store(k.y, k.load(k.x));
    Kernel::order<HardEvent::MTE3_MTE2>();
    k.store(k.y, k.load(k.y));
    PipeBarrier<PIPE_MTE3>();
    k.store(k.y, k.load(k.x), 1);
  };
  Values expected(kCount, 12);
  expected[0] = 6;
  EXPECT_EQ(run(twice), expected);
}

TEST(AscendModel, RefusesOverflow) {
  refuses(kOverflow, "do not fit UB", [](Kernel& k) { k.pipe.InitBuffer(k.buffer, 184 * 1024); });
  refuses(kOverflow, "past its buffer", [](Kernel& k) { Duplicate(k.spare, 0.0F, kCount + 1); });
  refuses(kOverflow, "past its buffer",
          [](Kernel& k) { DataCopyPad(k.in.AllocTensor<float>(), k.x, {3, 4, 0, 0, 0}, {}); });
  refuses(kOverflow, "past its buffer",
          [](Kernel& k) { ReduceMax(k.spare, k.load(k.x), k.spare[kCount], kCount, false); });
  refuses(kOverflow, "64 buffers", [](Kernel& k) {
    for (int i = 0; i < 60; ++i) k.pipe.InitBuffer(k.buffer, 32);
  });
}

TEST(AscendModel, RefusesMisalignment) {
  refuses(kAlignment, "misaligned", [](Kernel& k) { Duplicate(k.spare[4], 0.0F, 1); });
  refuses(kAlignment, "misaligned", [](Kernel& k) { Abs(k.spare, k.load(k.x)[1], 8); });
  refuses(kAlignment, "misaligned",
          [](Kernel& k) { Kernel::copy(k.in.AllocTensor<float>()[2], k.x, 4); });
}

TEST(AscendModel, RefusesTypesAndCasts) {
  refuses(kType, "half and float only", [](Kernel& k) {
    const auto narrow = k.ones().ReinterpretCast<bfloat16_t>();
    Add(narrow, narrow, narrow, kCount);
  });
  refuses(kType, "Cast lacks", [](Kernel& k) { k.cast<std::int8_t, float>(RoundMode::CAST_RINT); });
  refuses(kType, "Cast lacks", [](Kernel& k) { k.cast<bfloat16_t, float>(RoundMode::CAST_NONE); });
  refuses(kType, "Cast lacks", [](Kernel& k) { k.cast<float, half>(RoundMode::CAST_RINT); });
  refuses(kType, "Cast lacks", [](Kernel& k) { k.cast<half, bfloat16_t>(RoundMode::CAST_RINT); });
}

TEST(AscendModel, RefusesBadArguments) {
  refuses(kArgument, "even count",
          [](Kernel& k) { k.cast<int4b_t, half>(RoundMode::CAST_RINT, 3); });
  refuses(kArgument, "partly overlap", [](Kernel& k) {
    Cast(k.spare, k.ones().ReinterpretCast<half>(), RoundMode::CAST_NONE, kCount);
  });
  refuses(kArgument, "4095 blocks",
          [](Kernel& k) { DataCopyPad(k.in.AllocTensor<float>(), k.x, {4096, 4, 0, 0, 0}, {}); });
  refuses(kArgument, "VECIN or VECOUT", [](Kernel& k) { Kernel::copy(k.spare, k.x); });
}

TEST(AscendModel, RefusesQueueMisuse) {
  refuses(kQueue, "queue empty", [](Kernel& k) { k.in.DeQue<float>(); });
  refuses(kQueue, "never freed", [](Kernel& k) { k.load(k.x); });
  refuses(kQueue, "InitBuffer is missing",
          [](Kernel&) { TQue<TPosition::VECIN, 1>().AllocTensor<float>(); });
  refuses(kQueue, "8 queue buffers", [](Kernel& k) { k.pipe.InitBuffer(k.in, 7, kBytes); });
  refuses(kQueue, "another queue", [](Kernel& k) { k.out.EnQue(k.load(k.x)); });
  refuses(kQueue, "no free buffer", [](Kernel& k) {
    for (int i = 0; i < 3; ++i) k.load(k.x);
  });
  refuses(kQueue, "depth", [](Kernel& k) {
    for (int i = 0; i < 2; ++i) k.in.EnQue(k.in.AllocTensor<float>());
  });
  refuses(kQueue, "is freed", [](Kernel& k) {
    const Floats tile = k.load(k.x);
    k.store(k.y, tile);
    Abs(k.spare, tile, kCount);
  });
  refuses(kQueue, "wait for ever", [](Kernel&) { WaitFlag<HardEvent::V_S>(0); });
  refuses(kQueue, "never waited for", [](Kernel&) { SetFlag<HardEvent::V_S>(0); });
  refuses(kQueue, "already set", [](Kernel&) {
    for (int i = 0; i < 2; ++i) SetFlag<HardEvent::V_S>(0);
  });
}

TEST(AscendModel, RefusesUninitializedReads) {
  refuses(kUninitialized, "of UB", [](Kernel& k) { Abs(k.spare, k.spare, 1); });
  refuses(kUninitialized, "of UB", [](Kernel& k) { k.store(k.y, k.load(k.x, kBytes - 4)); });
  refuses(kUninitialized, "of UB", [](Kernel& k) {
    for (int i = 0; i < 2; ++i) {
      Floats tile = k.load(k.x);
      k.in.FreeTensor(tile);
    }
    Abs(k.spare, k.in.AllocTensor<float>(), kCount);
  });
  refuses(kUninitialized, "of global memory", [](Kernel& k) { k.load(k.y); });
  refuses(kUninitialized, "no kernel wrote", [](Kernel& k) { k.store(k.y, k.load(k.x), 15); });
  refuses(kUninitialized, "SetDeqScale",
          [](Kernel& k) { k.cast<half, std::int32_t>(RoundMode::CAST_NONE); });
}

TEST(AscendModel, RefusesMissingSynchronization) {
  const std::string early_read = "a read may pass the write";
  refuses(kUnordered, early_read, [](Kernel& k) {
    const Floats tile = k.in.AllocTensor<float>();
    Kernel::copy(tile, k.x);
    k.store(k.y, tile);
  });
  refuses(kUnordered, early_read, [](Kernel& k) {
    const Floats result = k.out.AllocTensor<float>();
    Abs(result, k.ones(), kCount);
    Kernel::copy(k.y, result);
  });
  refuses(kUnordered, early_read, [](Kernel& k) { k.ones().GetValue(0); });
  refuses(kUnordered, early_read, [](Kernel& k) {
    k.store(k.y, k.load(k.x));
    k.load(k.y);
  });
  refuses(kUnordered, "a write may pass the read", [](Kernel& k) {
    const Floats tile = k.load(k.x);
    Abs(k.spare, tile, kCount);
    PipeBarrier<PIPE_MTE2>();
    Kernel::copy(tile, k.x);
  });
  refuses(kUnordered, "a write may pass the write", [](Kernel& k) {
    for (int i = 0; i < 2; ++i) k.store(k.y, k.load(k.x));
  });
}

TEST(AscendModel, RefusesAccessOutsideATensor) {
  refuses(kOutside, "outside its tensor", [](Kernel& k) { k.load(k.x[1]); });
  refuses(kOutside, "outside its tensor", [](Kernel& k) { k.store(k.y[1], k.load(k.x)); });
  refuses(kOutside, "not in global memory", [](Kernel& k) { k.load({}); });
}

TEST(AscendModel, RefusesCoresThatMeet) {
  refuses(kCores, "another writes", [](Kernel& k) { k.store(k.y, k.load(k.x)); }, 2);
  const Body overwrites = [](Kernel& k) { k.store(GetBlockIdx() == 0 ? k.y : k.x, k.load(k.x)); };
  refuses(kCores, "another reads", overwrites, 2);
}

}  // namespace
}  // namespace onepass::testing
