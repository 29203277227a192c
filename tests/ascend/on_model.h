#pragma once

#include <vector>

#include "calls.h"
#include "core.h"

namespace onepass::testing {

/// Runs on a model with just the UB that the call was planned for.
inline std::vector<Array> run_on_model(Staged& staged) {
  model::Core::chip = staged.device.chip;
  model::Core::ub_bytes = staged.device.ub_bytes;
  model::Core::l1_bytes = staged.device.l1_bytes;
  return staged.run();
}

inline std::vector<Array> run_on_model(const Call& call, const ascend::Device& device = {}) {
  Staged staged(call, device);
  return run_on_model(staged);
}

}  // namespace onepass::testing
