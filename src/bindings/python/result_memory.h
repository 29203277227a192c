#pragma once

// Memory for results. A fresh block of many megabytes costs more in page faults than an operator
// takes to fill it, and the C library gives such blocks back at once, so a few are kept.

#include <cstdint>

namespace onepass::python {

/// Smaller blocks are never kept.
inline constexpr std::int64_t kLeastKeptBytes = std::int64_t{4} << 20;

/// Like malloc: null if there is not that much. Any thread may free it.
void* allocate_result(std::int64_t bytes);
void free_result(void* memory) noexcept;

/// Frees what is kept, and returns how many bytes that was.
std::int64_t release_kept_results();

}  // namespace onepass::python
