#pragma once

// A parallel region ends when its last thread does. If other programs keep that thread waiting for
// a core, a call of microseconds takes a whole time slice, and one thread would have been faster.

#include <atomic>
#include <chrono>

#include "base/function_ref.h"
#include "onepass/executor.h"

namespace onepass {

using Clock = std::chrono::steady_clock;

/// A wait this long means that a thread has lost its core. Waking one takes far less.
inline constexpr std::chrono::nanoseconds kStall = std::chrono::microseconds(500);

/// An account of the time that threads save and lose. When it stays in debt, they pause.
class Crowding {
 public:
  bool is_paused(Clock::time_point now) const {
    return now < until_.load(std::memory_order_relaxed);
  }

  /// Books a region that ended at `now`, in which all threads together worked for `work`.
  void book(Clock::time_point now, std::chrono::nanoseconds elapsed, std::chrono::nanoseconds work);

 private:
  // Callers that race may lose a booking, which only delays a decision.
  std::atomic<Clock::time_point> until_{};
  std::atomic<std::chrono::nanoseconds> pause_{};
  std::atomic<std::chrono::nanoseconds> balance_{};
};

/// Whether the process's account is paused.
bool is_crowded();

/// What an executor's run() does: hands the tasks to `on_threads`, or runs them on the calling
/// thread while is_crowded().
void run_unless_crowded(int count, Executor::Task task, void* state,
                        FunctionRef<Executor::Task, void*> on_threads);

/// Tells that the calling task spent this long waiting for another, which is not work.
void note_waiting(std::chrono::nanoseconds time);

}  // namespace onepass
