#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum BlockedLayout;

/// Where the definition of each layout puts the element with this row-major index.
std::int64_t blocked_index(std::int64_t index, const Shape& plain, const Shape& blocked,
                           BlockedLayout layout) {
  const std::int64_t width = blocked[-1];
  if (layout == kNC1HWC0) {
    const std::int64_t area = plain[2] * plain[3];
    const std::int64_t c = index / area % plain[1];
    return ((index / area / plain[1] * blocked[1] + c / width) * area + index % area) * width +
           c % width;
  }
  const std::int64_t n = index % plain[-1];
  const std::int64_t m = index / plain[-1] % plain[-2];
  return ((index / plain[-1] / plain[-2] * blocked[-4] + n / width) * blocked[-3] * 16 + m) *
             width +
         n % width;
}

void test_both_ways(DType dtype, const Shape& shape, BlockedLayout layout) {
  SCOPED_TRACE(to_string(shape));
  Random random(1);
  Array plain({dtype, shape});
  for (std::byte& byte : plain.bytes()) byte = static_cast<std::byte>(1 + random.below(255));
  Array blocked(infer_to_layout(plain.type(), layout));
  const int size = size_of(dtype);
  for (std::int64_t index = 0; index < shape.elements(); ++index) {
    std::copy_n(
        plain.bytes().begin() + index * size, size,
        blocked.bytes().begin() + blocked_index(index, shape, blocked.shape(), layout) * size);
  }
  const auto test = [&](const Array& from, const Array& to, auto* convert) {
    test_everywhere(
        {.inputs = {from},
         .outputs = {to.type()},
         .run = [&](const Inputs& in, const Outputs& out,
                    const Context& context) { convert(in[0], out[0], layout, context); },
         .check = [&](const Arrays& out) { EXPECT_TRUE(out[0].bytes() == to.bytes()); }});
  };
  test(plain, blocked, to_layout);
  test(blocked, plain, from_layout);
}

TEST(BlockedLayouts, FollowTheirDefinitions) {
  for (const DType dtype : {DType::kInt8, DType::kFloat16, DType::kInt32}) {
    for (const Shape& shape : {Shape{1, 1, 1, 1}, {2, 32, 3, 5}, {2, 37, 30, 17}, {2, 0, 3, 3}}) {
      test_both_ways(dtype, shape, kNC1HWC0);
      test_both_ways(dtype, shape, kFractalNZ);
    }
    test_both_ways(dtype, {32, 64}, kFractalNZ);
    test_both_ways(dtype, {2, 1, 2, 1, 33, 65}, kFractalNZ);
  }
}

TEST(BlockedLayouts, Inference) {
  EXPECT_EQ(infer_to_layout({DType::kFloat16, {kUnknown, 17, 5, kUnknown}}, kNC1HWC0).shape,
            (Shape{kUnknown, 2, 5, kUnknown, 16}));
  EXPECT_EQ(infer_to_layout({DType::kInt8, {3, 17, kUnknown}}, kFractalNZ).shape,
            (Shape{3, kUnknown, 2, 16, 32}));
  EXPECT_FALSE(infer_to_layout({DType::kInt8, Shape::unranked()}, kFractalNZ).shape.has_rank());
  expect_error([] { infer_from_layout({DType::kFloat32, {1, 1, 16, 8}}, kFractalNZ, {16, 9}); },
               Error::Kind::kValue,
               "from_layout: x must have shape [2, 1, 16, 8], got [1, 1, 16, 8]");
}

}  // namespace
}  // namespace onepass::testing
