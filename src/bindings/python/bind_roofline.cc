// The benchmark's roofline. Private to onepass.bench.

#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "bindings/python/call.h"
#include "cpu/roofline/peak.h"
#include "cpu/roofline/traffic.h"
#include "runtime/buffer.h"
#include "runtime/float_mode.h"
#include "runtime/parallel.h"

namespace onepass::python {
namespace {

/// Buffers of so many bytes for each of `elements`, and the loop that moves them.
class Roofline {
 public:
  Roofline(std::int64_t elements, const nb::list& input_bytes, const nb::list& output_bytes)
      : steps_(ceil_div(elements, kElementsPerIteration)),
        inputs_(buffers(input_bytes)),
        outputs_(buffers(output_bytes)) {}

  Roofline(const Roofline&) = delete;
  Roofline& operator=(const Roofline&) = delete;

  void run(int threads, bool stream, bool prefetch, std::int64_t repeats) const {
    const OpenMpExecutor executor(threads);
    run_tasks({.executor = &executor}, threads, [&](int task) {
      for (std::int64_t repeat = 0; repeat < repeats; ++repeat) {
        cpu::move_bytes(inputs_, outputs_, steps_ * task / threads, steps_ * (task + 1) / threads,
                        {stream, prefetch});
      }
    });
  }

 private:
  static constexpr std::int64_t kElementsPerIteration = 2 * kCacheLine;

  std::vector<cpu::Traffic> buffers(const nb::list& sizes) {
    std::vector<cpu::Traffic> traffic;
    for (const nb::handle size : sizes) {
      const auto lines = nb::cast<std::int64_t>(size) * kElementsPerIteration / kCacheLine;
      const std::int64_t bytes = steps_ * lines * kCacheLine;
      std::byte* data = owned_.emplace_back(allocate("roofline", bytes)).get();
      std::fill_n(data, bytes, std::byte{1});
      traffic.push_back({data, lines});
    }
    return traffic;
  }

  std::int64_t steps_;
  std::vector<Buffer> owned_;
  std::vector<cpu::Traffic> inputs_;
  std::vector<cpu::Traffic> outputs_;
};

void spend_multiply_adds(int threads, std::int64_t count, bool int8) {
  const OpenMpExecutor executor(threads);
  const FloatMode mode;
  run_tasks({.executor = &executor}, threads,
            [&](int /*task*/) { cpu::spend_multiply_adds(count / threads, int8); });
}

}  // namespace

void bind_roofline(nb::module_& module) {
  nb::class_<Roofline>(module, "Roofline")
      .def(nb::init<std::int64_t, nb::list, nb::list>())
      .def("run", &Roofline::run);
  module.def("spend_multiply_adds", spend_multiply_adds);
}

}  // namespace onepass::python
