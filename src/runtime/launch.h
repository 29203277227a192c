#pragma once

#include <cstddef>
#include <cstdint>

#include "base/checker.h"
#include "base/function_ref.h"
#include "onepass/context.h"

namespace onepass {

/// The last step of every operator. Reports the plan if that is all the caller wants; else calls
/// run(scratch) with plan.scratch_bytes from scratch_size(), and logs the call if ONEPASS_VERBOSE
/// is set. `input` is the tensor that the log names.
void launch(const Checker& check, const TensorType& input, Plan plan, const Context& context,
            FunctionRef<std::byte*> run);

/// The scratch to plan for `bytes` that start on a cache line, wherever the buffer itself starts.
std::size_t scratch_size(std::int64_t bytes);

}  // namespace onepass
