#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum DType;

constexpr std::int64_t kAny = kUnknown;

TensorType half(const Shape& shape) { return {kFloat16, shape}; }
TensorType single(const Shape& shape) { return {kFloat32, shape}; }

TEST(Inference, UnknownSizesPassThrough) {
  const auto types = infer_layer_norm({half({kAny, 7, kAny}), single({768})},
                                      {.axis = 1, .return_stats = true, .dtype = kBFloat16});
  EXPECT_EQ(types.y, (TensorType{kBFloat16, {kAny, 7, kAny}}));
  EXPECT_EQ(types.mean, single({kAny}));
  EXPECT_EQ(types.variance, single({kAny}));
}

TEST(Inference, InputsCompleteEachOther) {
  EXPECT_EQ(infer_add_rms_norm({half({kAny, 8}), half({3, kAny})}).x, half({3, 8}));
  EXPECT_EQ(infer_add_layer_norm({half(Shape::unranked()), half({3, 8})}).y, half({3, 8}));
  EXPECT_EQ(infer_bias_gate_gelu({half({2, kAny}), half({10})}), half({2, 5}));
  EXPECT_EQ(infer_dynamic_quant({half({2, kAny}), half({10})}, {QuantType::kInt4}).y,
            (TensorType{kUInt8, {2, 5}}));
  EXPECT_EQ(infer_dequantize({TensorType{kUInt8, {kAny, 5}}, single({2})}, {QuantType::kInt4}),
            single({2, 10}));
  EXPECT_EQ(infer_dequantize({TensorType{kInt8, Shape::unranked()}, single({2})}),
            single({2, kAny}));
}

TEST(Inference, UnknownRankPassesThrough) {
  const Shape any = Shape::unranked();
  EXPECT_EQ(infer_layer_norm({half(any), half({4})}, {.axis = 2, .return_stats = true}).mean,
            single(any));
  EXPECT_EQ(infer_rms_norm({half(any)}), half(any));
  EXPECT_EQ(infer_bias_gate_gelu({half(any), half({10})}), half(any));
  const auto types = infer_add_rms_norm_dynamic_quant({half(any), half(any), half(any)},
                                                      {.dst_type = QuantType::kFloat8E5M2});
  EXPECT_EQ(types.y1, (TensorType{kFloat8E5M2, any}));
  EXPECT_EQ(types.scale1, single(any));
  EXPECT_FALSE(types.y2);
}

TEST(Inference, AScalarCannotTellAnUnknownRank) {
  const TensorType any = half(Shape::unranked());
  const TensorType scalar = half({});
  const auto refused = [](const auto& call) {
    expect_error(call, Error::Kind::kValue, "at least one axis");
  };
  refused([&] { infer_gated_activation({.x = any, .up = scalar}, {Activation::kSilu}); });
  refused([&] { infer_add_rms_norm({any, scalar}); });
  refused([&] { infer_add_rms_norm_dynamic_quant({any, scalar, half({4})}); });
}

TEST(Inference, WhatIsKnownIsChecked) {
  constexpr auto kValue = Error::Kind::kValue;
  expect_error([] { infer_rms_norm({half({kAny, 8}), half({7})}); }, kValue,
               "rms_norm: gamma must broadcast to shape [?, 8], got [7]");
  expect_error([] { infer_add_rms_norm({half({kAny, 8}), half({8})}); }, kValue,
               "x2 must have shape [?, 8], got [8]");
  expect_error([] { infer_bias_gate_gelu({half(Shape::unranked()), half({7})}); }, kValue,
               "must be even");
  expect_error(
      [] {
        infer_add_rms_norm_dynamic_quant(
            {.x1 = half({kAny}), .gamma = half({8}), .beta = half({9})});
      },
      kValue, "beta must have shape [8], got [9]");
}

TEST(Inference, EveryOutputMask) {
  const TensorType x = half({2, 8});
  for (int bits = 0; bits < 17 * 4; ++bits) {
    SCOPED_TRACE(bits);
    const bool smooth1 = (bits & 1) != 0;
    const bool smooth2 = (bits & 2) != 0;
    const bool masked = bits < 16 * 4;
    const std::array mask{(bits & 4) != 0, (bits & 8) != 0, (bits & 16) != 0, (bits & 32) != 0};
    const auto infer = [&] {
      return infer_add_rms_norm_dynamic_quant(
          {x, x, half({8}), smooth1 ? half({8}) : TensorType{}, smooth2 ? half({8}) : TensorType{}},
          {.output_mask = masked ? std::optional(mask) : std::nullopt});
    };
    const bool valid = masked
                           ? (mask[0] || mask[1]) && (mask[0] || !smooth1) && (mask[1] || !smooth2)
                           : smooth1 || !smooth2;
    if (!valid) {
      expect_error(infer, Error::Kind::kValue, "output_mask");
      continue;
    }
    const auto on = masked ? mask : std::array{true, smooth1 && smooth2, true, true};
    const auto types = infer();
    const auto present = [](const auto&... type) { return std::array{static_cast<bool>(type)...}; };
    EXPECT_EQ(present(types.y1, types.y2, types.y3, types.y4), on);
    EXPECT_EQ(present(types.scale1, types.scale2, types.x), (std::array{on[0], on[1], true}));
  }
}

}  // namespace
}  // namespace onepass::testing
