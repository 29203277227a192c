#include <cmath>
#include <numeric>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

struct Rotating {
  Array x, cos, sin;
  Values positions, lengths;
  RotaryOptions options;
};

/// Each token's row in the tables, once they are broadcast to [sequences, length, width].
std::vector<std::size_t> table_rows(const Rotating& call, std::int64_t length) {
  const Shape& x = call.x.shape();
  Values lengths = call.lengths;
  if (x.rank() > 2) lengths.assign(static_cast<std::size_t>(x[0]), static_cast<double>(x[1]));
  if (x.rank() == 2 && lengths.empty()) lengths = {static_cast<double>(x[0])};
  std::vector<std::size_t> rows;
  for (std::size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    for (std::size_t token = 0; token < static_cast<std::size_t>(lengths[sequence]); ++token) {
      const std::size_t place =
          call.positions.empty() ? token : static_cast<std::size_t>(call.positions[rows.size()]);
      rows.push_back(sequence * static_cast<std::size_t>(length) + place);
    }
  }
  return rows;
}

Expected rotary_reference(const Rotating& call) {
  const Shape& shape = call.x.shape();
  const auto heads = static_cast<std::size_t>(call.options.num_heads);
  const auto depth = static_cast<std::size_t>(shape[-1]) / (shape.rank() == 4 ? 1 : heads);
  const auto rotated =
      call.options.rotated > 0 ? static_cast<std::size_t>(call.options.rotated) : depth;
  const Shape table{
      shape.rank() > 2 ? shape[0] : std::max<std::int64_t>(std::ssize(call.lengths), 1),
      shape.rank() > 2 ? shape[1] : call.cos.shape()[-2], call.cos.shape()[-1]};
  const Values cos = call.cos.broadcast(table, 0);
  const Values sin = call.sin.broadcast(table, 0);
  const auto width = static_cast<std::size_t>(table[2]);
  const std::vector<std::size_t> rows = table_rows(call, table[1]);
  const Values x = call.x.values();
  Expected y{x, Values(x.size(), 0)};
  for (std::size_t head = 0; head < rows.size() * heads; ++head) {
    for (std::size_t pair = 0; pair < rotated / 2; ++pair) {
      const std::size_t a = call.options.interleaved ? 2 * pair : pair;
      const std::size_t b = a + (call.options.interleaved ? 1 : rotated / 2);
      const auto turn = [&](std::size_t own, double other) {
        const std::size_t entry = rows[head / heads] * width + (width == rotated ? own : pair);
        const std::size_t at = head * depth + own;
        y.exact[at] = x[at] * cos[entry] + other * sin[entry];
        y.slack[at] = 1e-7 * (std::abs(x[at] * cos[entry]) + std::abs(other * sin[entry]));
      };
      turn(a, -x[head * depth + b]);
      turn(b, x[head * depth + a]);
    }
  }
  return y;
}

Array indices(const Values& values) {
  return values.empty() ? Array() : Array(DType::kInt32, {std::ssize(values)}, values);
}

Scenario scenario(const Rotating& call) {
  return {
      .inputs = {call.x, call.cos, call.sin, indices(call.positions), indices(call.lengths)},
      .outputs = {call.x.type()},
      .run =
          [options = call.options](const Inputs& in, const Outputs& out, const Context& context) {
            rotary({in[0], in[1], in[2], in[3], in[4]}, out[0], options, context);
          },
      .check = [y = rotary_reference(call)](
                   const Arrays& out) { expect_within(out[0], y.exact, y.slack, "y"); },
      .in_place = 1};
}

class Rotary : public ::testing::Test {
 protected:
  Rotating any_call(const Shape& x, const Shape& table, const RotaryOptions& options) {
    const auto floats = [&](const Shape& shape) {
      return random_.normal(random_.pick(kFloatTypes), shape);
    };
    return {floats(x), floats(table), floats(table), {}, {}, options};
  }

  Random random_{3};
};

TEST_F(Rotary, EveryTailLength) {
  for (const std::int64_t pairs : tail_lengths()) {
    if (pairs == 0) continue;
    SCOPED_TRACE(pairs);
    for (const bool interleaved : {false, true}) {
      const Shape table{3, random_.chance() ? pairs : 2 * pairs};
      test_instruction_sets(scenario(any_call({3, 4 * pairs}, table, {2, interleaved})));
    }
  }
}

TEST_F(Rotary, WholeAndPartialHeadsInEveryLayout) {
  for (const bool interleaved : {false, true}) {
    test_everywhere(scenario(any_call({2, 5, 3, 21}, {2, 5, 7}, {3, interleaved, 14})));
    test_everywhere(scenario(any_call({3, 90, 128}, {1, 90, 64}, {2, interleaved})));
    test_everywhere(scenario(any_call({2, 4, 6}, {2, 1, 2}, {2, interleaved, 2})));
  }
  test_everywhere(scenario(any_call({0, 8}, {1, 4, 4}, {2})));
  test_everywhere(scenario(any_call({2, 0, 8}, {1, 0, 4}, {2})));
}

TEST_F(Rotary, PackedTokensFindTheirRows) {
  Rotating call = any_call({7, 24}, {4, 6, 8}, {2, false, 8});
  call.lengths = {0, 3, 0, 4};
  test_everywhere(scenario(call));
  call.positions = {5, 0, 2, 1, 1, 3, 4};
  test_everywhere(scenario(call));
}

TEST_F(Rotary, BadArgumentsAreNamed) {
  const auto refused = [&](const std::function<void(Rotating&)>& spoil, const std::string& text) {
    Rotating call = any_call({5, 12}, {2, 3, 6}, {2});
    call.lengths = {2, 3};
    spoil(call);
    const Array positions = indices(call.positions);
    const Array lengths = indices(call.lengths);
    const RotaryInputs in{call.x.view(), call.cos.view(), call.sin.view(), positions.view(),
                          lengths.view()};
    Array y(call.x.type());
    expect_error([&] { rotary(in, y.view(), call.options); }, Error::Kind::kValue, text);
  };
  refused([](auto& c) { c.options.num_heads = 0; }, "num_heads must be at least 1");
  refused([](auto& c) { c.options.num_heads = 5; }, "num_heads must divide the 12 columns");
  refused([](auto& c) { c.options.num_heads = 4; }, "rotated must be even");
  refused([](auto& c) { c.options.rotated = 8; }, "the head size, which is 6, got 8");
  refused([](auto& c) { c.options.rotated = 4; }, "where rotated is 4, got [2, 3, 6]");
  refused([](auto& c) { c.sin = Array({DType::kFloat32, {2, 3, 3}}); }, "sin must have shape");
  refused([](auto& c) { c.lengths = {2, 2, 1}; }, "cos must broadcast");
  refused([](auto& c) { c.lengths = {1, 4}; }, "must cover a sequence of 4 tokens");
  refused([](auto& c) { c.lengths = {2, 2}; }, "must add up to the 5 tokens of x, got 4");
  refused([](auto& c) { c.lengths = {6, -1}; }, "lengths[0] must be from 0 to the 5");
  refused([](auto& c) { c.positions = {0, 1, 0, 1, 3}; }, "positions[4] must index");
  refused([](auto& c) { c.x = Array({DType::kFloat32, {2, 3, 12}}); }, "x must be packed");
}

}  // namespace
}  // namespace onepass::testing
