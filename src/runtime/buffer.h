#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <string_view>

#include "base/arithmetic.h"
#include "base/message.h"

namespace onepass {

struct FreeBytes {
  void operator()(std::byte* bytes) const;

  std::size_t mapped = 0;  ///< bytes, if the memory is a mapping and not from the heap
};

/// Owned, uninitialized memory that starts on a cache line.
using Buffer = std::unique_ptr<std::byte, FreeBytes>;

/// Hands out consecutive pieces of scratch, each on a cache line. Without a base it only counts.
class Arena {
 public:
  explicit Arena(std::byte* base = nullptr) : base_(base) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::int64_t offset = used_;
    used_ += round_up(count * static_cast<std::int64_t>(sizeof(T)), kCacheLine);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  std::int64_t used() const { return used_; }

 private:
  std::byte* base_;
  std::int64_t used_ = 0;
};

/// Throws Error, naming `op`, when there is not that much memory.
Buffer allocate(std::string_view op, std::int64_t bytes);

/// The same for memory that is kept, and swept again and again. Such blocks share huge pages with
/// their neighbours, which spares a walk of the page tables for every 4 KiB.
Buffer allocate_lasting(std::string_view op, std::int64_t bytes);

/// std::make_shared, which fails as allocate does.
template <class T, class... Args>
std::shared_ptr<const T> share(std::string_view op, const Args&... args) {
  try {
    return std::make_shared<const T>(args...);
  } catch (const std::bad_alloc&) {
    fail(Error::Kind::kMemory, op, ": cannot allocate ", sizeof(T), " bytes");
  }
}

/// Asks the system to back a large, freshly allocated range with huge pages, which makes its first
/// use several times as fast. Does nothing for small ranges.
void prefer_huge_pages(void* data, std::int64_t bytes);

}  // namespace onepass
