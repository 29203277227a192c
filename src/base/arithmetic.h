#pragma once

#include <cstdint>

namespace onepass {

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

inline constexpr std::int64_t kCacheLine = 64;

/// An odd number of cache lines, so that rows this far apart do not compete for cache sets.
constexpr std::int64_t odd_lines(std::int64_t bytes) {
  return (ceil_div(bytes, kCacheLine) | 1) * kCacheLine;
}

}  // namespace onepass
