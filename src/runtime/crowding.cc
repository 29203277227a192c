#include "runtime/crowding.h"

#include <algorithm>
#include <ctime>

namespace onepass {
namespace {

using std::chrono::milliseconds;
using std::chrono::nanoseconds;

/// Savings up to this cover the stalls that an idle machine has too.
constexpr nanoseconds kMostCredit = milliseconds(20);
/// A stall pauses the threads if they already owe this much.
constexpr nanoseconds kSmallDebt = milliseconds(2);
/// Debts beyond this are forgiven, so that one long stall is soon repaid.
constexpr nanoseconds kMostDebt = milliseconds(8);
constexpr nanoseconds kShortestPause = milliseconds(100);
constexpr nanoseconds kLongestPause = milliseconds(1600);

nanoseconds time_on_core() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + nanoseconds(used.tv_nsec);
}

/// Measures how long a thread works on a task. Its time on a core takes a system call to read, so
/// short tasks share a reading.
struct Stopwatch {
  Clock::time_point read_at{};
  nanoseconds reading{};
  nanoseconds waited{};

  nanoseconds time(Executor::Task task, void* state, int index) {
    const Clock::time_point start = Clock::now();
    if (start - read_at > kStall / 2) {
      read_at = start;
      reading = time_on_core();
    }
    waited = {};
    task(state, index);
    const nanoseconds elapsed = Clock::now() - start - waited;
    return elapsed < kStall ? elapsed : std::min(elapsed, time_on_core() - reading);
  }
};

thread_local Stopwatch stopwatch;
Crowding crowding;

}  // namespace

void Crowding::book(Clock::time_point now, nanoseconds elapsed, nanoseconds work) {
  const nanoseconds balance = balance_.load(std::memory_order_relaxed);
  const nanoseconds lost = elapsed - work;
  if (lost < kStall) {
    // Threads that share caches and memory work more slowly than one would, so half counts.
    if (lost.count() < 0 && balance < kMostCredit) {
      balance_.store(std::min(balance - lost / 2, kMostCredit), std::memory_order_relaxed);
    }
    return;
  }
  // One stall proves nothing: a thread that was asleep may wake on the caller's own core.
  if (balance > -kSmallDebt) {
    balance_.store(std::max(balance - lost, -kMostDebt), std::memory_order_relaxed);
    return;
  }
  if (is_paused(now)) return;
  // A try that fails soon after a pause makes the next pause longer.
  const nanoseconds last = pause_.load(std::memory_order_relaxed);
  const bool again = now < until_.load(std::memory_order_relaxed) + last;
  const nanoseconds pause = again ? std::min(4 * last, kLongestPause) : kShortestPause;
  pause_.store(pause, std::memory_order_relaxed);
  until_.store(now + pause, std::memory_order_relaxed);
  balance_.store({}, std::memory_order_relaxed);
}

bool is_crowded() { return crowding.is_paused(Clock::now()); }

void run_unless_crowded(int count, Executor::Task task, void* state,
                        FunctionRef<Executor::Task, void*> on_threads) {
  const Clock::time_point start = Clock::now();
  if (crowding.is_paused(start)) {
    for (int index = 0; index < count; ++index) task(state, index);
    return;
  }
  struct Job {
    Executor::Task task;
    void* state;
    std::atomic<nanoseconds::rep> work = 0;
  } job{task, state};
  on_threads(
      [](void* data, int index) {
        Job& own = *static_cast<Job*>(data);
        const nanoseconds work = stopwatch.time(own.task, own.state, index);
        own.work.fetch_add(work.count(), std::memory_order_relaxed);
      },
      &job);
  const Clock::time_point now = Clock::now();
  crowding.book(now, now - start, nanoseconds(job.work.load(std::memory_order_relaxed)));
}

void note_waiting(nanoseconds time) { stopwatch.waited += time; }

}  // namespace onepass
