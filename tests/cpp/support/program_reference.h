#pragma once

#include "support/programs.h"

namespace onepass::testing {

/// Holds each step's results to float64, from the values that the step itself was given. `values`
/// has every value of the program, as float32.
void check_steps(const ProgramCall& call, const std::vector<Array>& values);

}  // namespace onepass::testing
