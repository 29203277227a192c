#pragma once

// The host's side of kernel::group_norm, which other kernels call on tensors in UB.

#include <cstdint>

#include "kernels/tiling.h"
#include "onepass/tensor.h"

namespace onepass::ascend {

struct LocalGroupNorm {
  Shape shape;                    ///< [N, C, *]
  DType dtype = DType::kFloat32;  ///< or kFloat16
  std::int64_t num_groups = 1;
  bool reuse_source = false;
  double epsilon = 1e-5;
  /// From one channel to the next, in elements. 0 is a channel's size, rounded up to 32 bytes.
  std::int64_t pitch = 0;
};

struct TemporaryBytes {
  std::int64_t least;
  std::int64_t best;  ///< with which a channel takes the fewest instructions; more is not used
};

TemporaryBytes local_group_norm_temporary_bytes(const LocalGroupNorm& call);

/// The results have the same bits with any size of the temporary buffer.
kernel::LocalGroupNormTiling local_group_norm_tiling(const LocalGroupNorm& call,
                                                     std::int64_t temporary_bytes);

}  // namespace onepass::ascend
