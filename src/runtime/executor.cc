#include "onepass/executor.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/message.h"
#include "runtime/crowding.h"
#include "runtime/parallel.h"
#include "runtime/process.h"
#include "runtime/thread_pool.h"

namespace onepass {
namespace {

/// OpenMP aborts the process when it cannot start a thread, so absurd counts are refused.
constexpr int kMaxThreads = 1024;

std::atomic<int> requested_threads = 0;

// Forks are watched from the start, also where /proc does not tell of them.
[[maybe_unused]] const bool kForkedAtLoad = came_through_fork();

int default_threads() {
  static const int threads = [] {
#ifdef _OPENMP
    int count = omp_get_num_procs();  // the affinity mask
#else
    int count = 1;
#endif
    count = std::min({count, cpu_quota().value_or(count), kMaxThreads});
    if (const char* text = std::getenv("OMP_NUM_THREADS")) {  // NOLINT(concurrency-mt-unsafe)
      const auto wanted = std::strtol(text, nullptr, 10);
      if (wanted > 0 && wanted < count) count = static_cast<int>(wanted);
    }
    return count;
  }();
  return threads;
}

int checked_threads(std::string_view caller, int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    fail(Error::Kind::kValue, caller, ": the thread count must be from 1 to ", kMaxThreads,
         ", got ", threads);
  }
  return threads;
}

}  // namespace

OpenMpExecutor::OpenMpExecutor(int threads)
    : threads_(checked_threads("OpenMpExecutor", threads)) {}

int OpenMpExecutor::concurrency() const { return threads_; }

void OpenMpExecutor::run(int count, Task task, void* state) const {
  if (count <= 1 || threads_ == 1) {
    for (int i = 0; i < count; ++i) task(state, i);
    return;
  }
  run_unless_crowded(count, task, state, [count, threads = threads_](Task timed, void* job) {
#ifdef _OPENMP
    if (!came_through_fork()) {
      // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
      for (int i = omp_get_thread_num(); i < count; i += omp_get_num_threads()) timed(job, i);
      return;
    }
#endif
    run_on_own_threads(threads, count, timed, job);
  });
}

void set_num_threads(int threads) {
  requested_threads = checked_threads("set_num_threads", threads);
}

void reset_num_threads() { requested_threads = 0; }

bool num_threads_is_set() { return requested_threads.load(std::memory_order_relaxed) != 0; }

int get_num_threads() {
  const int requested = requested_threads.load(std::memory_order_relaxed);
  return requested != 0 ? requested : default_threads();
}

}  // namespace onepass
