#include "host/local_group_norm.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/checker.h"
#include "host/operators.h"
#include "host/storage.h"

namespace onepass::ascend {
namespace {

constexpr Checker kCheck("ascend::local_group_norm");
constexpr std::int64_t kAlignment = 32;

/// Checks the call, and returns its tiling with slices of one block.
kernel::LocalGroupNormTiling least_tiling(const LocalGroupNorm& call) {
  const Shape& shape = call.shape;
  if (call.dtype != DType::kFloat32 && (call.dtype != DType::kFloat16 || call.reuse_source)) {
    kCheck.bad_type("dtype must be float32, or float16 without reuse_source, got ", call.dtype);
  }
  kCheck.fits("x", shape);
  kCheck.epsilon(call.epsilon);
  if (shape.rank() < 2 || shape.elements() < 1) {
    kCheck.bad_value("shape must be [N, C, *] and not empty, got ", shape);
  }
  if (call.num_groups < 1 || shape[1] % call.num_groups != 0) {
    kCheck.bad_value("num_groups must divide the ", shape[1], " channels, got ", call.num_groups);
  }
  const std::int64_t rows = shape[0] * shape[1];
  const std::int64_t pixels = shape.elements() / rows;
  const std::int64_t unit = kAlignment / size_of(call.dtype);
  const std::int64_t pitch = call.pitch != 0 ? call.pitch : round_up(pixels, unit);
  if (pitch < pixels || pitch % unit != 0) {
    kCheck.bad_value("pitch must be a multiple of ", unit, " from ", pixels, " up, got ", pitch);
  }
  if (pitch > Device{}.ub_bytes / size_of(call.dtype) / rows) {
    kCheck.bad_value("x must fit UB, got shape ", shape);
  }
  kernel::Grid grid{};
  grid.rows = rows;
  grid.width = static_cast<std::int32_t>(pixels);
  grid.padded_width = static_cast<std::int32_t>(round_up(pixels, kAlignment / kernel::kFloatBytes));
  grid.band_rows = static_cast<std::int32_t>(shape[1] / call.num_groups);
  grid.tile_rows = 1;
  grid.pitch = std::min(grid.padded_width, kernel::kBlock);
  return {grid, epsilon_of(call.epsilon), static_cast<std::int32_t>(shape[1]),
          static_cast<std::int32_t>(pitch), grid.pitch};
}

/// A source that is reused needs no float32 copy of a slice.
std::int64_t bytes_for(const LocalGroupNorm& call, const kernel::LocalGroupNormTiling& tiling,
                       std::int64_t slice) {
  return kernel::kFloatBytes *
         (kernel::kReducerFloats + tiling.spare + (call.reuse_source ? 0 : slice));
}

}  // namespace

TemporaryBytes local_group_norm_temporary_bytes(const LocalGroupNorm& call) {
  const kernel::LocalGroupNormTiling tiling = least_tiling(call);
  return {bytes_for(call, tiling, tiling.grid.pitch),
          bytes_for(call, tiling, tiling.grid.padded_width)};
}

kernel::LocalGroupNormTiling local_group_norm_tiling(const LocalGroupNorm& call,
                                                     std::int64_t temporary_bytes) {
  kernel::LocalGroupNormTiling tiling = least_tiling(call);
  kernel::Grid& grid = tiling.grid;
  if (const std::int64_t least = bytes_for(call, tiling, grid.pitch); temporary_bytes < least) {
    kCheck.bad_value("the temporary buffer must have at least ", least, " bytes, got ",
                     temporary_bytes);
  }
  while (grid.pitch < grid.padded_width) {
    const std::int32_t wider = std::min(grid.pitch + kernel::kBlock, grid.padded_width);
    if (bytes_for(call, tiling, wider) > temporary_bytes) break;
    grid.pitch = wider;
  }
  return tiling;
}

}  // namespace onepass::ascend
