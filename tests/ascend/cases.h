#pragma once

// Calls of the operators, each with its float64 reference.

#include <cmath>

#include "calls.h"
#include "on_model.h"
#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {

/// A call, and what holds its results to their bounds.
struct Case {
  Call call;
  std::function<void(const Arrays&)> check;

  /// Returns the tiling that ran.
  Strategy test(const ascend::Device& device = {}) const {
    check(run_on_model(call, device));
    return plan_on(call, device).strategy;
  }
};

inline Values plus(Values values, double offset) {
  for (double& value : values) value += offset;
  return values;
}

inline void expect_norm(const Arrays& out, const NormReference& expected) {
  expect_within(out[0], expected.y.exact, expected.y.slack, "y");
  if (!out[1]) return;
  expect_within(out[1], expected.mean.exact, expected.mean.slack, "mean");
  expect_within(out[2], expected.variance.exact, expected.variance.slack, "variance");
}

inline Case quant(const Arrays& inputs, const AddRmsNormDynamicQuantOptions& options) {
  const Call call = quant_call(inputs, options);
  return {call, [in = call.inputs, options](const Arrays& out) {
            const Shape& shape = in[0].shape();
            const Values x = float32_sum(shape, {&in[0], &in[1]});
            const Values gamma = plus(in[2].broadcast(shape, 1), options.gamma_offset);
            const Expected y =
                norm_reference(x, shape[-1], false, options.epsilon, gamma, Values(x.size())).y;
            expect_within(out[4], x, {0}, "x");
            for (const std::size_t k : {0, 1}) {
              if (out[2 + k]) expect_within(out[2 + k], y.exact, y.slack, "y3 or y4");
              if (!out[k]) continue;
              check_quantized(out[k], out[5 + k], options.dst_type, y.exact,
                              in[5].broadcast(shape, 0), in[3 + k].broadcast(shape, 1));
            }
          }};
}

inline Case layer(const Arrays& inputs, const LayerNormOptions& options) {
  const Call call = layer_norm_call(inputs, options);
  return {call, [in = call.inputs, options](const Arrays& out) {
            const Shape& shape = in[0].shape();
            const Shape columns = shape.slice(shape.rank() + options.axis, shape.rank());
            expect_norm(out,
                        norm_reference(in[0].values(), columns.elements(), true, options.epsilon,
                                       plus(in[1].broadcast(shape, 1), options.gamma_offset),
                                       in[2].broadcast(shape, 0)));
          }};
}

/// For x of shape [N, C, P].
inline Case group(const Arrays& inputs, const GroupNormOptions& options) {
  const Call call = group_norm_call(inputs, options);
  return {call, [in = call.inputs, options](const Arrays& out) {
            const Shape& shape = in[0].shape();
            const auto column = [](const Array& channels) {
              Shape sizes = channels.shape();
              sizes.push_back(1);
              return channels ? Array(channels.dtype(), sizes, channels.values()) : Array();
            };
            const Array bias = column(in[3]);
            NormReference expected = norm_reference(
                float32_sum(shape, {&in[0], &bias}), shape[1] / options.num_groups * shape[2], true,
                options.epsilon, plus(column(in[1]).broadcast(shape, 1), options.gamma_offset),
                column(in[2]).broadcast(shape, 0));
            for (double& y : expected.y.exact) y = activation_reference(options.activation, y);
            expect_norm(out, expected);
          }};
}

inline Case gate(const Array& x, const Array& bias) {
  return {gate_call({x, bias}), [=](const Arrays& out) {
            const Values sum = float32_sum(x.shape(), {&x, &bias});
            const auto half = static_cast<std::size_t>(x.shape()[-1] / 2);
            Expected y;
            for (std::size_t i = 0; i < sum.size(); ++i) {
              if (i / half % 2 == 1) continue;
              const double up = sum[i + half];
              y.exact.push_back(activation_reference(Activation::kGeluTanh, sum[i]) * up);
              y.slack.push_back(2e-6 * std::max(1.0, std::abs(sum[i])) * std::abs(up));
            }
            expect_within(out[0], y.exact, y.slack, "y");
          }};
}

}  // namespace onepass::testing
