#include "runtime/parallel.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "runtime/crowding.h"
#include "runtime/float_mode.h"

namespace onepass {
namespace {

/// The least work, in nanoseconds, that pays for waking one more thread.
constexpr double kWorkPerTask = 3000;

/// Tasks beyond this many share their shares.
constexpr int kMaxShares = 64;

struct alignas(kCacheLine) OwnPieces {
  std::int64_t next;  // claimed through atomic builtins, so that unused shares cost no set-up
  std::int64_t end;
};

bool uses_openmp(const Context& context) {
  return context.executor == nullptr ||
         dynamic_cast<const OpenMpExecutor*>(context.executor) != nullptr;
}

}  // namespace

int task_count(const Context& context, double work) {
  if (work < 2 * kWorkPerTask) return 1;
  // A plan for one thread beats the tasks of a larger one in turn. But a plan that the caller sees,
  // or has sized its scratch by, must not depend on the moment.
  if (context.plan_only == nullptr && context.scratch.empty() && uses_openmp(context) &&
      is_crowded()) {
    return 1;
  }
  const int threads =
      context.executor != nullptr ? context.executor->concurrency() : get_num_threads();
  return static_cast<int>(std::min<double>(std::max(threads, 1), work / kWorkPerTask));
}

void run_tasks(const Context& context, int tasks, FunctionRef<int> body) {
  const Executor::Task task = [](void* state, int index) {
    const FloatMode mode;
    (*static_cast<FunctionRef<int>*>(state))(index);
  };
  if (tasks == 1) {
    body(0);
    return;
  }
  const CallersFloatMode callers;
  if (context.executor != nullptr) {
    context.executor->run(tasks, task, &body);
  } else {
    OpenMpExecutor(get_num_threads()).run(tasks, task, &body);
  }
}

void parallel_for(const Context& context, int tasks, std::int64_t pieces,
                  FunctionRef<int, std::int64_t> body) {
  tasks = static_cast<int>(std::min<std::int64_t>(tasks, pieces));
  if (tasks <= 1) {
    run_tasks(context, 1, [&](int task) {
      for (std::int64_t piece = 0; piece < pieces; ++piece) body(task, piece);
    });
    return;
  }
  if (tasks == pieces) {
    run_tasks(context, tasks, [&](int task) { body(task, task); });
    return;
  }
  const int count = std::min(tasks, kMaxShares);
  const auto start = [&](int share) {
    return pieces / count * share + pieces % count * share / count;
  };
  std::array<OwnPieces, kMaxShares> shares;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (int i = 0; i < count; ++i) shares[static_cast<std::size_t>(i)] = {start(i), start(i + 1)};
  run_tasks(context, tasks, [&](int task) {
    for (int i = 0; i < count; ++i) {
      OwnPieces& share = shares[static_cast<std::size_t>((task + i) % count)];
      while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
        const std::int64_t piece = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
        if (piece < share.end) body(task, piece);
      }
    }
  });
}

}  // namespace onepass
