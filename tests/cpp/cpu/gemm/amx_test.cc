// The AMX product on a model of its instructions, so that every x86 machine tests it.

#include "cpu/simd/dispatch.h"

#include "cpu/gemm/amx-inl.h"
#include "cpu/gemm/packed_matrix.h"
#include "support/amx_model.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using cpu::kPanel;

/// Multiplies random values on the model and on the baseline's vectors, and compares the bits.
void expect_the_baselines_bits(std::int64_t count, std::int64_t depth, std::int64_t panels) {
  SCOPED_TRACE(to_string(Shape{count, depth, panels}));
  Random random(count + depth);
  const std::int64_t columns = (panels + 1) * kPanel;
  const Array weights = random.normal(DType::kFloat32, {columns, depth});
  const Array bias = random.normal(DType::kFloat32, {columns});
  const PackedMatrix matrix(Checker("test"),
                            {.weights = weights.view(), .bias = bias.view(), .quantize = true},
                            {columns});
  const std::int64_t stride = cpu::quantized_row_bytes(depth);
  const Guarded left(Array({DType::kInt8, {count, stride}}), Layout::kAtEnd);
  const cpu::Rows rows{static_cast<std::byte*>(left.view().data), stride, count};
  for (std::int64_t row = 0; row < count; ++row) {
    const Array values = random.normal(DType::kFloat32, {depth});
    cpu::quantize_row(static_cast<const float*>(values.view().data), depth,
                      static_cast<cpu::QuantizedRow*>(left.view().data)[row * stride / kCacheLine]);
  }
  const auto result_of = [&](auto multiply) {
    const Guarded out(Array({DType::kFloat32, {count, panels * kPanel}}), Layout::kPadded);
    multiply(
        rows, matrix.panels(),
        cpu::Product{kPanel, columns, static_cast<float*>(out.view().data), out.view().stride(0)});
    return out.read().values();
  };
  EXPECT_EQ(result_of(cpu::HWY_NAMESPACE::multiply_amx<AmxModel>), result_of(cpu::multiply));
  EXPECT_FALSE(AmxModel::is_configured());
}

TEST(AmxOnAModel, GivesTheBitsOfTheVectorKernels) {
#if !HWY_ARCH_X86
  GTEST_SKIP() << "AMX takes unsigned weights, and only x86 packs them so";
#endif
  const InstructionSet& before = active_instruction_set();
  cap_instruction_set(supported_instruction_sets().front()->name);
  for (std::int64_t count = 1; count <= 67; ++count) {
    expect_the_baselines_bits(count, 1 + count * 29 % 140, 1 + count % 5);
  }
  expect_the_baselines_bits(40, 704, 2);
  cap_instruction_set(before.name);
}

}  // namespace
}  // namespace onepass::testing
