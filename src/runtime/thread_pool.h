#pragma once

// Threads of the library's own, for where OpenMP cannot serve.

#include "onepass/executor.h"

namespace onepass {

/// As Executor::run, on so many threads with the caller's. If the pool is busy, or the system gives
/// no more threads, fewer run the tasks. A forked child starts a new pool.
void run_on_own_threads(int threads, int count, Executor::Task task, void* state);

}  // namespace onepass
