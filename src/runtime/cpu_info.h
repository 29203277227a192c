#pragma once

// What the processor offers: instruction sets and cache sizes.

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

namespace onepass {

/// The instruction sets that kernels are compiled for. Within an architecture, later is better.
enum class Target : std::uint8_t {
  kSse2,
  kAvx2,
  kAvx512,
  kAvx512Vnni,
  kNeon,
  kNeonDot,
  kSve,
};

std::string_view name_of(Target target);

/// The targets that this build holds and this processor runs, the best last.
const std::vector<Target>& supported_targets();

/// The best supported target, capped by ONEPASS_TARGET. Throws Error if that names no target.
Target active_target();

/// Caps the target of later calls as ONEPASS_TARGET does; an empty name lifts the cap.
void cap_target(std::string_view name);

/// Whether kernels may round to bfloat16 in one instruction. It follows the active target.
inline std::atomic<bool> rounds_to_bfloat16 = false;

struct CacheSizes {
  std::int64_t l1;  ///< bytes of data cache, for one core
  std::int64_t l2;
  std::int64_t l3;  ///< shared
};

const CacheSizes& cache_sizes();

/// Makes later calls plan for another processor. No call may be running.
void assume_cache_sizes(const CacheSizes& sizes);

}  // namespace onepass
