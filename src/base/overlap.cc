#include "base/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "base/arithmetic.h"

namespace onepass {
namespace {

/// The sums stride * i for i in [0, limit].
struct Term {
  std::int64_t stride;
  std::int64_t limit;
};

/// A set of byte offsets: all sums of one value from each term. Terms are kept by falling stride.
class Offsets {
 public:
  void add(std::int64_t stride, std::int64_t limit) {
    if (limit <= 0 || stride == 0) return;
    reach_ += stride * limit;
    Term* const end = terms_.data() + count_;
    Term* place =
        std::find_if(terms_.data(), end, [&](Term term) { return term.stride <= stride; });
    if (place != end && place->stride == stride) {
      place->limit += limit;
    } else {
      std::move_backward(place, end, end + 1);
      *place = {stride, limit};
      ++count_;
    }
  }

  /// Adds the bytes of a view, counted from its lowest address.
  void add(const ConstTensor& tensor) {
    const int size = size_of(tensor.dtype);
    add(1, size - 1);
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      if (tensor.shape[axis] > 1) add(std::abs(tensor.stride(axis)) * size, tensor.shape[axis] - 1);
    }
  }

  bool may_contain(std::int64_t offset) const {
    int budget = 100000;
    return search(0, offset, reach_, budget);
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion): one level for each term
  bool search(std::size_t index, std::int64_t offset, std::int64_t reach, int& budget) const {
    if (index == count_) return offset == 0;
    const auto [stride, limit] = terms_[index];
    const std::int64_t rest = reach - stride * limit;
    const std::int64_t last = std::min(limit, offset / stride);
    for (std::int64_t i = ceil_div(std::max<std::int64_t>(offset - rest, 0), stride); i <= last;
         ++i) {
      --budget;
      if (budget < 0 || search(index + 1, offset - i * stride, rest, budget)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 2> terms_{};
  std::size_t count_ = 0;
  std::int64_t reach_ = 0;
};

/// The addresses of a view's lowest and highest bytes; low > high when it is empty.
struct Extent {
  std::uintptr_t low;
  std::uintptr_t high;
};

Extent extent_of(const ConstTensor& tensor) {
  const int size = size_of(tensor.dtype);
  const auto first = reinterpret_cast<std::uintptr_t>(tensor.data);
  Extent extent{first, first + static_cast<std::uintptr_t>(size) - 1};
  if (std::ranges::count(tensor.shape, 0) > 0) return {UINTPTR_MAX, 0};
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const std::int64_t span = tensor.stride(axis) * (tensor.shape[axis] - 1) * size;
    (span < 0 ? extent.low : extent.high) += static_cast<std::uintptr_t>(span);
  }
  return extent;
}

}  // namespace

bool same_view(const ConstTensor& a, const ConstTensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.shape.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

bool overlap(const ConstTensor& a, const ConstTensor& b) {
  const Extent first = extent_of(a);
  const Extent second = extent_of(b);
  if (first.high < second.low || second.high < first.low) return false;
  // a.low + i == b.high - j for an offset i of a and j of b, as b's offsets are symmetric.
  Offsets offsets;
  offsets.add(a);
  offsets.add(b);
  return offsets.may_contain(static_cast<std::int64_t>(second.high - first.low));
}

bool overlaps_itself(const ConstTensor& tensor) {
  if (std::ranges::count(tensor.shape, 0) > 0) return false;
  // Each axis must pass over everything that the axes with smaller strides can reach.
  const int rank = tensor.shape.rank();
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = std::abs(tensor.stride(axis));
    std::int64_t reach = 0;
    for (int other = 0; other < rank; ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const std::int64_t other_stride = std::abs(tensor.stride(other));
      if (other_stride <= stride) reach += other_stride * (tensor.shape[other] - 1);
    }
    if (stride <= reach) return true;
  }
  return false;
}

}  // namespace onepass
