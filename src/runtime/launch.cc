#include "runtime/launch.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

#include "base/arithmetic.h"
#include "runtime/buffer.h"
#include "runtime/instruction_set.h"

namespace onepass {
namespace {

bool is_verbose() {
  static const bool verbose = [] {
    const char* text = std::getenv("ONEPASS_VERBOSE");  // NOLINT(concurrency-mt-unsafe)
    return text != nullptr && *text != '\0' && std::string_view(text) != "0";
  }();
  return verbose;
}

struct KeptScratch {
  Buffer buffer;
  std::size_t size = 0;
};

void run_with_scratch(const Checker& check, std::size_t bytes, std::span<std::byte> given,
                      FunctionRef<std::byte*> run) {
  if (bytes == 0) {
    run(nullptr);
  } else if (!given.empty()) {
    if (given.size() < bytes) {
      check.bad_value("scratch must hold ", bytes, " bytes, got ", given.size());
    }
    void* start = given.data();
    run(static_cast<std::byte*>(std::align(kCacheLine, 1, start, bytes)));
  } else {
    // It is taken out while in use: an executor may start another call on this thread as it waits.
    thread_local KeptScratch kept;
    KeptScratch scratch = std::exchange(kept, {});
    if (scratch.size < bytes) {
      scratch.buffer.reset();
      scratch = {allocate_lasting(check.op(), static_cast<std::int64_t>(bytes)), bytes};
    }
    run(scratch.buffer.get());
    kept = std::move(scratch);
  }
}

}  // namespace

std::size_t scratch_size(std::int64_t bytes) {
  return bytes == 0 ? 0 : static_cast<std::size_t>(bytes + kCacheLine);
}

void launch(const Checker& check, const TensorType& input, Plan plan, const Context& context,
            FunctionRef<std::byte*> run) {
  plan.target = active_instruction_set().name;
  if (context.plan_only != nullptr) {
    *context.plan_only = plan;
    return;
  }
  if (!is_verbose()) {
    run_with_scratch(check, plan.scratch_bytes, context.scratch, run);
    return;
  }
  const std::string line =
      join("onepass: ", check.op(), " ", input, " plan=", name_of(plan.strategy),
           " tasks=", plan.tasks, " scratch=", plan.scratch_bytes, " target=", plan.target);
  const auto start = std::chrono::steady_clock::now();
  run_with_scratch(check, plan.scratch_bytes, context.scratch, run);
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  std::fprintf(stderr, "%s time=%.1fus\n", line.c_str(), time.count());
}

}  // namespace onepass
