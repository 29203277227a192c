#pragma once

// Chooses which copy of a kernel a call runs. Include it before any Highway header.

#include <array>
#include <cstddef>

#include "runtime/compiled_targets.h"
#include "runtime/instruction_set.h"

namespace onepass::cpu {

/// The entry for the active vectors. Entries are in the order of Vectors.
template <class Function, Function*... kEntries>
Function* choose() {
  static constexpr std::array<Function*, sizeof...(kEntries)> kTable{kEntries...};
  return kTable[static_cast<std::size_t>(active_instruction_set().vectors)];
}

}  // namespace onepass::cpu

/// The copy of a function that this call should run.
#define ONEPASS_DISPATCH(function)                                                           \
  ::onepass::cpu::choose<decltype(HWY_STATIC_DISPATCH(function)), HWY_CHOOSE_SSE2(function), \
                         HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function),               \
                         HWY_CHOOSE_NEON_WITHOUT_AES(function), HWY_CHOOSE_SVE(function)>()
