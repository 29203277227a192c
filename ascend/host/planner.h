#pragma once

// Chooses a tiling whose buffers fit UB.

#include <cstdint>

#include "base/checker.h"
#include "host/operators.h"
#include "kernels/tiling.h"

namespace onepass::ascend {

/// What a kernel keeps in UB beside its first input's float32 values, its output queue and its
/// vectors, which the planner knows of. All are in bytes, and a queue counts twice.
struct Footprint {
  int per_element = 0;  ///< of a tile
  int per_column = 0;   ///< of a tile
  int per_spilled = 0;  ///< for each column of a tile, under slice_d only
  int per_channel = 0;  ///< of a group that stays in UB
  int vectors = 0;      ///< this and the rest are as in kernel::Grid
  int vector_bytes = 0;
  int output_bytes = 0;
  /// If not 0, the kernel can take a whole row with one queue for all inputs, of which this is the
  /// widest element but for the vectors'.
  int shared_input_bytes = 0;
};

struct Schedule {
  kernel::Grid grid{};
  int cores = 0;
};

class Planner {
 public:
  Planner(const Checker& check, const Device& device, const Footprint& footprint);

  /// For a norm of each row.
  Schedule rows(std::int64_t count, std::int64_t width) const;
  /// For a norm of each group of channels.
  Schedule groups(std::int64_t count, std::int64_t channels, std::int64_t pixels) const;
  /// For a kernel that visits each element once.
  Schedule elements(std::int64_t count, std::int64_t width) const;

 private:
  kernel::Grid grid_of(std::int64_t count, std::int64_t width, std::int64_t reduced) const;
  int cores_for(std::int64_t units) const;
  bool fits(const kernel::Grid& grid) const;
  bool fit_rows(kernel::Grid& grid, std::int64_t most) const;
  bool fit_shared(kernel::Grid& grid) const;
  bool fit_slices(kernel::Grid& grid) const;
  [[noreturn]] void refuse_ub() const;

  const Checker& check_;
  const Device& device_;
  Footprint footprint_;
};

}  // namespace onepass::ascend
