#pragma once

// Reads the rows of a bias or a mask, which broadcasts to [B, H, queries, keys].

#include <cstddef>
#include <cstdint>

#include "base/range.h"
#include "base/strided.h"
#include "cpu/attention/mask_kernels.h"

namespace onepass {

/// Where a token is along the last two axes.
inline std::int64_t place_of(const ConstTensor& positions, std::int64_t start, std::int64_t token) {
  return positions ? integer_at(positions, start + token) : token;
}

/// The places of some keys. There is at least one.
struct Places {
  Places(const std::int64_t* all, std::int64_t size);
  explicit Places(Range run) : first(run.first), count(run.count) {}

  std::int64_t operator[](std::int64_t key) const { return is_run ? first + key : data[key]; }

  const std::int64_t* data = nullptr;
  std::int64_t first;
  std::int64_t count;
  bool is_run = true;  ///< each follows the one before
};

class Terms {
 public:
  /// The most keys in one call of `scan`.
  static constexpr std::int64_t kScanned = 1024;

  explicit Terms(const ConstTensor& tensor);

  /// Whether the rows differ along this axis.
  bool has_heads() const { return head_stride_ != 0; }
  bool has_queries() const { return query_stride_ != 0; }

  /// In bytes from the tensor's first element.
  std::int64_t row(std::int64_t sequence, std::int64_t head, std::int64_t place) const {
    return sequence * sequence_stride_ + head * head_stride_ + place * query_stride_;
  }

  /// Bools become 0 and -Inf.
  void read(std::int64_t row, const Places& keys, float* to) const;

  /// As cpu::scan_flags, for keys that are numbered from `key` on.
  void scan(std::int64_t row, const Places& keys, std::int64_t key, std::uint8_t* seen,
            cpu::Sight& sight) const;

 private:
  const std::byte* at(std::int64_t row, std::int64_t place) const {
    return bytes_of(tensor_) + row + place * key_stride_;
  }
  bool is_dense(const Places& keys) const {
    return keys.is_run && key_stride_ == size_of(tensor_.dtype);
  }

  const ConstTensor& tensor_;
  // In bytes, and 0 along an axis that broadcasts.
  std::int64_t sequence_stride_, head_stride_, query_stride_, key_stride_;
};

}  // namespace onepass
