#include "host/planner.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace onepass::ascend {

using kernel::Grid;

Planner::Planner(const Checker& check, const Device& device, const Footprint& footprint)
    : check_(check), device_(device), footprint_(footprint) {}

Schedule Planner::rows(std::int64_t count, std::int64_t width) const {
  if (count == 0) return {};
  Schedule schedule{grid_of(count, width, width), cores_for(count)};
  Grid& grid = schedule.grid;
  grid.key = kernel::kNormal;
  grid.resident = 1;
  // Two rows must fit whatever the batch, so that the tiling follows from the width.
  if (fit_rows(grid, 2) && grid.tile_rows == 2) {
    fit_rows(grid, ceil_div(count, schedule.cores));
    return schedule;
  }
  grid.key = kernel::kSingleRow;
  grid.band_rows = 1;
  if (fit_rows(grid, 1) || fit_shared(grid) || fit_slices(grid)) return schedule;
  grid.resident = 0;
  if (fit_slices(grid)) return schedule;
  grid.key = kernel::kSliceD;
  if (!fit_slices(grid)) refuse_ub();
  return schedule;
}

Schedule Planner::groups(std::int64_t count, std::int64_t channels, std::int64_t pixels) const {
  if (count == 0) return {};
  Schedule schedule{grid_of(count * channels, pixels, channels * pixels), cores_for(count)};
  Grid& grid = schedule.grid;
  grid.band_rows = static_cast<std::int32_t>(channels);
  grid.resident = 1;
  for (const kernel::Key key : {kernel::kSingleRow, kernel::kSliceD}) {
    grid.key = key;
    if (fit_rows(grid, channels) || fit_slices(grid)) return schedule;
  }
  refuse_ub();
}

Schedule Planner::elements(std::int64_t count, std::int64_t width) const {
  if (count == 0 || width == 0) return {};
  Schedule schedule{grid_of(count, width, width), cores_for(count)};
  Grid& grid = schedule.grid;
  grid.key = kernel::kNormal;
  grid.resident = 1;
  if (fit_rows(grid, count / schedule.cores)) return schedule;
  grid.key = kernel::kSliceD;
  grid.band_rows = 1;
  if (!fit_slices(grid)) refuse_ub();
  return schedule;
}

/// `reduced` is the length of a row or group.
Grid Planner::grid_of(std::int64_t count, std::int64_t width, std::int64_t reduced) const {
  if (reduced < 1 || reduced > kernel::kMaxWidth) {
    check_.bad_value("a row or group must have 1 to 2^30 elements, got ", reduced);
  }
  Grid grid{};
  grid.rows = count;
  grid.width = static_cast<std::int32_t>(width);
  grid.padded_width = static_cast<std::int32_t>(round_up(width, kernel::kLanes));
  grid.vectors = footprint_.vectors;
  grid.vector_bytes = footprint_.vector_bytes;
  grid.output_bytes = footprint_.output_bytes;
  return grid;
}

/// The fewest that finish as soon as all would, since each reads the parameters.
int Planner::cores_for(std::int64_t units) const {
  return static_cast<int>(ceil_div(units, ceil_div(units, device_.cores)));
}

bool Planner::fits(const Grid& grid) const {
  const std::int64_t pitch = grid.pitch;
  const std::int64_t padded = grid.padded_width;
  const std::int64_t tile = grid.tile_rows * pitch;
  const bool sliced = grid.key == kernel::kSliceD;
  const std::int64_t floats = (sliced ? tile : grid.band_rows * padded) +
                              (grid.resident != 0 ? grid.vectors * padded : pitch);
  const std::int64_t bytes =
      kernel::kFloatBytes * floats + tile * (footprint_.per_element + 2 * grid.output_bytes) +
      pitch *
          (footprint_.per_column + 2 * grid.vector_bytes + (sliced ? footprint_.per_spilled : 0));
  const std::int64_t channels = sliced ? 0 : round_up(grid.band_rows, 8) * footprint_.per_channel;
  return bytes + channels + kernel::kSmallBytes <= device_.ub_bytes;
}

/// Makes a tile as many whole rows as fit, up to `most`. Returns whether one does.
bool Planner::fit_rows(Grid& grid, std::int64_t most) const {
  if (grid.padded_width > kernel::kMaxTileColumns) return false;
  grid.pitch = grid.padded_width;
  grid.tile_rows = static_cast<std::int32_t>(std::min<std::int64_t>(most, kernel::kMaxTileRows));
  for (; grid.tile_rows > 0; --grid.tile_rows) {
    if (grid.key == kernel::kNormal) grid.band_rows = grid.tile_rows;
    if (fits(grid)) return true;
  }
  return false;
}

/// Makes a tile one whole row, by giving up resident vectors and the second output buffer. Returns
/// whether it then fits.
bool Planner::fit_shared(Grid& grid) const {
  const int widest = std::max(footprint_.shared_input_bytes, grid.vector_bytes);
  const std::int64_t per_column = 3 * kernel::kFloatBytes + 2 * widest + grid.output_bytes;
  if (footprint_.shared_input_bytes == 0 || grid.padded_width > kernel::kMaxWholeRow ||
      grid.padded_width * per_column + kernel::kSmallBytes > device_.ub_bytes) {
    return false;
  }
  grid.tile_rows = 1;
  grid.pitch = grid.padded_width;
  grid.resident = 0;
  grid.vector_bytes = widest;
  return true;
}

/// Makes a tile as many blocks of one row as fit. Returns whether one does.
bool Planner::fit_slices(Grid& grid) const {
  grid.tile_rows = 1;
  for (int columns = kernel::kMaxTileColumns; columns > 0; columns -= kernel::kBlock) {
    grid.pitch = std::min(columns, grid.padded_width);
    if (fits(grid)) return true;
  }
  return false;
}

void Planner::refuse_ub() const {
  check_.bad_value("ub_bytes must hold the buffers of one tile, got ", device_.ub_bytes);
}

}  // namespace onepass::ascend
