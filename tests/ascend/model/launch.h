#pragma once

// A launch: the cores that run one kernel, and the flags through which they meet.

#include <cstdint>
#include <functional>

#include "pipes.h"

namespace onepass::model {

/// Which of a graph's kernels a launch runs.
inline int tiling_key = 0;

/// Runs a kernel on each of `count` vector cores.
void launch(std::int64_t count, const std::function<void()>& kernel);
/// Runs it on `count` AI cores together. Each is one Cube core and two vector cores.
void launch_mixed(std::int64_t count, const std::function<void()>& kernel);

/// Who meets at a cross-core flag.
enum class Meeting : std::uint8_t {
  kAllOfAKind = 0,     ///< all vector cores, or all Cube cores
  kCubeAndVector = 2,  ///< a Cube core waits for both its vector cores, or each of them for it
};

/// Raises a flag once `pipe` has finished what it has been given.
void set_cross_core_flag(Meeting meeting, Pipe pipe, int id);
/// Stops the running core's scalar unit until the flag is up, and lets the other cores run.
void wait_cross_core_flag(int id);

/// What the cores of the last launch issued, all together.
struct Counts {
  std::int64_t vector_instructions = 0;
  std::int64_t copies = 0;        ///< between global memory and a core
  std::int64_t scalar_waits = 0;  ///< for the vector unit
  std::int64_t products = 0;      ///< Mmad
  /// The products that a Cube core was free to start while its vector cores were computing.
  std::int64_t overlapped_products = 0;
};

Counts last_counts();

}  // namespace onepass::model
