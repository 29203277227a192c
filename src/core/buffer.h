#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string_view>

namespace onepass {

struct FreeBytes {
  void operator()(std::byte* bytes) const { std::free(bytes); }
};

/// Owned, uninitialized memory that starts on a cache line.
using Buffer = std::unique_ptr<std::byte, FreeBytes>;

/// Throws Error, naming `op`, when there is not that much memory.
Buffer allocate(std::string_view op, std::int64_t bytes);

/// Asks the system to back a large, freshly allocated range with huge pages, which makes its first
/// use several times as fast. Does nothing for small ranges.
void prefer_huge_pages(void* data, std::int64_t bytes);

}  // namespace onepass
