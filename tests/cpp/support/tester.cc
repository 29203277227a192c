#include "support/tester.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <optional>

#include "runtime/cpu_info.h"
#include "runtime/instruction_set.h"

namespace onepass::testing {
namespace {

const SerialExecutor kOneThread(1);

struct Variation {
  Layout inputs = Layout::kAtEnd;
  Layout outputs = Layout::kAtEnd;
  const Executor* executor = &kOneThread;
  bool own_scratch = false;
  /// An output, and the input whose memory it takes.
  std::optional<std::pair<std::size_t, std::size_t>> alias{};
};

Arrays run(const Scenario& scenario, const Variation& variation) {
  std::deque<Guarded> memory;
  Inputs inputs;
  for (const Array& input : scenario.inputs)
    inputs.emplace_back(memory.emplace_back(input, variation.inputs).view());
  Outputs outputs;
  std::vector<const Guarded*> written;
  for (const TensorType& type : scenario.outputs) {
    Array stale(type);
    std::ranges::fill(stale.bytes(), std::byte{0x5A});
    const bool aliased = variation.alias && variation.alias->first == outputs.size();
    written.push_back(aliased ? &memory[variation.alias->second]
                              : &memory.emplace_back(stale, variation.outputs));
    outputs.push_back(written.back()->view());
  }
  Context context{.executor = variation.executor};
  Plan plan;
  if (variation.own_scratch)
    scenario.run(inputs, outputs, {.executor = variation.executor, .plan_only = &plan});
  const Guarded scratch(Array({DType::kUInt8, {static_cast<std::int64_t>(plan.scratch_bytes)}}),
                        Layout::kMisaligned);
  context.scratch = {static_cast<std::byte*>(scratch.view().data), plan.scratch_bytes};

  scenario.run(inputs, outputs, context);

  scratch.read();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (variation.alias && variation.alias->second == i) continue;
    EXPECT_TRUE(memory[i].read().bytes() == scenario.inputs[i].bytes())
        << "input " << i << " changed";
  }
  Arrays results;
  for (const Guarded* output : written) results.push_back(output->read());
  return results;
}

/// The checked results in each of the scenario's base layouts.
std::vector<Arrays> run_bases(const Scenario& scenario) {
  std::vector<Arrays> results;
  for (const Layout base : scenario.bases) {
    SCOPED_TRACE("layout " + std::to_string(static_cast<int>(base)));
    scenario.check(results.emplace_back(run(scenario, {base, base})));
  }
  return results;
}

void test_variations(const Scenario& scenario, const std::vector<Arrays>& expected) {
  const SerialExecutor serial(5);
  const OpenMpExecutor threads(2);
  const auto vary = [&](const std::string& name, const Variation& variation) {
    const Arrays actual = run(scenario, variation);
    const auto base = std::ranges::find(scenario.bases, variation.inputs);
    EXPECT_TRUE(base != scenario.bases.end()
                    ? actual == expected[static_cast<std::size_t>(base - scenario.bases.begin())]
                    : std::ranges::count(expected, actual) > 0)
        << "the bits changed: " << name << ", inputs in layout "
        << static_cast<int>(variation.inputs);
  };
  for (int index = 1; index <= static_cast<int>(Layout::kChannelsLast); ++index) {
    const auto layout = static_cast<Layout>(index);
    vary("five tasks in turn", {layout, layout, &serial, true});
  }
  // Tiny caches make every call stream and slice; huge ones make every tile tall.
  const CacheSizes real = cache_sizes();
  for (const CacheSizes other :
       {CacheSizes{1 << 10, 1 << 11, 1 << 12}, {1 << 19, 1 << 24, 1 << 28}}) {
    assume_cache_sizes(other);
    vary("caches from " + std::to_string(other.l1), {scenario.bases[0], scenario.bases[0]});
  }
  assume_cache_sizes(real);
  vary("dense outputs", {.inputs = Layout::kTransposed, .executor = &threads});
  for (const Layout base : scenario.bases) {
    vary("two threads", {base, base, &threads});
    vary("five tasks in turn", {base, base, &serial, true});
    vary("spread outputs", {base, Layout::kSpread});
    for (std::size_t output = 0; output < scenario.in_place; ++output) {
      for (std::size_t input = 0; input < scenario.inputs.size(); ++input) {
        if (!scenario.inputs[input] || scenario.inputs[input].type() != scenario.outputs[output])
          continue;
        const std::string name =
            "output " + std::to_string(output) + " in input " + std::to_string(input);
        vary(name, {.inputs = base, .executor = &serial, .alias = {{output, input}}});
        vary(name, {.inputs = Layout::kReversed, .alias = {{output, input}}});
      }
    }
  }
}

}  // namespace

Arrays run_plainly(const Scenario& scenario) { return run(scenario, {}); }

void for_each_instruction_set(const std::function<void()>& body) {
  const InstructionSet& before = active_instruction_set();
  for (const InstructionSet* set : supported_instruction_sets()) {
    SCOPED_TRACE(set->name);
    cap_instruction_set(set->name);
    body();
  }
  cap_instruction_set(before.name);
}

void test_instruction_sets(const Scenario& scenario) {
  for_each_instruction_set([&] { run_bases(scenario); });
}

void test_everywhere(const Scenario& scenario) {
  for_each_instruction_set([&] { test_variations(scenario, run_bases(scenario)); });
}

void expect_rows_as_if_alone(const Scenario& scenario) {
  const auto row_of = [](auto view, std::int64_t row) {
    const std::int64_t offset = row * view.stride(0) * size_of(view.dtype);
    view.data =
        static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(view.data))) + offset;
    view.shape = view.shape.with(0, 1);
    return view;
  };
  for_each_instruction_set([&] {
    Arrays alone(scenario.outputs.begin(), scenario.outputs.end());
    for (std::int64_t row = 0; row < scenario.inputs[0].shape()[0]; ++row) {
      Inputs in;
      Outputs out;
      for (const Array& array : scenario.inputs) {
        in.push_back(array.shape().rank() == 2 ? row_of(array.view(), row) : array.view());
      }
      for (Array& array : alone) out.push_back(array ? row_of(array.view(), row) : Tensor());
      scenario.run(in, out, {});
    }
    EXPECT_TRUE(alone == run_plainly(scenario));
  });
}

Values awkward_rows(std::int64_t width) {
  const std::vector<std::function<double(std::int64_t)>> patterns{
      [](auto i) { return i < 32 ? 1e4 + static_cast<double>(i) / 7 : std::sin(i); },
      [](auto i) { return i == 0 ? 1e8 : 0.1; },
      [](auto i) { return i % 128 == 64 ? 1e4 + std::sin(i) : std::sin(i); },
      [](auto i) { return 0.37 * static_cast<double>(i); },
      [](auto i) { return i % 2 == 0 ? 1.1 : -1.3; },
      [](auto i) { return i == 777 ? 16777218.0 : 16777216.0; },
      [=](auto i) { return (i < width / 2 ? 1e-25 : 1e25) * std::sin(i); },
      [](auto i) { return i % 3 == 0 ? 3.4e38 : -3.4e38; },
      [](auto /*i*/) { return 3.4e38; },
      [](auto /*i*/) { return 0.1; },
      [](auto /*i*/) { return 0.0; },
  };
  Values values;
  for (const auto& pattern : patterns) {
    for (std::int64_t i = 0; i < width; ++i) values.push_back(pattern(i));
  }
  return values;
}

Values mixed_rows(Random& random, std::int64_t rows, std::int64_t width) {
  const Values awkward = awkward_rows(width);
  Values values = random.normal(DType::kFloat32, {rows, width}, 2).values();
  for (std::int64_t row = 0; row < rows; row += 1 + random.below(24)) {
    const std::int64_t pattern = random.below(std::ssize(awkward) / width);
    std::copy_n(awkward.begin() + pattern * width, width, values.begin() + row * width);
  }
  return values;
}

std::vector<std::int64_t> tail_lengths() {
  std::vector<std::int64_t> lengths(131);
  std::iota(lengths.begin(), lengths.end(), 1);
  return lengths;
}

void expect_within(const Array& actual, const Values& exact, const Values& slack,
                   const std::string& what) {
  const Values values = actual.values();
  ASSERT_EQ(values.size(), exact.size()) << what;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == rounded(actual.dtype(), exact[i]) ||
        (std::isnan(values[i]) && std::isnan(exact[i])))
      continue;
    // Denormals of float32's range may be flushed.
    const double bound =
        std::max(ulp(actual.dtype(), exact[i]), 0x1p-126) + slack[i % slack.size()];
    ASSERT_TRUE(std::isfinite(exact[i]) && std::abs(values[i] - exact[i]) <= bound)
        << what << "[" << i << "] is " << values[i] << ", off " << exact[i] << " by "
        << values[i] - exact[i] << " > " << bound;
  }
}

void expect_error(const std::function<void()>& call, Error::Kind kind, const std::string& text) {
  try {
    call();
    ADD_FAILURE() << "no error; expected: " << text;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
  }
}

}  // namespace onepass::testing
