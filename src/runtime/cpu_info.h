#pragma once

// What the processor offers: features and cache sizes.

#include <cstdint>

namespace onepass {

/// Features of a processor that its operating system supports too, one bit each.
using Features = std::uint32_t;

namespace feature {
inline constexpr Features kSse2 = 1U << 0U;
inline constexpr Features kAvx2 = 1U << 1U;    ///< with FMA, F16C, BMI1 and BMI2
inline constexpr Features kAvx512 = 1U << 2U;  ///< F, CD, VL, DQ and BW
inline constexpr Features kAvxVnni = 1U << 3U;
inline constexpr Features kAvx512Vnni = 1U << 4U;
inline constexpr Features kAvx512Bf16 = 1U << 5U;
inline constexpr Features kAmxInt8 = 1U << 6U;
inline constexpr Features kNeon = 1U << 7U;
inline constexpr Features kNeonDot = 1U << 8U;
inline constexpr Features kSve = 1U << 9U;  ///< of 128, 256 or 512 bits
inline constexpr Features kI8mm = 1U << 10U;
}  // namespace feature

Features cpu_features();

/// Asks Linux, once, to let this process use AMX's registers, and returns whether it may.
bool may_use_amx();

struct CacheSizes {
  std::int64_t l1;  ///< bytes of data cache, for one core
  std::int64_t l2;
  std::int64_t l3;  ///< shared
};

const CacheSizes& cache_sizes();

/// Makes later calls plan for another processor. No call may be running.
void assume_cache_sizes(const CacheSizes& sizes);

}  // namespace onepass
