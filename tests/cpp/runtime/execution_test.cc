// Plans, threads, forks and the floating-point environment.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "cpu/rows/row_grid.h"
#include "runtime/cpu_info.h"
#include "runtime/crowding.h"
#include "runtime/instruction_set.h"
#include "runtime/parallel.h"
#include "runtime/process.h"
#include "runtime/thread_pool.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum DType;

Plan plan_of(const Shape& shape, int threads) {
  const SerialExecutor executor(threads);
  const TensorType type{kFloat32, shape};
  Plan plan;
  layer_norm({type}, {type}, {}, {.executor = &executor, .plan_only = &plan});
  return plan;
}

Array normalized(const Array& x, const Context& context = {}) {
  Array y(x.type());
  layer_norm({x.view()}, {y.view()}, {}, context);
  return y;
}

TEST(Plan, FollowsTheShapeAndTheThreads) {
  EXPECT_EQ(plan_of({4096, 256}, 4).strategy, Strategy::kNormal);
  EXPECT_EQ(plan_of({4096, 256}, 4).tasks, 4);
  EXPECT_EQ(plan_of({64, 16384}, 4).strategy, Strategy::kSingleRow);
  EXPECT_EQ(plan_of({1, 50000}, 1).strategy, Strategy::kSingleRow);
  EXPECT_EQ(plan_of({1, 100000}, 2).strategy, Strategy::kSliceD);
  EXPECT_EQ(plan_of({64, 1 << 24}, 1).strategy, Strategy::kSliceD);
  EXPECT_EQ(plan_of({1, 768}, 4).tasks, 1);
  EXPECT_EQ(plan_of({1, 768}, 4).target, active_instruction_set().name);
}

TEST(Plan, ScratchIsNotOfTheTensorsSize) {
  EXPECT_EQ(plan_of({4096, 4096}, 4).scratch_bytes, 0);
  EXPECT_LT(plan_of({64, 1 << 26}, 4).scratch_bytes, 1 << 18);
}

TEST(Plan, OutputsTooLargeForTheCacheHaveTheSameBits) {
  using enum DType;
  // Rows of an odd width start inside cache lines.
  for (const auto& [type, columns] : {std::pair{kFloat32, 1024},
                                      {kFloat16, 1024},
                                      {kBFloat16, 1024},
                                      {kFloat32, 1001},
                                      {kFloat16, 1001}}) {
    const DType dtype = type;
    const std::int64_t width = columns;
    const std::int64_t rows = cache_sizes().l3 / width / 4;
    // A stride of 0 repeats one row. Only the outputs are large.
    const Array row = Random(1).normal(dtype, {width});
    const auto run = [&](std::int64_t count) {
      const ConstTensor x(row.view().data, dtype, {count, width}, {0, 1});
      const auto types = infer_add_rms_norm_dynamic_quant({x, x, row.view()});
      const Guarded quantized(Array(types.y1), Layout::kAtStart);
      const Guarded y3(Array(types.y3), Layout::kAtStart);
      const Guarded y4(Array(types.y4), Layout::kAtStart);
      const Guarded sum(Array(types.x), Layout::kAtStart);
      Array scale(types.scale1);
      add_rms_norm_dynamic_quant(
          {x, x, row.view()},
          {quantized.view(), {}, y3.view(), y4.view(), sum.view(), scale.view()});
      Arrays results{quantized.read(), y3.read(), y4.read(), sum.read()};
      add_layer_norm({x, x, row.view(), row.view()}, {y4.view(), sum.view()});
      results.push_back(y4.read());
      gated_activation({.x = x, .up = x}, y4.view(), {Activation::kSilu});
      results.push_back(y4.read());
      return results;
    };
    const Arrays one = run(1);
    const Arrays many = run(2 * rows);
    for (std::size_t i = 0; i < one.size(); ++i) {
      const std::vector<std::byte>& expected = one[i].bytes();
      for (std::size_t offset = 0; offset < many[i].bytes().size(); offset += expected.size()) {
        ASSERT_EQ(std::memcmp(&many[i].bytes()[offset], expected.data(), expected.size()), 0)
            << "output " << i;
      }
    }
  }
}

TEST(Threads, EveryPieceRunsOnce) {
  const OpenMpExecutor threads(3);
  const SerialExecutor serial(100);
  for (const Executor* executor : std::array<const Executor*, 2>{&threads, &serial}) {
    for (const int pieces : {0, 1, 3, 7, 1000}) {
      std::vector<std::atomic<int>> runs(static_cast<std::size_t>(pieces));
      parallel_for(
          {.executor = executor}, executor->concurrency(), pieces,
          [&](int /*task*/, std::int64_t piece) { ++runs[static_cast<std::size_t>(piece)]; });
      for (const auto& count : runs) EXPECT_EQ(count, 1);
    }
  }
}

TEST(Threads, CallsAreReentrant) {
  const Array x = Random(1).normal(kFloat32, {1, 100000});
  const Array expected = normalized(x);
  std::vector<std::jthread> callers(4);
  for (auto& caller : callers) {
    caller = std::jthread([&] {
      for (int i = 0; i < 10; ++i) EXPECT_TRUE(normalized(x).bytes() == expected.bytes());
    });
  }
}

/// Whether each task of a region gets a thread of its own.
bool runs_together(int tasks) {
  const OpenMpExecutor threads(tasks);
  while (is_crowded()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::vector<std::thread::id> ids(static_cast<std::size_t>(threads.concurrency()));
  const auto note = [](void* all, int task) {
    static_cast<std::thread::id*>(all)[task] = std::this_thread::get_id();
  };
  threads.run(threads.concurrency(), note, ids.data());
  return std::ssize(std::set(ids.begin(), ids.end())) == tasks;
}

bool holds_in_a_child(const std::function<bool()>& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Threads, AForkedChildHasAllItsThreads) {
  const OpenMpExecutor threads(2);
  const Array x = Random(1).normal(kFloat32, {256, 1024});
  const Array expected = normalized(x, {.executor = &threads});
  const int count = get_num_threads();
  const auto works = [&] {
    return runs_together(2) && runs_together(4) && runs_together(3) && get_num_threads() == count &&
           normalized(x, {.executor = &threads}) == expected;
  };
  ASSERT_TRUE(works());
  EXPECT_TRUE(holds_in_a_child([&] { return works() && holds_in_a_child(works); }));
  EXPECT_TRUE(holds_in_a_child([&] { return std::async(std::launch::async, works).get(); }));
}

TEST(Threads, OwnThreadsServeSeveralCallersAtOnce) {
  std::vector<std::jthread> callers(3);
  for (auto& caller : callers) {
    caller = std::jthread([] {
      for (int round = 0; round < 50; ++round) {
        std::vector<int> runs(7);
        const auto count = [](void* all, int task) { ++static_cast<int*>(all)[task]; };
        run_on_own_threads(1 + round % 4, 7, count, runs.data());
        EXPECT_EQ(runs, std::vector(7, 1));
      }
    });
  }
}

TEST(Threads, TheCountCanBeSetAndReset) {
  const int before = get_num_threads();
  set_num_threads(7);
  EXPECT_EQ(get_num_threads(), 7);
  expect_error([] { set_num_threads(0); }, Error::Kind::kValue,
               "set_num_threads: the thread count must be from 1");
  reset_num_threads();
  EXPECT_EQ(get_num_threads(), before);
}

TEST(Threads, TheQuotaComesFromTheTightestControlGroup) {
  namespace fs = std::filesystem;
  const fs::path root =
      fs::path(::testing::TempDir()) / ("onepass-cgroup-" + std::to_string(getpid()));
  const auto write = [&](const fs::path& path, const char* text) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("proc/self/cgroup", "0::/pod/app\n");
  write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root), 3);
  write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root), 1);
  write("proc/self/cgroup", "4:cpuacct,cpu:/docker/abc\n");
  EXPECT_EQ(cpu_quota(root), 1);
  fs::remove_all(root);
}

/// Books regions on a clock of its own.
class Timeline {
 public:
  /// Returns how many of them ran on threads.
  int run(int regions, int elapsed_microseconds, int work_microseconds) {
    const std::chrono::microseconds work(work_microseconds);
    const std::chrono::microseconds elapsed(elapsed_microseconds);
    int threaded = 0;
    for (int region = 0; region < regions; ++region) {
      const bool paused = crowding_.is_paused(now_);
      now_ += paused ? work : elapsed;
      if (!paused) crowding_.book(now_, elapsed, work);
      threaded += paused ? 0 : 1;
    }
    return threaded;
  }
  double seconds() const { return std::chrono::duration<double>(now_.time_since_epoch()).count(); }

 private:
  Crowding crowding_;
  Clock::time_point now_{};
};

TEST(Crowding, ThreadsThatKeepStallingPauseAndComeBack) {
  Timeline timeline;
  timeline.run(100000, 4000, 50);
  EXPECT_LT(timeline.seconds(), 1.02 * 100000 * 50e-6);
  timeline.run(40000, 25, 50);
  EXPECT_EQ(timeline.run(1000, 25, 50), 1000);
}

TEST(Crowding, ThreadsThatGainMoreThanTheyLoseGoOn) {
  Timeline timeline;
  for (int round = 0; round < 100; ++round) {
    ASSERT_EQ(timeline.run(1, 30000, 50), 1);      // a host that took the core for a moment
    ASSERT_EQ(timeline.run(1000, 25, 50), 1000);   // an idle machine
    ASSERT_EQ(timeline.run(100, 80, 20), 100);     // threads that have to be woken
    ASSERT_EQ(timeline.run(10, 5000, 64000), 10);  // many cores, of which one is shared
  }
}

TEST(RowGrid, RefusesMoreTensorsThanItHasSlots) {
  const Array x({kFloat32, {2, 4}});
  RowGrid grid(x.shape(), 1);
  for (Slot slot = 1; slot < kMaxSlots; ++slot) EXPECT_EQ(grid.input(x.view()), slot);
  expect_error([&] { grid.input(x.view()); }, Error::Kind::kValue, "takes at most");
}

/// Sees what a thread that it started would inherit.
class InheritingExecutor final : public Executor {
 public:
  int concurrency() const override { return 2; }
  void run(int count, Task task, void* state) const override {
    std::jthread([&] {
      const volatile float tiny = 1e-38F;
      const volatile float denormal = tiny / 8;
      inherited_the_callers = denormal > 0 && std::fegetround() == FE_UPWARD;
    }).join();
    while (count > 0) task(state, --count);
  }

  mutable bool inherited_the_callers = false;
};

TEST(FloatEnvironment, NewThreadsInheritTheCallers) {
  const Array x = Random(1).normal(kFloat32, {256, 1000});
  const InheritingExecutor executor;
  std::fesetround(FE_UPWARD);
  const Array actual = normalized(x, {.executor = &executor});
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(executor.inherited_the_callers);
  EXPECT_TRUE(actual.bytes() == normalized(x).bytes());
}

TEST(FloatEnvironment, IsIgnoredAndLeftAsFound) {
  const Array x = Random(1).normal(kFloat32, {64, 1000}, 0, 1e30);
  const Array expected = normalized(x);
  std::fesetround(FE_UPWARD);
  std::feclearexcept(FE_ALL_EXCEPT);
  std::feraiseexcept(FE_DIVBYZERO);
  const Array actual = normalized(x);
  const int flags = std::fetestexcept(FE_ALL_EXCEPT);
  const volatile float tiny = 1e-38F;
  const volatile float denormal = tiny / 8;
  const int rounding = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(flags, FE_DIVBYZERO);
  EXPECT_EQ(rounding, FE_UPWARD);
  EXPECT_GT(denormal, 0);
  EXPECT_TRUE(actual.bytes() == expected.bytes());
}

}  // namespace
}  // namespace onepass::testing
