// Concurrent calls, and allocations that fail.

#include <sys/mman.h>

#include <atomic>
#include <thread>

#include "runtime/crowding.h"
#include "support/cached_layer.h"
#include "support/programs.h"
#include "support/tester.h"

namespace {

/// How many more allocations succeed, or negative for all.
std::atomic<int> allocations_left = -1;

}  // namespace

// The linker's --wrap sends the library's allocations here.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void* __real_aligned_alloc(std::size_t alignment, std::size_t size);
extern "C" void* __wrap_aligned_alloc(std::size_t alignment, std::size_t size) {
  if (allocations_left == 0) return nullptr;
  if (allocations_left > 0) --allocations_left;
  return __real_aligned_alloc(alignment, size);
}
/// Large blocks then come from the heap too.
extern "C" void* __real_mmap(void* at, std::size_t size, int access, int flags, int file,
                             off_t offset);
extern "C" void* __wrap_mmap(void* at, std::size_t size, int access, int flags, int file,
                             off_t offset) {
  return allocations_left >= 0 ? MAP_FAILED : __real_mmap(at, size, access, flags, file, offset);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace onepass::testing {
namespace {

using enum DType;

/// ThreadSanitizer understands these threads, and not OpenMP's.
class ThreadExecutor final : public Executor {
 public:
  int concurrency() const override { return 3; }
  void run(int count, Task task, void* state) const override {
    std::vector<std::jthread> threads;
    for (int index = 1; index < count; ++index) threads.emplace_back(task, state, index);
    task(state, 0);
  }
};

/// One call of each driver, large enough for threads and scratch.
class Workload {
 public:
  Lstm lstm() const { return Lstm({w_.view(), r_.view()}, {.quantize = QuantType::kInt8}); }
  QuantizedLinear linear() const { return QuantizedLinear({r_.view()}); }

  Arrays run(const Lstm& lstm, const QuantizedLinear& linear, const Context& context) const {
    const ConstTensor one_row(x_.view().data, kFloat32, {1, 256 * 384});
    const ConstTensor transposed(x_.view().data, kFloat32, {256, 384}, {1, 256});
    const ConstTensor channels_last(x_.view().data, kFloat32, {1, 64, 1536}, {0, 1, 64});
    Arrays out{Array(one_row), Array({kInt8, {256, 384}}), Array({kFloat32, {256}}),
               Array(channels_last), Array({kFloat32, {20, 1536}})};
    layer_norm({one_row}, {out[0].view()}, {}, context);
    dynamic_quant({transposed}, {out[1].view(), out[2].view()}, {}, context);
    group_norm({channels_last}, {out[3].view()}, {.num_groups = 4}, context);
    linear({{out[1].view().data, kInt8, {20, 384}}, {out[2].view().data, kFloat32, {20}}},
           out[4].view(), {}, context);
    for (const std::int64_t batch : {1, 24}) {
      const RecurrentInputs in{{x_.view().data, kFloat32, {10, batch, 16}}};
      const auto types = lstm.infer(in);
      Array h(types.h);
      Array c(types.c);
      lstm(in, {out.emplace_back(types.y).view(), h.view(), c.view()}, {}, context);
    }
    return out;
  }

 private:
  Array x_ = Random(1).normal(kFloat32, {256, 384});
  Array w_ = Random(2).normal(kFloat32, {1536, 16}, 0, 0.1);
  Array r_ = Random(3).normal(kFloat32, {1536, 384}, 0, 0.05);
};

TEST(Concurrent, CallsShareLayersAndGiveTheSameBits) {
  const Workload workload;
  const Lstm lstm = workload.lstm();
  const QuantizedLinear linear = workload.linear();
  const SerialExecutor alone(1);
  const ThreadExecutor threads;
  const Arrays expected = workload.run(lstm, linear, {.executor = &alone});
  std::vector<std::jthread> callers(3);
  for (auto& caller : callers) {
    caller = std::jthread(
        [&] { EXPECT_TRUE(workload.run(lstm, linear, {.executor = &threads}) == expected); });
  }
}

TEST(Concurrent, TeamsRunAProgram) {
  const SerialExecutor alone(1);
  const ThreadExecutor threads;
  Random random(4);
  // Shared tiles, own blocks, own sequences, and several runs of one team.
  std::vector<ProgramCall> calls;
  for (const auto& [sequences, tokens] : {std::pair{1, 20}, {1, 80}, {3, 30}, {29, 28}}) {
    calls.push_back(transformer_layer(random, {64, 4, 2, 96, true}, sequences, tokens));
  }
  while (calls.size() < 24) calls.push_back(random_program(random, 4, 70));
  for (const ProgramCall& call : calls) {
    EXPECT_TRUE(call.run({.executor = &threads}) == call.run({.executor = &alone}));
  }
}

TEST(Concurrent, CallersGenerateFromCopiesOfOneCache) {
  const CachedLayer layer{4, 1, 32};
  const ThreadExecutor threads;
  const SerialExecutor alone(1);
  Random random(5);
  auto prefix = std::make_unique<KeyValueCache>(1, 1, 32);
  layer.generate(layer.rows(random, 1, 1500), *prefix, 1500, {.executor = &alone});
  std::vector<KeyValueCache> caches(3, *prefix);
  std::vector<Arrays> rows;
  Arrays expected;
  for (KeyValueCache cache : caches) {
    rows.push_back(layer.rows(random, 1, 1540));
    expected.push_back(layer.generate(rows.back(), cache, 40, {.executor = &alone}));
  }
  prefix.reset();  // The last caller to write then takes over the block that they shared.
  std::vector<std::jthread> callers;
  callers.reserve(caches.size());
  for (std::size_t index = 0; index < caches.size(); ++index) {
    callers.emplace_back([&, index] {
      const auto step = static_cast<std::int64_t>(1 + 4 * index);
      EXPECT_TRUE(layer.generate(rows[index], caches[index], step, {.executor = &threads}) ==
                  expected[index]);
    });
  }
}

TEST(Concurrent, CallersShareTheAccountOfTheirThreads) {
  std::vector<std::jthread> callers(3);
  for (auto& caller : callers) {
    caller = std::jthread([] {
      std::array<int, 3> runs{};
      const Executor::Task count = [](void* state, int index) {
        ++static_cast<int*>(state)[index];
      };
      for (int round = 0; round < 20; ++round) {
        run_unless_crowded(3, count, runs.data(), [](Executor::Task timed, void* job) {
          std::this_thread::sleep_for(2 * kStall);
          ThreadExecutor().run(3, timed, job);
        });
      }
      EXPECT_EQ(runs, (std::array{20, 20, 20}));
    });
  }
}

TEST(Allocation, AContextThatDoesNotFitLeavesTheCacheAsItWas) {
  const CachedLayer layer{1, 1, 8};
  Random random(6);
  const Arrays rows = layer.rows(random, 2, 200);
  KeyValueCache cache(2, 1, 8);
  const Array expected = layer.generate(rows, cache, 200);
  cache.crop(10);
  const std::int64_t bytes = cache.bytes();
  allocations_left = 9;
  try {
    layer.generate(rows, cache, 200);
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::kMemory);
    EXPECT_TRUE(
        std::string_view(error.what()).starts_with("cache: cannot allocate a context of 200"));
  }
  allocations_left = -1;
  EXPECT_EQ(cache.length(), 10);
  EXPECT_EQ(cache.bytes(), bytes);
  EXPECT_EQ(layer.generate(rows, cache, 200).values().back(), expected.values().back());
}

// In the sanitized build, LeakSanitizer then checks that nothing was lost.
TEST(Allocation, EachFailureIsAnError) {
  const Workload workload;
  const SerialExecutor executor(2);
  const auto attempt = [&] {
    return workload.run(workload.lstm(), workload.linear(), {.executor = &executor});
  };
  const Arrays expected = attempt();
  int failures = 0;
  for (bool passed = false; !passed && failures < 100;) {
    // A new thread has no scratch yet.
    std::jthread([&] {
      allocations_left = failures;
      try {
        EXPECT_TRUE(attempt() == expected);
        passed = true;
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), Error::Kind::kMemory);
        ++failures;
      }
      allocations_left = -1;
    }).join();
  }
  EXPECT_GT(failures, 9);
  EXPECT_LT(failures, 100);
}

}  // namespace
}  // namespace onepass::testing
