#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "support/array.h"

namespace onepass::testing {

enum class Layout : std::uint8_t {
  kAtEnd,         ///< dense, and its last byte is followed by a guard page
  kAtStart,       ///< dense, and its first byte follows a guard page
  kMisaligned,    ///< dense, from an odd address
  kPadded,        ///< gaps after each row and each outer index
  kSpread,        ///< every other element
  kReversed,      ///< all strides negative
  kTransposed,    ///< column-major
  kChannelsLast,  ///< axis 1 innermost
};

/// A copy of an array between two pages that fault when touched.
class Guarded {
 public:
  Guarded(const Array& array, Layout layout);
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded();

  const Tensor& view() const { return view_; }
  /// Copies the elements out, and fails the test if any byte around them has changed.
  Array read() const;

 private:
  template <class Visit>
  void for_each_element(const Visit& visit) const;

  std::byte* usable_ = nullptr;
  std::size_t size_ = 0;
  Tensor view_;
};

}  // namespace onepass::testing
