#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/strided.h"
#include "support/attention_reference.h"

namespace onepass::testing::attending {
namespace {

using DType::kFloat32;

class Attention : public ::testing::Test {
 protected:
  Attending packed(const Lengths& lengths, std::int64_t depth, const AttentionOptions& options,
                   DType dtype = kFloat32) {
    const std::int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    const int shared = options.num_kv_heads > 0 ? options.num_kv_heads : options.num_heads;
    return {random_.normal(dtype, {tokens, options.num_heads * depth}, 0, 2),
            random_.normal(dtype, {tokens, shared * depth}),
            random_.normal(dtype, {tokens, shared * depth}, 1),
            integers(lengths),
            {},
            {},
            options};
  }

  Random random_{7};
};

TEST_F(Attention, EveryHeadSize) {
  for (std::int64_t depth = 1; depth <= 70; ++depth) {
    SCOPED_TRACE(depth);
    test_instruction_sets(
        scenario(packed({3, 9}, depth, {2, 0, {}, random_.chance()}, random_.pick(kFloatTypes))));
  }
}

TEST_F(Attention, EveryLength) {
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    test_instruction_sets(scenario(packed({length}, 5, {2, 1, {}, length % 2 == 0})));
  }
}

TEST_F(Attention, RaggedInEveryLayout) {
  for (const bool causal : {false, true}) {
    test_everywhere(scenario(packed({0, 150, 1, 0, 17, 0}, 12, {4, 2, {}, causal})));
    test_everywhere(scenario(packed({5, 3, 7}, 32, {7, 1, -0.3, causal}, DType::kBFloat16)));
  }
  test_everywhere(scenario(packed({}, 4, {2})));
  test_everywhere(scenario(packed({0, 0}, 4, {2})));
}

TEST_F(Attention, BatchedWithOtherKeysAndValues) {
  for (const auto& [queries, keys] : {std::pair{1, 200}, {20, 80}, {90, 10}, {4, 0}}) {
    for (const bool causal : {false, true}) {
      test_everywhere(scenario({random_.normal(kFloat32, {2, queries, 6 * 8}),
                                random_.normal(DType::kFloat16, {2, keys, 2, 8}),
                                random_.normal(kFloat32, {2, keys, 2 * 11}),
                                {},
                                random_.normal(kFloat32, {2, 1, queries, keys}),
                                {},
                                {6, 2, {}, causal}}));
    }
  }
}

TEST_F(Attention, PaddingIsNotReadAndGivesZeros) {
  Values values = random_.normal(kFloat32, {3, 140, 2, 4}).values();
  const Lengths lengths{133, 0, 9};
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (static_cast<std::int64_t>(i / 8 % 140) >= lengths[i / 8 / 140]) values[i] = std::nan("");
  }
  const Array x(kFloat32, {3, 140, 2, 4}, values);
  test_everywhere(scenario({x, x, x, integers(lengths, DType::kInt32), {}, {}, {2}}));
}

TEST_F(Attention, BiasOfEveryShape) {
  for (const Shape& shape : {Shape{2, 4, 90, 90}, {4, 90, 90}, {2, 1, 1, 90}, {90, 1}, {}}) {
    SCOPED_TRACE(to_string(shape));
    Attending call = packed({80, 6}, 4, {4, 2});
    call.bias = random_.normal(random_.pick(kFloatTypes), shape, 0, 3);
    test_instruction_sets(scenario(call));
    Lengths positions(86);
    std::iota(positions.begin(), positions.end(), 2);
    positions[75] = 0;
    positions[82] = 89;
    call.positions = integers(positions);
    test_everywhere(scenario(call));
  }
}

TEST_F(Attention, HiddenKeys) {
  for (const double hidden : {-kInfinity, double{std::numeric_limits<float>::lowest()}}) {
    Attending call = packed({100}, 8, {1});
    Values bias(10000, 0);
    // One query sees nothing, one only late keys, and one only early ones.
    std::fill_n(bias.begin(), 190, hidden);
    std::fill_n(bias.begin() + 203, 97, hidden);
    call.bias = {kFloat32, {100, 100}, bias};
    test_instruction_sets(scenario(call));
  }
}

TEST_F(Attention, MasksOfPaddingWithAWindowOrTheFuture) {
  const auto rows = [&](std::int64_t heads) {
    return random_.normal(kFloat32, {3, 100, heads, 4});
  };
  for (const double hidden : kHidden) {
    SCOPED_TRACE(hidden);
    const auto keeps = [](auto sequence, auto /*head*/, auto query, auto key) {
      const bool is_real = sequence == 0 ? key > 8 : sequence == 1 && (key < 5 || key > 29);
      return is_real && std::abs(query - key) < 11;
    };
    Attending call{rows(2), rows(1), rows(1), {},
                   {},      {},      {2, 1},  mask_of({3, 1, 100, 100}, hidden, keeps)};
    test_instruction_sets(scenario(call));
    call.options.causal = true;
    call.mask = mask_of({3, 1, 1, 100}, hidden,
                        [&](auto b, auto h, auto, auto key) { return keeps(b, h, key, key); });
    test_everywhere(scenario(call));
  }
}

TEST_F(Attention, MaskOfEveryShape) {
  for (const Shape& shape : {Shape{2, 4, 90, 90}, {1, 4, 1, 90}, {2, 1, 90, 90}, {1, 1, 90, 1}}) {
    SCOPED_TRACE(to_string(shape));
    Attending call = packed({80, 6}, 4, {4, 2, {}, random_.chance()});
    call.mask = mask_of(shape, random_.pick(kHidden), [&](auto, auto, auto, auto key) {
      return key % 7 != 3 && random_.chance();
    });
    call.bias = random_.normal(kFloat32, {90, 90});
    test_instruction_sets(scenario(call));
    Lengths positions(86);
    std::iota(positions.begin(), positions.end(), 2);
    positions[75] = 0;
    call.positions = integers(positions);
    // Terms on both sides of the one that hides.
    if (shape[1] == 4) call.mask = random_.normal(random_.pick(kFloatTypes), shape, -9984, 200);
    test_everywhere(scenario(call));
  }
}

TEST_F(Attention, MasksOfEveryLength) {
  Lengths lengths = tail_lengths();
  lengths.push_back(2100);
  for (const std::int64_t keys : lengths) {
    SCOPED_TRACE(keys);
    const Array rows = random_.normal(kFloat32, {keys, 2});
    const Array mask =
        mask_of({1, 1, 3, keys}, random_.pick(kHidden), [&](auto, auto, auto query, auto key) {
          return query == 0 ? key == keys - 1 : query == 1 ? key % 50 > 1 : key == 0;
        });
    test_instruction_sets(
        scenario({random_.normal(kFloat32, {3, 2}), rows, rows, {}, {}, {}, {1}, mask}));
  }
}

TEST_F(Attention, AMaskGivesTheBitsOfTheSequenceWithoutItsPadding) {
  const Attending alone = packed({150}, 8, {2});
  const Array in_window = mask_of({1, 1, 150, 150}, 0, [](auto, auto, auto query, auto key) {
    return std::abs(query - key) < 40;
  });
  // 7 tokens of NaN come first, and 30 after each 60 real ones.
  const auto real_index = [](std::int64_t token) {
    return token < 7 || (token - 7) % 90 >= 60 ? -1 : token - 7 - (token - 7) / 90 * 30;
  };
  const auto spread = [&](const Array& rows) {
    const Values values = rows.values();
    Values all;
    for (std::int64_t i = 0; i < std::int64_t{217} * 16; ++i) {
      const std::int64_t token = real_index(i / 16);
      all.push_back(token < 0 ? std::nan("") : values.begin()[token * 16 + i % 16]);
    }
    return Array(kFloat32, {217, 16}, all);
  };
  const Array q = spread(alone.q), k = spread(alone.k), v = spread(alone.v);
  for_each_instruction_set([&] {
    Array expected(alone.q.type());
    attention(
        {.q = alone.q.view(), .k = alone.k.view(), .v = alone.v.view(), .mask = in_window.view()},
        expected.view(), {2});
    for (const double hidden : kHidden) {
      const Array mask = mask_of({1, 1, 217, 217}, hidden, [&](auto, auto, auto query, auto key) {
        return real_index(key) >= 0 && std::abs(real_index(query) - real_index(key)) < 40;
      });
      Array y(q.type());
      attention({.q = q.view(), .k = k.view(), .v = v.view(), .mask = mask.view()}, y.view(), {2});
      const Values found = y.values(), wanted = spread(expected).values();
      for (std::size_t i = 0; i < found.size(); ++i) {
        ASSERT_TRUE(std::isnan(wanted[i]) || found[i] == wanted[i]) << hidden << " at " << i;
      }
    }
  });
}

TEST_F(Attention, CappedScores) {
  for (const double cap : {1e-300, 0.01, 1.0, 3.0, 50.0, 3e38}) {
    SCOPED_TRACE(cap);
    Attending call = packed({75, 2}, 3, {2, 0, {}, random_.chance(), cap});
    test_instruction_sets(scenario(call));
    call.options.scale = 30;
    call.bias = random_.normal(kFloat32, {75, 75});
    test_instruction_sets(scenario(call));
  }
}

TEST_F(Attention, RealTokens) {
  const Array wanted(DType::kBool, {3, 5}, {0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0});
  for (const double hidden : kHidden) {
    // In the second sequence, a real token sees no key in one head. The third is all padding.
    const Array mask =
        mask_of({3, 2, 5, 5}, hidden, [](auto sequence, auto head, auto query, auto key) {
          return sequence < 2 && key == 1 + head && query > 0 &&
                 !(sequence == 1 && head == 1 && query == 1);
        });
    const double all = hidden == 0 || hidden == -kInfinity ? 0 : 1;
    test_everywhere(
        {.inputs = {mask, wanted},
         .outputs = {infer_real_tokens({mask.view(), wanted.view()})},
         .run = [](const Inputs& in, const Outputs& out,
                   const Context& context) { real_tokens({in[0], in[1]}, out[0], context); },
         .check =
             [&](const Arrays& out) {
               EXPECT_EQ(out[0].values(),
                         Values({0, 1, 1, 0, 1, all, 1, 1, all, all, 0, 0, 0, 0, 0}));
             }});
  }
  const auto refused = [](const RealTokensInputs& in, Error::Kind kind, const std::string& text) {
    expect_error([&] { infer_real_tokens(in); }, kind, text);
  };
  const TensorType square{DType::kBool, {2, 1, 4, 4}};
  refused({TensorType{DType::kInt64, {4}}}, Error::Kind::kType, "mask must be bool");
  refused({TensorType{DType::kBool, {3, 4}}}, Error::Kind::kValue, "mask must broadcast");
  refused({square, TensorType{DType::kBool, {2, 5}}}, Error::Kind::kValue, "wanted must be [B, S]");
  refused({square, TensorType{kFloat32, {2, 4}}}, Error::Kind::kType, "wanted must be bool");
  const Array headless(TensorType{DType::kBool, {2, 0, 4, 4}});
  Array real(TensorType{DType::kBool, {2, 4}});
  expect_error([&] { real_tokens({headless.view()}, real.view()); }, Error::Kind::kValue,
               "mask must have a head");
}

TEST_F(Attention, LargeScoresAndLongSequences) {
  test_instruction_sets(scenario(packed({200}, 16, {1, 0, 40.0})));
  test_instruction_sets(scenario({random_.normal(kFloat32, {3, 4}),
                                  random_.normal(kFloat32, {20000, 4}),
                                  random_.normal(kFloat32, {20000, 4}, 5),
                                  {},
                                  {},
                                  {},
                                  {1, 0, 0.01}}));
}

TEST_F(Attention, ASequenceHasTheSameBitsAloneAndBesideNaN) {
  for (const bool causal : {false, true}) {
    Attending call = packed({13, 101, 4}, 24, {6, 2, {}, causal});
    for (Array* array : {&call.q, &call.k, &call.v}) {
      std::fill_n(array->bytes().begin(), 13 * array->shape()[1] * 4, std::byte{0xFF});
    }
    for_each_instruction_set([&] {
      const Array together = run_plainly(scenario(call))[0];
      const auto rows = [](const Array& array, std::int64_t first, std::int64_t count) {
        return slice_of(array.view(), first, count);
      };
      const auto expect_bits = [&](std::int64_t first, std::int64_t count) {
        Array alone({kFloat32, {count, 144}});
        const std::int64_t keys = causal ? first + count - 13 : 101;
        attention({rows(call.q, first, count), rows(call.k, 13, keys), rows(call.v, 13, keys)},
                  alone.view(), call.options);
        EXPECT_TRUE(std::ranges::equal(
            alone.bytes(),
            std::span(bytes_of(rows(together, first, count)), alone.bytes().size())));
      };
      expect_bits(13, 101);
      expect_bits(100, 1);  // as a step with a cache computes it
    });
  }
}

TEST_F(Attention, ResultMayReplaceTheQueriesOnly) {
  Attending call = packed({40, 9}, 8, {3});
  const Array expected = run_plainly(scenario(call))[0];
  const AttentionInputs in{call.q.view(), call.k.view(), call.v.view(), call.lengths.view()};
  expect_error([&] { attention(in, call.k.view(), call.options); }, Error::Kind::kValue,
               "overlaps k");
  attention(in, call.q.view(), call.options);
  EXPECT_TRUE(call.q == expected);
}

TEST_F(Attention, ScratchDoesNotGrowWithTheLength) {
  const auto scratch = [](std::int64_t length) {
    const TensorType x{kFloat32, {length, 512}};
    const SerialExecutor two(2);
    Plan plan;
    attention({x, x, x}, x, {8}, {.executor = &two, .plan_only = &plan});
    return plan.scratch_bytes;
  };
  EXPECT_EQ(scratch(1500), scratch(15000));
}

TEST_F(Attention, BadArgumentsAreNamed) {
  const auto refused = [&](const std::function<void(Attending&)>& spoil, const std::string& text) {
    Attending call = packed({4, 2}, 4, {3});
    Array y(call.q.type());
    spoil(call);
    const AttentionInputs in{call.q.view(),       call.k.view(),    call.v.view(),
                             call.lengths.view(), call.bias.view(), call.positions.view(),
                             call.mask.view()};
    expect_error([&] { attention(in, y.view(), call.options); }, Error::Kind::kValue, text);
  };
  refused([](auto& c) { c.lengths = integers({7, -1}); }, "lengths[0] must be from 0 to the 6");
  refused([](auto& c) { c.lengths = integers({-1, 6}); }, "got -1");
  refused([](auto& c) { c.lengths = integers({4, 1}); }, "must add up to the 6 tokens of q, got 5");
  refused([](auto& c) { c.lengths = integers({}); }, "must add up to the 6 tokens of q, got 0");
  refused([](auto& c) { c.options.num_heads = 5; }, "num_heads must divide the 12 columns of q");
  refused([](auto& c) { c.options.num_heads = 0; }, "num_heads must be at least 1");
  refused([](auto& c) { c.options.num_kv_heads = 2; }, "num_kv_heads must divide num_heads");
  refused([](auto& c) { c.options.num_kv_heads = 1; }, "the same head size, got 4 and 12");
  refused([](auto& c) { c.options.scale = kInfinity; }, "scale must be a finite");
  refused([](auto& c) { c.bias = Array({kFloat32, {3, 3}}); }, "cover the longest sequence, of 4");
  refused([](auto& c) { c.mask = Array({DType::kBool, {3, 3}}); },
          "of mask must cover the longest");
  refused([](auto& c) { c.mask = Array({DType::kBool, {2, 4, 4}}); }, "mask must broadcast");
  refused([](auto& c) { c.options.softcap = -1; }, "softcap must not be negative");
  refused([](auto& c) { c.options.softcap = kInfinity; }, "softcap must be a finite");
  refused([](auto& c) { c.positions = integers({0, 1, 2, 3, 0, 1}); }, "positions need a bias");
  refused(
      [](auto& c) {
        c.bias = Array({kFloat32, {4, 4}});
        c.positions = integers({0, 1, 2, 3, 4, 1});
      },
      "positions[4] must index");
}

}  // namespace
}  // namespace onepass::testing::attending
