#include "onepass/shape.h"

#include "base/message.h"

namespace onepass {

std::int64_t Shape::elements() const {
  if (!has_rank()) return kUnknown;
  // Zeros are left out of the product, so that no sub-shape of an accepted shape overflows.
  std::int64_t product = 1;
  bool empty = false;
  bool unknown = false;
  for (const std::int64_t size : *this) {
    empty |= size == 0;
    unknown |= size == kUnknown;
    if (size > 0 && __builtin_mul_overflow(product, size, &product)) {
      fail(Error::Kind::kValue, "the sizes of shape ", *this, " overflow 64 bits");
    }
  }
  if (empty) return 0;
  return unknown ? kUnknown : product;
}

void Shape::refuse(std::int64_t size) const {
  if (rank_ == kMaxRank) fail(Error::Kind::kValue, "a shape may have at most ", kMaxRank, " axes");
  fail(Error::Kind::kValue, "a size must not be negative, got ", size);
}

std::string to_string(const Shape& shape) {
  if (!shape.has_rank()) return "[...]";
  std::string text;
  for (const std::int64_t size : shape) {
    if (!text.empty()) text += ", ";
    text += size == kUnknown ? "?" : std::to_string(size);
  }
  return join("[", text, "]");
}

}  // namespace onepass
