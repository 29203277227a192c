#pragma once

#include "arguments.h"

namespace onepass::fuzzing {

/// A program of a few steps, and its tensors.
Call program_call(Arguments& a);

}  // namespace onepass::fuzzing
