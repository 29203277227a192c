#pragma once

#include <cstdint>

#include "base/function_ref.h"
#include "onepass/context.h"

namespace onepass {

/// Whether set_num_threads has overridden the default, which a front end may otherwise supply.
bool num_threads_is_set();

/// How many tasks a call deserves. `work` is its estimated time on one core, in nanoseconds.
/// The answer can change from one moment to the next, so a call asks once for all that it sizes.
int task_count(const Context& context, double work);

/// Calls body(task) for each task in [0, tasks). The caller must be under FloatMode, and every
/// task then is. The body must not throw.
void run_tasks(const Context& context, int tasks, FunctionRef<int> body);

/// Calls body(task, piece) once for each piece in [0, pieces), as run_tasks does. A task works
/// through its own contiguous share, which keeps its data in one core's cache from call to call,
/// and then helps with the others' shares.
void parallel_for(const Context& context, int tasks, std::int64_t pieces,
                  FunctionRef<int, std::int64_t> body);

/// Takes a number of pieces and body(task, piece), and returns when all of them have run.
using Share = FunctionRef<std::int64_t, FunctionRef<int, std::int64_t>>;

/// The Share of a single task.
inline constexpr auto kInTurn = [](std::int64_t pieces, FunctionRef<int, std::int64_t> body) {
  for (std::int64_t piece = 0; piece < pieces; ++piece) body(0, piece);
};

}  // namespace onepass
