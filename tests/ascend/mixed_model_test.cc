// The model's Cube unit, and its cores that run together. Each refusal has a broken kernel.

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "calls.h"
#include "kernel_operator.h"
#include "kernels/cube_product.h"
#include "kernels/transfers.h"
#include "on_model.h"

namespace onepass::testing {
namespace {

using namespace AscendC;
using enum model::Fault::Kind;
namespace kernel = ascend::kernel;

constexpr int kSide = 16;
constexpr int kSize = kSide * kSide;

/// x is a square of float16, and y one of float32.
using Body = std::function<void(TPipe& pipe, GM_ADDR x, GM_ADDR y)>;

/// x holds its own column numbers.
Values run(const Body& cube, const Body& vector = {}, int cores = 1) {
  Values columns(kSide);
  for (std::size_t i = 0; i < columns.size(); ++i) columns[i] = static_cast<double>(i);
  const Call call{{Array(DType::kFloat16, {kSide, kSide}, columns)},
                  {{DType::kFloat32, {kSide, kSide}}},
                  [&](const std::vector<ConstTensor>& in, const std::vector<Tensor>& out,
                      const ascend::Device* device) {
                    if (device->plan_only != nullptr) return;
                    model::launch_mixed(cores, [&] {
                      TPipe pipe;
                      const Body& body = ASCEND_IS_AIC ? cube : vector;
                      if (!body) return;
                      body(pipe, static_cast<std::uint8_t*>(const_cast<void*>(in[0].data)),
                           static_cast<std::uint8_t*>(out[0].data));
                    });
                  }};
  return run_on_model(call)[0].values();
}

void refuses(model::Fault::Kind kind, const std::string& text, const Body& cube,
             const Body& vector = {}, int cores = 1) {
  try {
    run(cube, vector, cores);
    ADD_FAILURE() << "no fault, expected: " << text;
  } catch (const model::Fault& fault) {
    EXPECT_EQ(fault.kind(), kind) << fault.what();
    EXPECT_NE(std::string(fault.what()).find(text), std::string::npos) << fault.what();
  }
}

enum class Flaw : std::uint8_t { kNone, kNoQueue, kNoBarrier, kShortCopy, kWrongType, kNoStart };

template <class T, class Queue>
LocalTensor<T> passed(Queue& queue, const LocalTensor<T>& tensor) {
  queue.EnQue(tensor);
  return queue.template DeQue<T>();
}

/// y = 2 x x
Body square(Flaw flaw = Flaw::kNone) {
  return [flaw](TPipe& pipe, GM_ADDR x, GM_ADDR y) {
    TQue<TPosition::A1, 1> l1;
    TQue<TPosition::A2, 1> l0a;
    TQue<TPosition::B2, 1> l0b;
    TQue<TPosition::CO1, 1> l0c;
    pipe.InitBuffer(l1, 1, 2 * kSize);
    pipe.InitBuffer(l0a, 1, 2 * kSize);
    pipe.InitBuffer(l0b, 1, 2 * kSize);
    pipe.InitBuffer(l0c, 1, 4 * kSize);
    auto both = l1.AllocTensor<half>();
    auto a = l0a.AllocTensor<half>();
    auto b = l0b.AllocTensor<half>();
    auto c = l0c.AllocTensor<float>();
    const std::uint16_t rows = flaw == Flaw::kShortCopy ? kSide - 1 : kSide;
    DataCopy(both, kernel::global_at<half>(x), {1, rows, kSide, 0, kSide, kSide, 1, 0});
    if (flaw != Flaw::kNoQueue) both = passed(l1, both);
    LoadData(a, both, {0, 1, 1, 0});
    LoadDataWithTranspose(b, both, {0, 1, 1, 0, 0});
    a = passed(l0a, a);
    b = passed(l0b, b);
    if (flaw == Flaw::kWrongType)
      Mmad(c.ReinterpretCast<half>(), a, b, {kSide, kSide, kSide, true});
    Mmad(c, a, b, {kSide, kSide, kSide, flaw != Flaw::kNoStart});
    if (flaw != Flaw::kNoBarrier) PipeBarrier<PIPE_M>();
    Mmad(c, a, b, {kSide, kSide, kSide, false});
    c = passed(l0c, c);
    Fixpipe(kernel::global_at<float>(y), c, {kSide, kSide, kSide, kSide});
    l1.FreeTensor(both);
    l0a.FreeTensor(a);
    l0b.FreeTensor(b);
    l0c.FreeTensor(c);
  };
}

TEST(AscendCube, Multiplies) {
  const Values y = run(square());
  // Each row of x sums to 120, and each column holds its own number.
  for (std::size_t i = 0; i < y.size(); ++i) EXPECT_EQ(y[i], 2 * 120 * (i % kSide));
}

TEST(AscendCube, RefusesBrokenProducts) {
  refuses(kUnordered, "a read may pass the write", square(Flaw::kNoQueue));
  refuses(kUnordered, "a write may pass the write", square(Flaw::kNoBarrier));
  refuses(kUninitialized, "Mmad finds garbage", square(Flaw::kShortCopy));
  refuses(kUninitialized, "Mmad adds to garbage", square(Flaw::kNoStart));
  refuses(kType, "Mmad lacks these types", square(Flaw::kWrongType));
  refuses(kArgument, "lacks that memory", {}, square());
}

template <TPosition kPosition>
Body takes(std::uint32_t kibibytes) {
  return [=](TPipe& pipe, GM_ADDR /*x*/, GM_ADDR /*y*/) {
    TQue<kPosition, 1> queue;
    pipe.InitBuffer(queue, 2, kibibytes * 512 + 1024);
  };
}

TEST(AscendCube, RefusesBuffersThatDoNotFit) {
  refuses(kOverflow, "fit L1", takes<TPosition::B1>(512));
  refuses(kOverflow, "fit L0A", takes<TPosition::A2>(64));
  refuses(kOverflow, "fit L0B", takes<TPosition::B2>(64));
  refuses(kOverflow, "fit L0C", takes<TPosition::CO1>(128));
}

Body then(const Body& first, const Body& second) {
  return [=](TPipe& pipe, GM_ADDR x, GM_ADDR y) {
    first(pipe, x, y);
    second(pipe, x, y);
  };
}

template <std::uint8_t kMode, pipe_t kPipe>
void set(TPipe& /*pipe*/, GM_ADDR /*x*/, GM_ADDR /*y*/) {
  CrossCoreSetFlag<kMode, kPipe>(3);
}

void await(TPipe& /*pipe*/, GM_ADDR /*x*/, GM_ADDR /*y*/) { CrossCoreWaitFlag(3); }

/// Each of two vector cores negates half of y.
void negate(TPipe& pipe, GM_ADDR /*x*/, GM_ADDR y) {
  const kernel::Matrix halves{y, kernel::kFloat32, kSize / 2};
  const kernel::Tile tile{GetBlockIdx(), 1, 0, kSize / 2};
  const kernel::Floats values = kernel::Buffer(pipe, kSize).from(0);
  kernel::Reader(pipe, kSize, 4L * kSize).read(values, halves, tile);
  Muls(values, values, -1.0F, tile.columns);
  kernel::Writer(pipe, kSize, 4 * kSize).write(halves, tile, values);
}

TEST(AscendCores, AFlagOrdersOneCoreAfterAnother) {
  EXPECT_EQ(run(then(square(), set<2, PIPE_FIX>), then(await, negate)).back(), -2 * 120 * 15);
}

TEST(AscendCores, RefusesRaces) {
  refuses(kCores, "another writes", square(), negate);
  // The flag goes up when the product is done, which is before its results are out.
  refuses(kCores, "another writes", then(square(), set<2, PIPE_M>), then(await, negate));
  // A flag between a Cube core and its vector cores says nothing of other AI cores.
  refuses(kCores, "another writes", then(square(), set<2, PIPE_FIX>), await, 2);
}

TEST(AscendCores, RefusesDeadlocks) {
  const Body waits_first = then(await, set<2, PIPE_MTE2>);
  refuses(kDeadlock, "waits for a flag", waits_first, waits_first);
  const Body all_but_one = [](TPipe& pipe, GM_ADDR x, GM_ADDR y) {
    if (GetBlockIdx() != 3) then(set<0, PIPE_MTE3>, await)(pipe, x, y);
  };
  refuses(kDeadlock, "waits for a flag", {}, all_but_one, 2);
}

TEST(AscendCores, RefusesMisuseOfFlags) {
  refuses(kQueue, "never waited for", set<2, PIPE_FIX>);
  refuses(kQueue, "counts to 15", [](TPipe& pipe, GM_ADDR x, GM_ADDR y) {
    for (int i = 0; i < 16; ++i) set<2, PIPE_FIX>(pipe, x, y);
  });
}

}  // namespace
}  // namespace onepass::testing
