#include "cpu/linear/experts.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <tuple>

#include "base/scalar.h"
#include "cpu/simd/line.h"
#include "runtime/buffer.h"
#include "runtime/float_mode.h"

namespace onepass {
namespace {

struct Choice {
  std::int64_t expert;
  std::int64_t token;
  std::int64_t place;
  float weight;
};

std::int64_t row_offset(const ConstTensor& matrix, std::int64_t row) {
  return row * matrix.stride(0) * size_of(matrix.dtype);
}

/// Sorted by expert.
std::span<Choice> choices_of(const RoutedTokens& in, std::int64_t experts, std::byte* memory) {
  auto* const first = reinterpret_cast<Choice*>(memory);
  Choice* end = first;
  const std::int64_t chosen = in.indices.shape[1];
  for (std::int64_t token = 0; chosen > 0 && token < in.x.shape[0]; ++token) {
    const ConstTensor indices{bytes_of(in.indices) + row_offset(in.indices, token),
                              in.indices.dtype,
                              {chosen},
                              {in.indices.stride(1)}};
    const std::byte* const weights = bytes_of(in.weights) + row_offset(in.weights, token);
    for (std::int64_t place = 0; place < chosen; ++place) {
      const std::int64_t expert = integer_at(indices, place);
      if (expert < 0 || expert > experts) {
        kExperts.bad_value("there are ", experts, " experts, got the index ", expert);
      }
      const DType dtype = in.weights.dtype;
      const auto weight = static_cast<float>(
          load_float(weights + place * in.weights.stride(1) * size_of(dtype), dtype));
      if (expert < experts) *end++ = {expert, token, place, weight};
    }
  }
  std::ranges::sort(first, end, {},
                    [](const Choice& one) { return std::tie(one.expert, one.token, one.place); });
  return {first, end};
}

}  // namespace

Experts::Experts(std::vector<QuantizedMlp> members) : members_(std::move(members)) {
  if (members_.empty()) kExperts.bad_value("there must be at least one");
}

std::int64_t Experts::packed_bytes() const {
  return std::transform_reduce(members_.begin(), members_.end(), std::int64_t{0}, std::plus(),
                               [](const QuantizedMlp& each) { return each.packed_bytes(); });
}

TensorType Experts::infer(const RoutedTokens& in) const {
  kExperts.required({"x", in.x});
  kExperts.required({"indices", in.indices});
  kExperts.required({"weights", in.weights});
  const Shape x = kExperts.floats({"x", in.x}, {kUnknown, kUnknown});
  kExperts.integers({"indices", in.indices});
  kExperts.floats({"weights", in.weights},
                  kExperts.matches({"indices", in.indices}, {x[0], kUnknown}));
  return members_[0].infer({in.x});
}

void Experts::operator()(const RoutedTokens& in, const Tensor& out, const Context& context) const {
  const TensorType type = infer(in);
  kExperts.memory({{"x", in.x}, {"indices", in.indices}, {"weights", in.weights}},
                  {{"out", out, type, false}}, context);
  const FloatMode mode;
  const std::int64_t tokens = type.shape[0];
  const std::int64_t depth = in.x.shape[1];
  const std::int64_t width = type.shape[1];
  if (tokens == 0) return;
  const Buffer listed =
      allocate(kExperts.op(), in.indices.shape.elements() * std::int64_t{sizeof(Choice)} + 1);
  const std::span<Choice> choices = choices_of(in, std::ssize(members_), listed.get());

  const Buffer floats = allocate(kExperts.op(), 4 * tokens * (depth + 2 * width));
  auto* const rows = reinterpret_cast<float*>(floats.get());
  float* const results = rows + tokens * depth;
  float* const sums = results + tokens * width;
  std::fill_n(sums, tokens * width, 0.0F);
  for (auto group = choices.begin(); group != choices.end();) {
    // A token may choose an expert twice, and the group is then cut.
    std::int64_t count = 0;
    for (; count < std::min<std::int64_t>(tokens, choices.end() - group) &&
           group[count].expert == group->expert;
         ++count) {
      Line(in.x, row_offset(in.x, group[count].token)).read(depth, rows + count * depth);
    }
    members_[static_cast<std::size_t>(group->expert)]({{rows, DType::kFloat32, {count, depth}}},
                                                      {results, DType::kFloat32, {count, width}},
                                                      {}, {.executor = context.executor});
    for (const float* result = results; count > 0; --count, ++group, result += width) {
      float* const sum = sums + group->token * width;
      std::transform(result, result + width, sum, sum,
                     [weight = group->weight](float y, float total) { return total + weight * y; });
    }
  }
  for (std::int64_t token = 0; token < tokens; ++token) {
    Line(out, row_offset(out, token)).write(width, sums + token * width);
  }
}

}  // namespace onepass
