#pragma once

// Chooses which Highway targets a kernel file is compiled for, and which of them a call runs.
// Include it before any Highway header. A file that uses int8 dot products first defines
// ONEPASS_WITH_DOT_TARGETS; the others run the next best target's code on such processors.

#include <array>
#include <cstddef>

#include "runtime/cpu_info.h"

#define HWY_HEADER_ONLY
#define HWY_DISABLE_PCLMUL_AES

#ifdef ONEPASS_WITH_DOT_TARGETS
#define ONEPASS_DOT_TARGETS (HWY_AVX3_DL | HWY_NEON_BF16)
#else
#define ONEPASS_DOT_TARGETS 0
#endif

// A build may narrow the list. The compiler's own baseline always stays.
#ifndef ONEPASS_TARGETS
#define ONEPASS_TARGETS (HWY_AVX2 | HWY_AVX3 | HWY_AVX3_DL | HWY_NEON_BF16 | HWY_SVE)
#endif

#if defined(__x86_64__)
#define HWY_BASELINE_TARGETS HWY_SSE2
#elif defined(__aarch64__)
#define HWY_BASELINE_TARGETS HWY_NEON_WITHOUT_AES
#else
#error "onepass has kernels for x86-64 and AArch64 only"
#endif

#define HWY_DISABLED_TARGETS \
  (~(HWY_BASELINE_TARGETS |  \
     ((ONEPASS_TARGETS) & (HWY_AVX2 | HWY_AVX3 | HWY_SVE | ONEPASS_DOT_TARGETS))))

namespace onepass::cpu {

/// Whether this build holds kernels for the target.
bool is_compiled(Target target);

/// The entry for the active target, or for the best one below it. Entries are in Target's order.
template <class Function, Function*... kEntries>
Function* choose() {
  static constexpr std::array<Function*, sizeof...(kEntries)> kTable{kEntries...};
  auto index = static_cast<std::size_t>(active_target());
  while (kTable[index] == nullptr) --index;
  return kTable[index];
}

}  // namespace onepass::cpu

/// The version of a per-target function that this call should run.
#define ONEPASS_DISPATCH(function)                                                            \
  ::onepass::cpu::choose<decltype(HWY_STATIC_DISPATCH(function)), HWY_CHOOSE_SSE2(function),  \
                         HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function),                \
                         HWY_CHOOSE_AVX3_DL(function), HWY_CHOOSE_NEON_WITHOUT_AES(function), \
                         HWY_CHOOSE_NEON_BF16(function), HWY_CHOOSE_SVE(function)>()
