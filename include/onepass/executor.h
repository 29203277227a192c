#pragma once

#include "onepass/export.h"

namespace onepass {

/// Where the tasks of a call run. Implement it to use an application's own thread pool.
class ONEPASS_API Executor {
 public:
  using Task = void (*)(void* state, int index);

  virtual ~Executor() = default;

  /// The most tasks that it pays to run at once.
  virtual int concurrency() const = 0;

  /// Calls task(state, i) once for each i in [0, count) and returns when all have ended. Any order
  /// will do, one after another too. Tasks do not throw.
  virtual void run(int count, Task task, void* state) const = 0;
};

/// Runs tasks on the process's OpenMP pool, or on threads of its own where a fork has lost that
/// pool. While other programs keep the threads waiting for cores, it stays on the calling thread.
class ONEPASS_API OpenMpExecutor final : public Executor {
 public:
  explicit OpenMpExecutor(int threads);

  int concurrency() const override;
  void run(int count, Task task, void* state) const override;

 private:
  int threads_;
};

/// Sets the thread count of calls that bring no executor, for the whole process.
ONEPASS_API void set_num_threads(int threads);

/// Returns to the default: the least of the CPU affinity, the container's quota and
/// OMP_NUM_THREADS.
ONEPASS_API void reset_num_threads();

ONEPASS_API int get_num_threads();

}  // namespace onepass
