// GroupNorm as another kernel would call it, on tensors in UB.

#include "kernels/local_group_norm.h"

#include "calls.h"
#include "host/local_group_norm.h"
#include "on_model.h"
#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

namespace kernel = ascend::kernel;
using ascend::LocalGroupNorm;
using DType::kFloat16;
using DType::kFloat32;

/// A tensor's way through UB, where each row of its last axis starts on a 32-byte boundary.
template <AscendC::TPosition kPosition>
struct Passing {
  Passing(AscendC::TPipe& pipe, const ConstTensor& tensor)
      : copy{static_cast<std::uint16_t>(tensor.shape.elements() / tensor.shape[-1]),
             static_cast<std::uint32_t>(tensor.shape[-1] * size_of(tensor.dtype)), 0, 0, 0} {
    global.SetGlobalBuffer(static_cast<std::uint8_t*>(const_cast<void*>(tensor.data)));
    pipe.InitBuffer(queue, 1, copy.blockCount * ((copy.blockLen + 31) / 32 * 32));
    local = queue.template AllocTensor<std::uint8_t>();
    if (kPosition == AscendC::TPosition::VECOUT) return;
    DataCopyPad(local, global, copy, {});
    hand_over();
  }

  void hand_over() {
    queue.EnQue(local);
    local = queue.template DeQue<std::uint8_t>();
  }

  void finish() {
    if (kPosition == AscendC::TPosition::VECOUT) {
      hand_over();
      DataCopyPad(global, local, copy);
    }
    queue.FreeTensor(local);
  }

  template <class T>
  AscendC::LocalTensor<T> as() const {
    return local.template ReinterpretCast<T>();
  }

  AscendC::DataCopyExtParams copy;
  AscendC::GlobalTensor<std::uint8_t> global;
  AscendC::TQue<kPosition, 1> queue;
  kernel::Bytes local;
};

/// Returns y, the mean, the variance, and x as the call left it.
template <class T, bool kReuse>
Arrays run(const Arrays& inputs, const LocalGroupNorm& sizes, std::int64_t temporary_bytes) {
  const auto tiling = ascend::local_group_norm_tiling(sizes, temporary_bytes);
  const TensorType stats{sizes.dtype, {sizes.shape[0] * sizes.num_groups}};
  const auto body = [&](const Inputs& in, const Outputs& out) {
    AscendC::TPipe pipe;
    std::vector<Passing<AscendC::TPosition::VECIN>> given;
    std::vector<Passing<AscendC::TPosition::VECOUT>> made;
    for (const ConstTensor& tensor : in) given.emplace_back(pipe, tensor);
    for (const Tensor& tensor : out) made.emplace_back(pipe, tensor);
    kernel::Buffer temporary(pipe, static_cast<int>(temporary_bytes / kernel::kFloatBytes));
    kernel::group_norm<T, kReuse>(pipe, made[0].as<T>(), made[1].as<T>(), made[2].as<T>(),
                                  given[0].as<T>(), given[1].as<T>(), given[2].as<T>(),
                                  temporary.from(0).ReinterpretCast<std::uint8_t>(), tiling);
    kernel::order<AscendC::HardEvent::V_S>(pipe);
    for (int channel = 0; channel < tiling.grid.rows; ++channel) {
      for (int i = channel * tiling.pitch; i < channel * tiling.pitch + tiling.grid.width; ++i) {
        made[3].as<T>().SetValue(i, given[0].as<T>().GetValue(i));
      }
    }
    kernel::order<AscendC::HardEvent::S_MTE3>(pipe);
    for (auto& tensor : given) tensor.finish();
    for (auto& tensor : made) tensor.finish();
  };
  return run_on_model({inputs,
                       {inputs[0].type(), stats, stats, inputs[0].type()},
                       [&](const Inputs& in, const Outputs& out, const ascend::Device* device) {
                         if (device->plan_only == nullptr) model::launch(1, [&] { body(in, out); });
                       }});
}

template <class T, bool kReuse>
void check(DType dtype, const Shape& shape, std::int64_t groups) {
  Random random(1);
  const Arrays in{random.normal(dtype, shape, 5), random.normal(dtype, {shape[1]}),
                  random.normal(dtype, {shape[1]})};
  const LocalGroupNorm sizes{shape, dtype, groups, kReuse};
  const auto [least, best] = ascend::local_group_norm_temporary_bytes(sizes);
  const Arrays out = run<T, kReuse>(in, sizes, least);
  const std::int64_t instructions = model::last_counts().vector_instructions;
  EXPECT_TRUE((out == run<T, kReuse>(in, sizes, best)));
  if (best > least) {
    EXPECT_LT(model::last_counts().vector_instructions, instructions);
  }
  const auto per_channel = [&](const Array& values) {
    return Array(dtype, {shape[1], 1}, values.values()).broadcast(shape, 0);
  };
  const NormReference expected = norm_reference(in[0].values(), shape[1] / groups * shape[2], true,
                                                1e-5, per_channel(in[1]), per_channel(in[2]));
  expect_within(out[0], expected.y.exact, expected.y.slack, "y");
  expect_within(out[1], expected.mean.exact, expected.mean.slack, "mean");
  expect_within(out[2], expected.variance.exact, expected.variance.slack, "variance");
  EXPECT_EQ(out[3] == in[0], !kReuse);
}

TEST(AscendLocalGroupNorm, EachTypeWithTheLeastAndTheBestBuffer) {
  for (const auto& [shape, groups] :
       {std::pair{Shape{2, 6, 49}, 3}, {{3, 4, 1}, 1}, {{1, 2, 4501}, 2}}) {
    SCOPED_TRACE(to_string(shape));
    check<half, false>(kFloat16, shape, groups);
    check<float, false>(kFloat32, shape, groups);
    check<float, true>(kFloat32, shape, groups);
  }
}

TEST(AscendLocalGroupNorm, ReusingTheSourceSavesMemory) {
  const auto least = [](bool reuse) {
    return ascend::local_group_norm_temporary_bytes({{1, 2, 64}, kFloat32, 1, reuse}).least;
  };
  EXPECT_EQ(least(false) - least(true), 64 * sizeof(float));
}

TEST(AscendLocalGroupNorm, RefusesBadCalls) {
  const auto refuses = [](const LocalGroupNorm& sizes, Error::Kind kind, const std::string& text) {
    expect_error([&] { ascend::local_group_norm_tiling(sizes, 1800); }, kind, text);
  };
  using enum Error::Kind;
  refuses({{1, 2, 8}, kFloat16, 1, true}, kType, "float16 without reuse_source");
  refuses({{1, 4, 8}, kFloat32, 3}, kValue, "num_groups must divide the 4 channels");
  refuses({{1, 4, 0}}, kValue, "not empty");
  refuses({.shape = {1, 4, 9}, .pitch = 12}, kValue, "pitch must be a multiple of 8");
  refuses({{8, 64, 4096}}, kValue, "x must fit UB");
  refuses({{1, 4, 8}}, kValue, "the temporary buffer must have at least 1856 bytes, got 1800");
}

}  // namespace
}  // namespace onepass::testing
