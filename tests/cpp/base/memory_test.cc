// Views that C++ callers can build and Python cannot, and the rules about overlap.

#include <sys/mman.h>

#include <algorithm>
#include <set>

#include "base/overlap.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum DType;
using enum Error::Kind;

TEST(Memory, BadViewsAreRefusedAndOutputsUntouched) {
  Array x = Random(1).normal(kFloat32, {4, 8});
  Array y(kFloat32, {4, 8}, {7});
  const auto refused = [&](const ConstTensor& input, const Tensor& output, Error::Kind kind,
                           const std::string& text) {
    expect_error([&] { rms_norm({input}, output); }, kind, "rms_norm: " + text);
    EXPECT_EQ(y.values(), Values(32, 7));
  };
  float* const data = static_cast<float*>(y.view().data);
  refused({}, y.view(), kType, "x is required");
  refused(x.view(), {}, kType, "output y must be float32 [4, 8], got nothing");
  refused(x.type(), y.view(), kValue, "x must have data");
  refused({data, kFloat32, {kUnknown, 8}}, y.view(), kValue, "x must have known sizes");
  refused({data, kFloat32, {1LL << 40, 1LL << 40}}, y.view(), kValue,
          "x must have at most 2^56 elements");
  refused({data, kFloat32, {4, 8}, {INT64_MAX, 1}}, y.view(), kValue, "x must span at most");
  refused({data, kFloat32, {4, 8}, {INT64_MIN, 1}}, y.view(), kValue, "x must span at most");
  refused({data, static_cast<DType>(99), {4, 8}}, y.view(), kType, "x must be float32");
  refused(x.view(), {data, kFloat32, {4, 8}, {0, 1}}, kValue, "output y must not overlap itself");
  refused(x.view(), {data, kFloat32, {4, 8}, {7, 1}}, kValue, "output y must not overlap itself");
  refused({data, kFloat32, {3, 8}}, {data + 8, kFloat32, {3, 8}}, kValue, "output y overlaps x");
  refused({data, kFloat32, {4, 4}, {1, 4}}, {data, kFloat32, {4, 4}}, kValue,
          "output y overlaps x");
  expect_error([] { Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}.rank(); }, kValue, "at most 8 axes");
  expect_error([] { Shape{-2}.rank(); }, kValue, "must not be negative");
}

TEST(Memory, StatisticsAreNeverInPlace) {
  const Array x = Random(1).normal(kFloat32, {4, 4});
  Array gamma(kFloat32, {4}, {1});
  Array y(x.type());
  Array variance(gamma.type());
  expect_error(
      [&] {
        layer_norm({x.view(), gamma.view()}, {y.view(), gamma.view(), variance.view()},
                   {.return_stats = true});
      },
      kValue, "output mean overlaps gamma");
  expect_error(
      [&] {
        layer_norm({x.view()}, {y.view(), variance.view(), variance.view()},
                   {.return_stats = true});
      },
      kValue, "outputs mean and variance must not overlap");
  expect_error([&] { layer_norm({x.view()}, {y.view(), variance.view()}); }, kValue,
               "output mean is off");
}

TEST(Memory, OverlapIsExact) {
  std::array<std::byte, 4096> buffer{};
  for (int seed = 0; seed < 5000; ++seed) {
    Random random(seed);
    std::array<std::set<std::int64_t>, 2> touched;
    const auto any_view = [&](std::set<std::int64_t>& bytes) {
      const DType dtype = random.pick(std::array{kInt8, kFloat16, kFloat32});
      const std::int64_t start = 2000 + random.below(60);
      const Shape shape{random.below(4), 1 + random.below(4)};
      const Strides strides{random.below(41) - 20, random.below(9) - 4};
      for (std::int64_t i = 0; i < shape.elements() * size_of(dtype); ++i) {
        const std::int64_t element = i / size_of(dtype);
        bytes.insert(start +
                     (element / shape[1] * strides[0] + element % shape[1] * strides[1]) *
                         size_of(dtype) +
                     i % size_of(dtype));
      }
      return ConstTensor(buffer.data() + start, dtype, shape, strides);
    };
    const ConstTensor a = any_view(touched[0]);
    const ConstTensor b = any_view(touched[1]);
    const bool shared =
        std::ranges::any_of(touched[0], [&](auto byte) { return touched[1].contains(byte); });
    ASSERT_EQ(overlap(a, b), shared) << "seed " << seed;
    if (std::ssize(touched[0]) < a.shape.elements() * size_of(a.dtype)) {
      ASSERT_TRUE(overlaps_itself(a)) << "seed " << seed;
    }
  }
}

TEST(Memory, RowsFarApart) {
  constexpr std::int64_t kApart = (std::int64_t{1} << 31) + 5;
  constexpr std::size_t kBytes = (kApart + 64) * sizeof(float);
  void* pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) GTEST_SKIP() << "no room for an 8 GiB mapping";
  auto* data = static_cast<float*>(pages);
  const Array x = Random(1).normal(kFloat32, {2, 64});
  Array y(x.type());
  layer_norm({x.view()}, {y.view()});
  for (std::int64_t row = 0; row < 2; ++row)
    std::copy_n(static_cast<const float*>(x.view().data) + 64 * row, 64, data + row * kApart);
  const Tensor far(data, kFloat32, {2, 64}, {kApart, 1});
  layer_norm({far}, {far});
  Values actual(data, data + 64);
  actual.insert(actual.end(), data + kApart, data + kApart + 64);
  EXPECT_EQ(actual, y.values());
  munmap(pages, kBytes);
}

TEST(Memory, ScratchThatIsTooSmallIsRefused) {
  Array x = Random(1).normal(kFloat32, {8, 8});
  Array y(x.type());
  std::array<std::byte, 16> scratch{};
  const ConstTensor transposed(x.view().data, kFloat32, {8, 8}, {1, 8});
  expect_error([&] { rms_norm({transposed}, y.view(), {}, {.scratch = scratch}); }, kValue,
               "rms_norm: scratch must hold");
}

}  // namespace
}  // namespace onepass::testing
