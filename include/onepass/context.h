#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "onepass/executor.h"
#include "onepass/export.h"

namespace onepass {

/// How a call is cut into pieces. Results have the same bits under every strategy.
enum class Strategy : std::uint8_t {
  kNormal,     ///< several short rows at a time
  kSingleRow,  ///< one row at a time
  kSliceD,     ///< slices of a row, with their partial results merged
  kSequences,  ///< a recurrent layer's directions and groups of sequences
  kSliceH,     ///< those, and slices of its hidden units
};

/// "normal", "single_row", "slice_d", "sequences" or "slice_h".
ONEPASS_API std::string_view name_of(Strategy strategy);

/// What a call would do.
struct Plan {
  Strategy strategy = Strategy::kNormal;
  int tasks = 1;  ///< 1 means that the call stays on its thread
  std::size_t scratch_bytes = 0;
  std::string_view target{};  ///< the instruction set, such as "avx2"
};

/// The resources of one call. Every operator takes it as its last, optional argument.
struct Context {
  /// Null means OpenMP with get_num_threads() threads.
  const Executor* executor = nullptr;
  /// At least Plan::scratch_bytes. Empty means a buffer that the calling thread keeps and reuses.
  std::span<std::byte> scratch{};
  /// If set, the call stores its plan here and does not run. Tensors then need no data.
  Plan* plan_only = nullptr;
};

}  // namespace onepass
