#pragma once

// A call of attention, and its result in float64.

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing::attending {

using Lengths = std::vector<std::int64_t>;
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Attending {
  Array q, k, v, lengths, bias, positions;
  AttentionOptions options;
  Array mask{};
};

inline Array integers(const Lengths& values, DType dtype = DType::kInt64) {
  return {dtype, {std::ssize(values)}, Values(values.begin(), values.end())};
}

/// The operator in float64, a query at a time.
class AttentionReference {
 public:
  explicit AttentionReference(const Attending& call) : call_(call) {
    const bool packed = call.q.shape().rank() == 2;
    const std::int64_t tokens = call.q.shape()[packed ? 0 : 1];
    const std::int64_t keys = call.k.shape()[packed ? 0 : 1];
    const std::int64_t sequences = call.lengths ? call.lengths.shape()[0]
                                   : packed     ? 1
                                                : call.q.shape()[0];
    const std::int64_t rows = packed ? tokens : tokens * sequences;
    const auto columns = [](const Shape& s) { return s.rank() == 4 ? s[2] * s[3] : s[-1]; };
    depth_ = columns(call.q.shape()) / heads_;
    value_depth_ = columns(call.v.shape()) / kv_heads_;
    y.exact.assign(static_cast<std::size_t>(rows * heads_ * value_depth_), 0);
    y.slack = y.exact;
    const Values lengths = call.lengths ? call.lengths.values() : Values();
    for (std::int64_t b = 0, start = 0; b < sequences; ++b) {
      const auto length = call.lengths ? static_cast<std::int64_t>(at(lengths, b)) : tokens;
      const Sequence sequence{b, packed ? start : b * tokens, packed ? start : b * keys, length,
                              call.lengths ? length : keys};
      for (std::int64_t i = 0; i < length * heads_; ++i) attend(sequence, i / heads_, i % heads_);
      start += length;
    }
  }

  Expected y;

 private:
  struct Sequence {
    std::int64_t index, first_query, first_key, queries, keys;
  };

  static double at(const Values& values, std::int64_t index) {
    return values[static_cast<std::size_t>(index)];
  }

  static double magnitudes(const Values& values, std::int64_t row, std::int64_t depth) {
    double sum = 0;
    for (std::int64_t d = 0; d < depth; ++d) sum += std::abs(at(values, row * depth + d));
    return sum;
  }

  double term(const Array& terms, const Values& values, const Sequence& s, std::int64_t head,
              std::int64_t query, std::int64_t key) const {
    if (!terms) return 0;
    const auto place = [&](std::int64_t token) {
      return call_.positions ? static_cast<std::int64_t>(at(positions_, s.first_key + token))
                             : token;
    };
    const Lengths indices{s.index, head, place(query), place(key)};
    const Shape& shape = terms.shape();
    std::int64_t index = 0;
    for (int axis = -shape.rank(); axis < 0; ++axis) {
      index = index * shape[axis] + (shape[axis] == 1 ? 0 : indices.end()[axis]);
    }
    if (terms.dtype() == DType::kBool) return at(values, index) != 0 ? 0 : -kInfinity;
    return at(values, index);
  }

  void attend(const Sequence& s, std::int64_t query, std::int64_t head) {
    const double scale = call_.options.scale.value_or(1 / std::sqrt(static_cast<double>(depth_)));
    const std::int64_t seen = call_.options.causal ? query + 1 + s.keys - s.queries : s.keys;
    const std::int64_t row = (s.first_query + query) * heads_ + head;
    const auto key_row = [&](std::int64_t key) {
      return (s.first_key + key) * kv_heads_ + head / (heads_ / kv_heads_);
    };
    Values scores;
    double top = -kInfinity;
    double size = 0;
    double rounding = 0;
    double largest = 0;
    Values mask;
    for (std::int64_t key = 0; key < seen; ++key)
      mask.push_back(term(call_.mask, mask_, s, head, query, key));
    const auto hides = [](double value) { return value <= -9984; };
    if (!std::ranges::all_of(mask, hides)) std::ranges::replace_if(mask, hides, -kInfinity);
    for (std::int64_t key = 0; key < seen; ++key) {
      const double bias = term(call_.bias, bias_, s, head, query, key);
      double score = 0;
      double terms = std::abs(bias) + std::abs(at(mask, key));
      for (std::int64_t d = 0; d < depth_; ++d) {
        const double product = scale * at(q_, row * depth_ + d) * at(k_, key_row(key) * depth_ + d);
        score += product;
        terms += std::abs(product);
      }
      if (const double cap = call_.options.softcap; cap > 0) score = cap * std::tanh(score / cap);
      score += bias + at(mask, key);
      top = std::max(top, scores.emplace_back(score));
      if (score > -1e30) size = std::max(size, terms);
      if (score > -1e30 && call_.options.quantize) {
        rounding = std::max(rounding, 5e-3 + 7e-5 * std::abs(scale) * magnitudes(q_, row, depth_) *
                                                 magnitudes(k_, key_row(key), depth_));
        for (std::int64_t d = 0; d < value_depth_; ++d) {
          largest = std::max(largest, std::abs(at(v_, key_row(key) * value_depth_ + d)));
        }
      }
    }
    if (std::ranges::all_of(scores, [](double score) { return score == -kInfinity; })) return;
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - top);
    for (std::int64_t d = 0; d < value_depth_; ++d) {
      const auto to = static_cast<std::size_t>(row * value_depth_ + d);
      for (std::int64_t key = 0; key < seen; ++key) {
        const double value = at(v_, key_row(key) * value_depth_ + d);
        y.exact[to] += at(scores, key) / total * value;
        y.slack[to] = std::max(y.slack[to], 1e-6 * (2 + size) * std::abs(value));
      }
      y.slack[to] += rounding * largest;
    }
  }

  const Attending& call_;
  Values q_ = call_.q.values(), k_ = call_.k.values(), v_ = call_.v.values();
  Values bias_ = call_.bias ? call_.bias.values() : Values();
  Values mask_ = call_.mask ? call_.mask.values() : Values();
  Values positions_ = call_.positions ? call_.positions.values() : Values();
  std::int64_t heads_ = call_.options.num_heads;
  std::int64_t kv_heads_ = call_.options.num_kv_heads > 0 ? call_.options.num_kv_heads : heads_;
  std::int64_t depth_ = 0, value_depth_ = 0;
};

/// Ways to hide a key. The first makes a mask of bools.
inline constexpr std::array<double, 4> kHidden{0, -kInfinity, std::numeric_limits<float>::lowest(),
                                               -1e4};

/// [B, H, queries, keys], from keeps(sequence, head, query, key).
template <class Keeps>
Array mask_of(const Shape& shape, double hidden, const Keeps& keeps) {
  Values values;
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    const std::int64_t row = i / shape[3];
    const bool kept =
        keeps(row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2], i % shape[3]);
    values.push_back(!kept ? hidden : hidden == 0 ? 1 : 0);
  }
  return {hidden == 0 ? DType::kBool : DType::kFloat32, shape, values};
}

inline Scenario scenario(const Attending& call) {
  return {
      .inputs = {call.q, call.k, call.v, call.lengths, call.bias, call.positions, call.mask},
      .outputs = {infer_attention({call.q.view(), call.k.view(), call.v.view()}, call.options)},
      .run =
          [options = call.options](const Inputs& in, const Outputs& out, const Context& context) {
            attention({in[0], in[1], in[2], in[3], in[4], in[5], in[6]}, out[0], options, context);
          },
      .check = [y = AttentionReference(call).y](
                   const Arrays& out) { expect_within(out[0], y.exact, y.slack, "y"); }};
}

}  // namespace onepass::testing::attending
