#include "support/guarded.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <new>
#include <numeric>

namespace onepass::testing {
namespace {

/// As a float of any type it is NaN, so a gap that is read spoils the result.
constexpr std::byte kCanary{0xFF};

const auto kPage = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));

/// Guarded ranges that are free, by size. Mapping new ones would take half of the tests' time.
std::multimap<std::size_t, std::byte*>& spare_pages() {
  static std::multimap<std::size_t, std::byte*> spare;
  return spare;
}

std::byte* take_pages(std::size_t size) {
  if (auto node = spare_pages().extract(size)) return node.mapped();
  void* pages = mmap(nullptr, size + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  std::byte* usable = static_cast<std::byte*>(pages) + kPage;
  mprotect(usable, size, PROT_READ | PROT_WRITE);
  return usable;
}

void return_pages(std::byte* usable, std::size_t size) {
  if (size <= (2 << 20)) {
    spare_pages().emplace(size, usable);
  } else {
    munmap(usable - kPage, size + 2 * kPage);
  }
}

/// Sets the strides, all positive, and returns how many elements they span.
std::int64_t arrange(Tensor& view, Layout layout) {
  std::vector<int> inner_first(static_cast<std::size_t>(view.shape.rank()));
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (layout == Layout::kTransposed) std::ranges::reverse(inner_first);
  if (layout == Layout::kChannelsLast && inner_first.size() > 2) {
    std::rotate(inner_first.begin(), inner_first.end() - 2, inner_first.end() - 1);
  }
  std::int64_t stride = layout == Layout::kSpread ? 2 : 1;
  std::int64_t span = 1;
  for (const int axis : inner_first) {
    view.strides[static_cast<std::size_t>(axis)] = stride;
    span += stride * (view.shape[axis] - 1);
    stride =
        stride * std::max<std::int64_t>(view.shape[axis], 1) + (layout == Layout::kPadded ? 3 : 0);
  }
  return view.shape.elements() == 0 ? 0 : span;
}

}  // namespace

template <class Visit>
void Guarded::for_each_element(const Visit& visit) const {
  const std::int64_t size = size_of(view_.dtype);
  const std::int64_t count = view_.shape.elements();
  const int last = view_.shape.rank() - 1;
  const std::int64_t width = last < 0 ? 1 : view_.shape[last];
  const std::int64_t step = last < 0 ? 0 : view_.stride(last) * size;
  for (std::int64_t first = 0; first < count; first += width) {
    auto* row = static_cast<std::byte*>(view_.data);
    std::int64_t rest = first / width;
    for (int axis = last - 1; axis >= 0; --axis) {
      row += rest % view_.shape[axis] * view_.stride(axis) * size;
      rest /= view_.shape[axis];
    }
    // Contiguous rows go as one piece.
    const std::int64_t piece = step == size ? width : 1;
    for (std::int64_t i = 0; i < width; i += piece) {
      visit(row + i * step, static_cast<std::size_t>((first + i) * size),
            static_cast<std::size_t>(piece * size));
    }
  }
}

Guarded::Guarded(const Array& array, Layout layout) : view_(array.type()) {
  if (!array) return;
  const int element = size_of(array.dtype());
  const auto span = static_cast<std::size_t>(arrange(view_, layout) * element);
  size_ = (span / kPage + 1) * kPage;
  usable_ = take_pages(size_);
  std::memset(usable_, static_cast<int>(kCanary), size_);
  std::byte* first = usable_ + size_ - span;
  if (layout == Layout::kAtStart) first = usable_;
  if (layout == Layout::kMisaligned) first = usable_ + 1;
  if (layout == Layout::kReversed && span > 0) {
    first += span - static_cast<std::size_t>(element);
    for (std::int64_t& stride : view_.strides) stride = -stride;
  }
  view_.data = first;
  for_each_element([&](std::byte* place, std::size_t offset, std::size_t size) {
    std::memcpy(place, &array.bytes()[offset], size);
  });
}

Guarded::~Guarded() {
  if (usable_ != nullptr) return_pages(usable_, size_);
}

Array Guarded::read() const {
  if (!view_) return {};
  Array array(view_);
  std::vector<std::byte> rest(usable_, usable_ + size_);
  for_each_element([&](std::byte* place, std::size_t offset, std::size_t size) {
    std::memcpy(&array.bytes()[offset], place, size);
    std::memset(rest.data() + (place - usable_), static_cast<int>(kCanary), size);
  });
  // Equal to itself one byte on, and so to its first byte.
  EXPECT_TRUE(rest[0] == kCanary && std::memcmp(rest.data(), rest.data() + 1, size_ - 1) == 0)
      << "a byte outside the tensor was written";
  return array;
}

}  // namespace onepass::testing
