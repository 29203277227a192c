#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/cached_layer.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum DType;

constexpr double kHiddenTerm = -std::numeric_limits<double>::infinity();

/// The keys and the values, as [B, H, S, D].
std::array<Array, 2> contents(const KeyValueCache& cache) {
  const TensorType type{
      kFloat32,
      {cache.sequences(), cache.heads(), cache.length() - cache.first(), cache.layout().depth}};
  std::array<Array, 2> both{Array(type), Array(type)};
  cache.read(both[0].view(), both[1].view());
  return both;
}

double norm_of(const double* first, std::int64_t count) {
  return std::sqrt(std::inner_product(first, first + count, first, 0.0));
}

/// Causal attention in float64 over what a cache holds, for its last queries. `terms` are
/// [B, H, queries, keys]. The slack is what the 16-bit queries and weights may cost.
std::array<Values, 2> attention_over(const CachedLayer& layer, const KeyValueCache& cache,
                                     const Array& queries, const Values& terms) {
  const auto [k, v] = contents(cache);
  const Values all_keys = k.values();
  const Values all_values = v.values();
  const Values q = queries.values();
  const std::int64_t tokens = queries.shape()[1];
  const std::int64_t keys = k.shape()[2];
  const std::int64_t depth = layer.depth;
  Values exact(q.size());
  Values slack(q.size());
  for (std::int64_t lane = 0; lane < std::ssize(q) / depth; ++lane) {
    const std::int64_t head = lane % layer.heads;
    const std::int64_t token = lane / layer.heads % tokens;
    const std::int64_t sequence = lane / layer.heads / tokens;
    const std::int64_t own =
        (sequence * layer.kv_heads + head / (layer.heads / layer.kv_heads)) * keys * depth;
    const double* const query = q.data() + lane * depth;
    const double* const row =
        terms.data() + ((sequence * layer.heads + head) * tokens + token) * keys;
    Values scores;
    double largest_key = 0;
    double largest_value = 0;
    for (std::int64_t key = 0; key <= keys - tokens + token; ++key) {
      const double* const at = all_keys.data() + own + key * depth;
      double score = layer.scale() * std::inner_product(query, query + depth, at, 0.0);
      if (layer.softcap > 0) score = layer.softcap * std::tanh(score / layer.softcap);
      scores.push_back(score + row[key]);
      largest_key = std::max(largest_key, norm_of(at, depth));
      largest_value =
          std::max(largest_value, norm_of(all_values.data() + own + key * depth, depth));
    }
    const double top = std::ranges::max(scores);
    double total = 0;
    for (double& score : scores) total += score = top == kHiddenTerm ? 0 : std::exp(score - top);
    for (std::int64_t index = 0; index < depth * std::ssize(scores) && total > 0; ++index) {
      exact.data()[lane * depth + index % depth] +=
          scores.data()[index / depth] * all_values.data()[own + index] / total;
    }
    const double per_value = norm_of(query, depth) * largest_key / 0x1p15 + 0x1p-8;
    std::fill_n(slack.begin() + lane * depth, depth, per_value * largest_value / 8);
  }
  return {exact, slack};
}

Scenario scenario_of(const CachedLayer& layer, std::int64_t past, std::int64_t tokens,
                     DType mask_type) {
  Random random(past + tokens);
  const std::int64_t keys = past + tokens;
  const Shape scores{2, layer.heads, tokens, keys};
  const Array earlier = random.normal(kFloat32, {2, layer.kv_heads, past, layer.depth});
  Values mask;
  for (std::int64_t index = 0; index < 2 * tokens * keys; ++index) {
    const bool is_seen = index % keys >= index / keys % 70 && random.below(9) > 0;
    mask.push_back(is_seen ? 1 : mask_type == kBool ? 0 : kHiddenTerm);
  }
  Arrays inputs = layer.rows(random, 2, tokens);
  inputs.emplace_back(mask_type, Shape{2, 1, tokens, keys}, mask);
  inputs.push_back(random.normal(kFloat16, {layer.heads, tokens, keys}));
  const auto last = std::make_shared<KeyValueCache>(0, 1, 1);
  return {.inputs = inputs,
          .outputs = {inputs[0].type()},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                KeyValueCache cache(2, layer.kv_heads, layer.depth);
                cache.append(earlier.view(), earlier.view());
                const std::array caches{&cache};
                layer.compile(true, true)(
                    {.rows = {in.data(), 3}, .operands = {in.data() + 3, 2}, .caches = caches}, out,
                    context);
                *last = cache;
              },
          .check =
              [=](const Arrays& out) {
                Values terms = inputs[4].broadcast(scores, 0);
                const Values flags = inputs[3].broadcast(scores, 0);
                std::ranges::transform(terms, flags, terms.begin(), [&](double bias, double flag) {
                  return bias + (mask_type != kBool ? flag : flag != 0 ? 0 : kHiddenTerm);
                });
                const auto [exact, slack] = attention_over(layer, *last, inputs[0], terms);
                expect_within(out[0], exact, slack, "y");
              }};
}

TEST(Cache, AttentionEverywhere) {
  test_everywhere(scenario_of({6, 2, 16}, 530, 1, kBool));
  test_everywhere(scenario_of({2, 2, 40, 3}, 250, 9, kFloat32));
}

TEST(Cache, AttentionForEachSizeOfHeadAndGroup) {
  for (const std::int64_t depth : {1, 2, 7, 32, 63, 80, 128, 512}) {
    const auto group = static_cast<int>(1 + depth % 5);
    test_instruction_sets(scenario_of({group, 1, depth}, depth % 3 * 31, 5, kBool));
  }
  test_instruction_sets(scenario_of({70, 1, 8}, 0, 3, kFloat32));
}

TEST(Cache, EachHeadIsWithinHalfAStepOfItsRotation) {
  Random random(1);
  const Array k = random.normal(kBFloat16, {2, 3, 70, 48}, 1);
  const Array v = random.normal(kFloat32, {2, 3, 70, 48});
  for_each_instruction_set([&] {
    KeyValueCache cache(2, 3, 48);
    cache.append(k.view(), v.view());
    const std::array<Array, 2> found = contents(cache);
    for (const std::size_t side : {0, 1}) {
      const Values given = (side == 0 ? k : v).values();
      Values errors = found[side].values();
      std::ranges::transform(errors, given, errors.begin(), std::minus());
      for (std::int64_t first = 0; first < std::ssize(given); first += 48) {
        ASSERT_LT(norm_of(errors.data() + first, 48),
                  norm_of(given.data() + first, 48) * std::sqrt(48.0) / 254);
      }
    }
    EXPECT_LE(cache.bytes(), 2 * 3 * (70 + cpu::kBlockTokens) * 2 * 48 * 4 * 3 / 10);
  });
}

TEST(Cache, BitsIgnoreTheStepsTheThreadsAndTheBatch) {
  const CachedLayer layer{6, 2, 16};
  Random random(2);
  const Arrays rows = layer.rows(random, 2, 600);
  const auto generate = [&](const Arrays& given, std::int64_t step, int threads) {
    KeyValueCache cache(given[0].shape()[0], 2, 16);
    const SerialExecutor executor(threads);
    return layer.generate(given, cache, step, {.executor = &executor});
  };
  Arrays first;
  for (const Array& each : rows) {
    Values values = each.values();
    values.resize(values.size() / 2);
    first.emplace_back(kFloat32, each.shape().with(0, 1), values);
  }
  for_each_instruction_set([&] {
    const Array whole = generate(rows, 600, 1);
    EXPECT_TRUE(generate(rows, 77, 5) == whole);
    const Array alone = generate(first, 1, 16);
    EXPECT_TRUE(
        std::ranges::equal(alone.bytes(), std::span(whole.bytes()).first(alone.bytes().size())));
  });
}

/// One sequence of 300 tokens after so many of padding, which are left out or computed.
Array after_padding(const CachedLayer& layer, const Arrays& rows, KeyValueCache& cache,
                    std::int64_t padding, bool is_packed) {
  const std::int64_t tokens = 300 + padding;
  Values flags(static_cast<std::size_t>(tokens), 1);
  std::fill_n(flags.begin(), padding, 0);
  Values places(300);
  std::iota(places.begin(), places.end(), static_cast<double>(padding));
  const Array mask(kBool, {tokens}, flags);
  const Array positions(kInt32, {300}, places);
  Arrays padded;
  for (const Array& each : rows) {
    Values values = each.values();
    const std::int64_t width = each.shape()[2];
    if (!is_packed) values.insert(values.begin(), static_cast<std::size_t>(padding * width), NAN);
    padded.emplace_back(kFloat32, is_packed ? Shape{300, width} : Shape{1, tokens, width}, values);
  }
  Array y(padded[0].type());
  const Inputs in{padded[0].view(), padded[1].view(), padded[2].view()};
  const std::array caches{&cache};
  layer.compile(true)({in,
                       std::array{mask.view()},
                       {},
                       is_packed ? positions.view() : ConstTensor(),
                       caches,
                       tokens},
                      std::array{y.view()});
  const Values all = y.values();
  return {kFloat32, rows[0].shape(), {all.end() - rows[0].shape().elements(), all.end()}};
}

TEST(Cache, PaddingChangesNoBitAndIsNeverSeenOnceLeftOut) {
  const CachedLayer layer{2, 1, 16};
  Random random(3);
  const Arrays rows = layer.rows(random, 1, 300);
  KeyValueCache plain(1, 1, 16);
  const Array expected = layer.generate(rows, plain, 300);
  KeyValueCache computed(1, 1, 16);
  KeyValueCache packed(1, 1, 16);
  EXPECT_TRUE(after_padding(layer, rows, computed, 105, false) == expected);
  EXPECT_TRUE(after_padding(layer, rows, packed, 105, true) == expected);
  EXPECT_EQ(packed.bytes(), plain.bytes());
  const std::array<Array, 2> before = contents(packed);
  EXPECT_EQ(before[0].values()[104 * 16], 0);
  expect_error([&] { layer.generate(layer.rows(random, 1, 440), packed, 35); }, Error::Kind::kValue,
               "the mask shows token 0 of sequence 0, which the cache left out as padding");
  EXPECT_TRUE(contents(packed) == before);
  EXPECT_EQ(packed.bytes(), plain.bytes());
}

TEST(Cache, CopiesAndBeamsShareTheirBlocksUntilTheyWrite) {
  const CachedLayer layer{2, 2, 8};
  Random random(4);
  KeyValueCache cache(1, 2, 8);
  layer.generate(layer.rows(random, 1, 100), cache, 100);
  const std::array<Array, 2> before = contents(cache);
  KeyValueCache beams = cache;
  beams.select(Array(kInt64, {3}, {0, 0, 0}).view());
  EXPECT_EQ(beams.bytes(), cache.bytes());
  beams.crop(90);
  const Arrays rows = layer.rows(random, 3, 95);
  const Array y = layer.generate(rows, beams, 1);
  EXPECT_EQ(beams.bytes(), cache.bytes() / 4 * 5);
  EXPECT_TRUE(contents(cache) == before);
  beams.crop(90);
  EXPECT_TRUE(layer.generate(rows, beams, 5) == y);
}

TEST(Cache, AWindowKeepsFewBlocks) {
  const CachedLayer layer{1, 1, 8};
  Random random(5);
  const Arrays rows = layer.rows(random, 1, 400);
  KeyValueCache whole(1, 1, 8, 40);
  const Array expected = layer.generate(rows, whole, 1);
  KeyValueCache ring(1, 1, 8, 40);
  ring = whole;
  ring.crop(350);
  ring.forget();
  EXPECT_EQ(ring.first(), 311);
  EXPECT_EQ(ring.bytes(), 2 * ring.layout().bytes());
  const Values y = layer.generate(rows, ring, 1).values();
  EXPECT_TRUE(std::equal(y.begin() + 350 * 8, y.end(), expected.values().begin() + 350 * 8));
  expect_error([&] { ring.crop(349); }, Error::Kind::kValue, "has let go of the first 311");
}

TEST(Cache, ABalanceKeepsALargeChannelFromTheOthers) {
  Random random(6);
  Values numbers = random.normal(kFloat32, {1, 1, 1, 64}).values();
  Values factors(64, 1);
  numbers[0] = 1000;
  factors[0] = 0x1p-10;
  const Array k(kFloat32, {1, 1, 1, 64}, numbers);
  KeyValueCache cache(1, 1, 64, 0, Array(kFloat32, {1, 64}, factors).view());
  cache.append(k.view(), k.view());
  const auto [keys, values] = contents(cache);
  const auto error = [&](const Array& found) {
    Values errors = found.values();
    std::ranges::transform(errors, k.values(), errors.begin(), std::minus());
    return norm_of(errors.data() + 1, 63);
  };
  EXPECT_LT(error(keys), 0.1);
  EXPECT_GT(error(values), 1);
}

TEST(Cache, Errors) {
  const CachedLayer layer{2, 2, 8};
  Random random(7);
  const auto refuses = [](const std::function<void()>& call, const std::string& text) {
    expect_error(call, Error::Kind::kValue, text);
  };
  KeyValueCache cache(2, 2, 8);
  layer.generate(layer.rows(random, 2, 3), cache, 3);
  const std::array<Array, 2> before = contents(cache);
  refuses([&] { layer.generate(layer.rows(random, 3, 4), cache, 1); }, "another batch: it has 2");
  const CachedLayer other{4, 4, 4};
  refuses([&] { other.generate(other.rows(random, 2, 4), cache, 1); }, "another model: it has 2");
  refuses([&] { cache.select(Array(kInt64, {2}, {0, 2}).view()); }, "got the index 2");
  refuses([&] { cache.crop(4); }, "from 0 to 3, got 4");
  refuses([&] { cache.append(before[0].view(), Array({kFloat32, {2, 2, 1, 8}}).view()); },
          "values");
  const Arrays rows = layer.rows(random, 2, 1);
  const Inputs in{rows[0].view(), rows[1].view(), rows[2].view()};
  Array y(rows[0].type());
  refuses([&] { layer.compile()({in}, std::array{y.view()}); }, "caches[0] is required");
  const Array mask({kBool, {3}});
  const std::array caches{&cache};
  refuses(
      [&] {
        layer.compile(true)({in, std::array{mask.view()}, {}, {}, caches}, std::array{y.view()});
      },
      "mask");
  EXPECT_TRUE(contents(cache) == before);
  refuses([] { KeyValueCache(1, 1, 513); }, "heads of size 1 to 512");
  refuses([] { KeyValueCache(1, 1, 1, 0, Array(kFloat32, {1, 1}, {0}).view()); },
          "balance must be");
}

}  // namespace
}  // namespace onepass::testing
