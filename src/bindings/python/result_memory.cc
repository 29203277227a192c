#include "bindings/python/result_memory.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

#include "runtime/buffer.h"

namespace onepass::python {
namespace {

constexpr std::int64_t kMostKeptBytes = std::int64_t{256} << 20;

struct alignas(std::max_align_t) Header {
  std::int64_t bytes;
};

// Without a lock, which a fork could leave held.
std::array<std::atomic<Header*>, 4> slots;
std::atomic<std::int64_t> kept_bytes;

Header* take(std::atomic<Header*>& slot) {
  Header* const block = slot.exchange(nullptr);
  if (block != nullptr) kept_bytes -= block->bytes;
  return block;
}

void keep_or_free(Header* block) {
  const std::int64_t bytes = block->bytes;
  if (kept_bytes.fetch_add(bytes) + bytes <= kMostKeptBytes) {
    for (auto& slot : slots) {
      Header* empty = nullptr;
      if (slot.compare_exchange_strong(empty, block)) return;
    }
  }
  kept_bytes -= bytes;
  std::free(block);
}

}  // namespace

void* allocate_result(std::int64_t bytes) {
  if (bytes >= kLeastKeptBytes) {
    for (auto& slot : slots) {
      Header* const block = take(slot);
      if (block == nullptr) continue;
      if (block->bytes >= bytes && block->bytes <= bytes + bytes / 4) return block + 1;
      keep_or_free(block);
    }
    // Blocks of other sizes would only add to the peak.
    release_kept_results();
  }
  void* const memory = std::malloc(sizeof(Header) + static_cast<std::size_t>(bytes));
  if (memory == nullptr) return nullptr;
  prefer_huge_pages(memory, bytes);
  return new (memory) Header{bytes} + 1;
}

void free_result(void* memory) noexcept {
  Header* const block = static_cast<Header*>(memory) - 1;
  block->bytes >= kLeastKeptBytes ? keep_or_free(block) : std::free(block);
}

std::int64_t release_kept_results() {
  std::int64_t released = 0;
  for (auto& slot : slots) {
    Header* const block = take(slot);
    released += block == nullptr ? 0 : block->bytes;
    std::free(block);
  }
  return released;
}

}  // namespace onepass::python
