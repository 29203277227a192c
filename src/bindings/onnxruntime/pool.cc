#include "bindings/onnxruntime/pool.h"

#include <algorithm>
#include <thread>

#include "runtime/crowding.h"

namespace onepass::ort {
namespace {

constexpr std::uint32_t kCountingCalls = 4;
constexpr std::uint32_t kCycle = 128;

/// The session chose its threads: what limits OpenMP's does not apply to them.
int most_threads() {
  static const int count = static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
  return count;
}

struct Job {
  Executor::Task task;
  void* state;
  std::uint64_t id;
  std::atomic<int> threads = 0;
};

}  // namespace

SessionPool::SessionPool(const OrtKernelContext* context, PoolSize& size)
    : context_(context), size_(size) {}

int SessionPool::concurrency() const {
  if (is_crowded()) return 1;
  turn_ = size_.calls.fetch_add(1, std::memory_order_relaxed) % kCycle;
  return turn_ < kCountingCalls ? most_threads() : size_.threads.load(std::memory_order_relaxed);
}

void SessionPool::run(int count, Task task, void* state) const {
  run_unless_crowded(count, task, state,
                     [&](Task timed, void* job) { run_on_pool(count, timed, job); });
}

void SessionPool::run_on_pool(int count, Task task, void* state) const {
  static std::atomic<std::uint64_t> jobs = 0;
  Job job{task, state, ++jobs};
  const auto enter = [](void* data, std::size_t index) {
    thread_local std::uint64_t last_job = 0;
    Job& own = *static_cast<Job*>(data);
    if (last_job != own.id) own.threads.fetch_add(1, std::memory_order_relaxed);
    last_job = own.id;
    own.task(own.state, static_cast<int>(index));
  };
  check(api->KernelContext_ParallelFor(context_, enter, static_cast<std::size_t>(count), 0, &job));
  if (turn_ >= kCountingCalls) return;
  // If every task had its own thread, there may be more.
  const int seen = job.threads == count ? most_threads() : job.threads.load();
  size_.threads = std::max(seen, turn_ == 0 ? 1 : size_.threads.load());
}

}  // namespace onepass::ort
