#include "runtime/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/message.h"

namespace onepass {
namespace {

constexpr std::size_t kHugePage = 2 << 20;
/// Smaller blocks would lose too much in being rounded to pages.
constexpr std::int64_t kLeastMapped = 128 << 10;
constexpr std::size_t kLeastReserved = 16 * kHugePage;

/// Addresses that are handed out in order. Each block is unmapped on its own.
class Reserve {
 public:
  /// Empty if the system refuses.
  Buffer take(std::int64_t bytes) {
    const auto size = static_cast<std::size_t>(bytes);
    if (!rest_ || rest_.get_deleter().mapped <= size) {
      const std::size_t all = size + kLeastReserved;
      void* data = mmap(nullptr, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data == MAP_FAILED) return {};
      prefer_huge_pages(data, static_cast<std::int64_t>(all));
      rest_ = Buffer(static_cast<std::byte*>(data), {all});
    }
    const std::size_t left = rest_.get_deleter().mapped - size;
    std::byte* const block = rest_.release();
    rest_ = Buffer(block + size, {left});
    return {block, {size}};
  }

 private:
  Buffer rest_;
};

}  // namespace

void FreeBytes::operator()(std::byte* bytes) const {
  if (mapped == 0) return std::free(bytes);
  munmap(bytes, mapped);
}

Buffer allocate(std::string_view op, std::int64_t bytes) {
  const std::int64_t size = round_up(std::max<std::int64_t>(bytes, 1), kCacheLine);
  void* data = std::aligned_alloc(kCacheLine, static_cast<std::size_t>(size));
  if (data == nullptr) fail(Error::Kind::kMemory, op, ": cannot allocate ", bytes, " bytes");
  prefer_huge_pages(data, size);
  return Buffer(static_cast<std::byte*>(data));
}

Buffer allocate_lasting(std::string_view op, std::int64_t bytes) {
  // One for each thread needs no lock, which a fork could leave held.
  thread_local Reserve reserve;
  Buffer block =
      bytes < kLeastMapped ? Buffer() : reserve.take(round_up(bytes, sysconf(_SC_PAGESIZE)));
  return block ? std::move(block) : allocate(op, bytes);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::int64_t bytes) {
#ifdef MADV_HUGEPAGE
  auto size = static_cast<std::size_t>(bytes);
  if (size < 2 * kHugePage || std::align(kHugePage, kHugePage, data, size) == nullptr) return;
  madvise(data, size / kHugePage * kHugePage, MADV_HUGEPAGE);  // a hint: failure is harmless
#endif
}

}  // namespace onepass
