#include "runtime/buffer.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/message.h"

namespace onepass {

Buffer allocate(std::string_view op, std::int64_t bytes) {
  const std::int64_t size = round_up(std::max<std::int64_t>(bytes, 1), kCacheLine);
  void* data = std::aligned_alloc(kCacheLine, static_cast<std::size_t>(size));
  if (data == nullptr) fail(Error::Kind::kMemory, op, ": cannot allocate ", bytes, " bytes");
  prefer_huge_pages(data, size);
  return Buffer(static_cast<std::byte*>(data));
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  auto size = static_cast<std::size_t>(bytes);
  if (size < 2 * kHugePage || std::align(kHugePage, kHugePage, data, size) == nullptr) return;
  madvise(data, size / kHugePage * kHugePage, MADV_HUGEPAGE);  // a hint: failure is harmless
#endif
}

}  // namespace onepass
