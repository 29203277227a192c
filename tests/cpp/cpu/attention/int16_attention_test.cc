// Attention with its products in 16-bit integers.

#include <numeric>

#include "base/strided.h"
#include "cpu/gemm/small_product.h"
#include "support/attention_reference.h"

namespace onepass::testing::attending {
namespace {

class Int16Attention : public ::testing::Test {
 protected:
  Attending packed(const Lengths& lengths, std::int64_t depth, AttentionOptions options,
                   DType dtype = DType::kFloat32) {
    const std::int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    const int shared = options.num_kv_heads > 0 ? options.num_kv_heads : options.num_heads;
    options.quantize = true;
    return {random_.normal(dtype, {tokens, options.num_heads * depth}, 0, 2),
            random_.normal(dtype, {tokens, shared * depth}),
            random_.normal(dtype, {tokens, shared * depth}),
            integers(lengths),
            {},
            {},
            options};
  }

  static Array in_float(Attending call) {
    call.options.quantize = false;
    return run_plainly(scenario(call))[0];
  }

  Random random_{11};
};

TEST_F(Int16Attention, HeadSizesAndLengths) {
  for (const std::int64_t depth : {8, 12, 16, 24, 40, 72, 256, 264}) {
    SCOPED_TRACE(depth);
    const std::int64_t length = 96 + random_.below(8);
    test_instruction_sets(
        scenario(packed({length}, depth, {1, 0, {}, random_.chance()}, random_.pick(kFloatTypes))));
  }
}

TEST_F(Int16Attention, RaggedInEveryLayout) {
  test_everywhere(scenario(packed({3, 147, 0, 97}, 8, {4, 2, {}, true})));
  test_everywhere(scenario(packed({101, 9}, 8, {1, 0, {}, false, 3.0}, DType::kFloat16)));
}

TEST_F(Int16Attention, OtherKeysWithABiasAndAMask) {
  for (const double hidden : kHidden) {
    SCOPED_TRACE(hidden);
    const auto keeps = [](auto sequence, auto /*head*/, auto query, auto key) {
      return query != 4 && key % 9 != 2 && key > 5 * query && (sequence == 0 || key < 40);
    };
    test_instruction_sets(scenario({random_.normal(DType::kFloat32, {2, 19, 2, 8}),
                                    random_.normal(DType::kFloat32, {2, 150, 2, 8}),
                                    random_.normal(DType::kFloat32, {2, 150, 2, 16}),
                                    {},
                                    random_.normal(DType::kFloat32, {19, 150}),
                                    {},
                                    {.num_heads = 2, .quantize = true},
                                    mask_of({2, 1, 19, 150}, hidden, keeps)}));
  }
}

TEST_F(Int16Attention, TheLargestSumsDoNotOverflow) {
  for (const double size : {1.0, -3e-20, 5e15}) {
    Attending call = packed({144}, 256, {1, 0, 1e-4 / size / size * (size > 1e-9 ? 1 : 1e-9)});
    call.q = call.k = call.v =
        Array(call.q.dtype(), call.q.shape(), Values(std::size_t{144} * 256, size));
    // A key of zeros would take all the weight from scores that had wrapped around.
    std::fill_n(call.k.bytes().begin(), 4 * 256, std::byte{0});
    std::fill_n(call.v.bytes().begin(), 4 * 256, std::byte{0});
    if (size == 1) call.options.scale = 0.02;
    test_instruction_sets(scenario(call));
  }
}

TEST_F(Int16Attention, TheUsualErrorIsFarBelowThatOfInt8) {
  Attending call = packed({400}, 32, {1});
  // The first key takes nearly all the weight and has no value, and all keys share a large channel.
  Values q = call.q.values(), k = call.k.values(), v = call.v.values();
  for (std::size_t row = 0; row < 400; ++row) {
    q[32 * row] = 4;
    k[32 * row] = row == 0 ? 20 : 0;
    k[32 * row + 1] = 100;
  }
  std::fill_n(v.begin(), 32, 0);
  for (auto [array, values] : {std::pair{&call.q, &q}, {&call.k, &k}, {&call.v, &v}}) {
    *array = Array(DType::kFloat32, {400, 32}, *values);
  }
  const Values exact = AttentionReference(call).y.exact;
  for_each_instruction_set([&] {
    const Array y = run_plainly(scenario(call))[0];
    const Values found = y.values();
    double gap = 0;
    double size = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      gap += std::pow(found[i] - exact[i], 2);
      size += std::pow(exact[i], 2);
    }
    EXPECT_LT(std::sqrt(gap / size), 4e-3);
    EXPECT_EQ(y == in_float(call), !cpu::pairs_are_quicker());
  });
}

TEST_F(Int16Attention, ASequenceHasTheSameBitsAloneAndPaddedWithNaN) {
  for (const std::int64_t length : {95, 96, 151}) {
    const Attending alone = packed({length}, 16, {2});
    Attending padded = packed({200}, 16, {2});
    for (auto [from, to] :
         {std::pair{&alone.q, &padded.q}, {&alone.k, &padded.k}, {&alone.v, &padded.v}}) {
      std::ranges::fill(to->bytes(), std::byte{0xFF});
      std::ranges::copy(from->bytes(), to->bytes().begin() + std::ptrdiff_t{7} * 128);
    }
    padded.mask = mask_of({1, 1, 1, 200}, 0,
                          [&](auto, auto, auto, auto key) { return key >= 7 && key < 7 + length; });
    for_each_instruction_set([&] {
      const Array y = run_plainly(scenario(alone))[0];
      const Array all = run_plainly(scenario(padded))[0];
      EXPECT_TRUE(std::equal(y.bytes().begin(), y.bytes().end(),
                             bytes_of(slice_of(all.view(), 7, length))));
      EXPECT_EQ(y == in_float(alone), length < 96 || !cpu::pairs_are_quicker());
    });
  }
}

TEST_F(Int16Attention, NaNReachesTheResult) {
  for (Array Attending::* const spoiled : {&Attending::q, &Attending::k, &Attending::v}) {
    Attending call = packed({100}, 8, {1});
    std::fill_n((call.*spoiled).bytes().begin(), 4, std::byte{0xFF});
    for_each_instruction_set(
        [&] { EXPECT_TRUE(std::isnan(run_plainly(scenario(call))[0].values()[0])); });
  }
}

}  // namespace
}  // namespace onepass::testing::attending
