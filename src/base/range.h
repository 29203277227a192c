#pragma once

#include <algorithm>
#include <cstdint>

namespace onepass {

/// Indices that follow each other.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  std::int64_t end() const { return first + count; }
};

inline Range common_part(Range a, Range b) {
  const std::int64_t first = std::max(a.first, b.first);
  return {first, std::max<std::int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

}  // namespace onepass
