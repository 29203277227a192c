// The float formats, through the sum that add_rms_norm returns: x + -0 is x itself.

#include <cmath>
#include <cstring>

#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum DType;

Values convert(const Array& x, DType dtype) {
  const Array zeros(x.dtype(), x.shape(), {-0.0});
  Array y({dtype, x.shape()});
  Array sum({dtype, x.shape()});
  add_rms_norm({x.view(), zeros.view()}, {y.view(), sum.view()}, {.dtype = dtype});
  return sum.values();
}

void expect_rounded(const Array& x, DType dtype) {
  const Values exact = x.values();
  for_each_instruction_set([&] {
    const Values actual = convert(x, dtype);
    for (std::size_t i = 0; i < exact.size(); ++i) {
      if (std::isnan(exact[i])) {
        ASSERT_TRUE(std::isnan(actual[i])) << "element " << i;
      } else if (std::abs(exact[i]) >= 0x1p-126 || actual[i] != 0) {  // denormals may be flushed
        ASSERT_EQ(actual[i], rounded(dtype, exact[i])) << "from " << exact[i];
      } else {
        ASSERT_EQ(std::signbit(actual[i]), std::signbit(exact[i]));
      }
    }
  });
}

TEST(Conversion, Every16BitValueToEveryType) {
  for (const DType from : {kFloat16, kBFloat16}) {
    for (const DType to : kFloatTypes) expect_rounded(Array::all_values(from), to);
  }
}

TEST(Conversion, EveryTieAndItsNeighbours) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    Values values;
    for (const double value : Array::all_values(dtype).values()) {
      const auto tie = static_cast<float>(value + std::copysign(ulp(dtype, value) / 2, value));
      values.insert(values.end(),
                    {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
    }
    expect_rounded({kFloat32, {std::ssize(values)}, values}, dtype);
  }
}

TEST(Conversion, NaNsWithAnyPayloadStayNaN) {
  constexpr std::array<std::uint32_t, 6> kNaNs{0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001,
                                               0xFF800001, 0x7FFF8000, 0xFFFF8001};
  Array x({kFloat32, {kNaNs.size()}});
  std::memcpy(x.bytes().data(), kNaNs.data(), sizeof(kNaNs));
  for (const DType dtype : kFloatTypes) expect_rounded(x, dtype);
}

}  // namespace
}  // namespace onepass::testing
