#pragma once

// The instruction sets that kernels use, and which of them a processor gets.

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/cpu_info.h"

namespace onepass {

/// Every kernel is compiled once for each of these.
enum class Vectors : std::uint8_t { kSse2, kAvx2, kAvx512, kNeon, kSve };

/// What the int8 product multiplies with.
enum class Int8Unit : std::uint8_t { kPlain, kDotProduct, kAmx, kI8mm };

struct InstructionSet {
  std::string_view name;  ///< as in ONEPASS_TARGET
  Features needs;
  Vectors vectors;
  Int8Unit int8;
};

/// The sets that run on these features, the best last, and none that ranks above `cap` unless that
/// is empty. Throws Error if `cap` names no set of this architecture.
std::vector<const InstructionSet*> instruction_sets_for(Features features,
                                                        std::string_view cap = {});

/// Those that this build holds and this processor runs. AMX counts if ONEPASS_TARGET names it.
std::vector<const InstructionSet*> supported_instruction_sets();

/// The best of them, capped by ONEPASS_TARGET. Throws Error if that names no set.
const InstructionSet& active_instruction_set();

/// Caps the set of later calls as ONEPASS_TARGET does; an empty name lifts the cap.
void cap_instruction_set(std::string_view name);

/// Whether kernels may round to bfloat16 in one instruction. It follows the active set.
inline std::atomic<bool> rounds_to_bfloat16 = false;

}  // namespace onepass
