#pragma once

// The blocked layouts of Ascend devices, for elements of 1, 2 or 4 bytes. C0 and N0 are 32 bytes'
// worth of elements, and padding is zero.

#include <cstdint>
#include <string_view>

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

enum class BlockedLayout : std::uint8_t {
  kNC1HWC0,    ///< (n, c, h, w) lies at [n, c / C0, h, w, c % C0]
  kFractalNZ,  ///< (..., m, n) lies at [..., n / N0, m / 16, m % 16, n % N0]
};

/// "NC1HWC0" or "FRACTAL_NZ". Throws Error for any other name.
ONEPASS_API BlockedLayout layout_named(std::string_view name);

ONEPASS_API void to_layout(const ConstTensor& x, const Tensor& y, BlockedLayout layout,
                           const Context& context = {});
ONEPASS_API TensorType infer_to_layout(const TensorType& x, BlockedLayout layout);

/// y's own shape says where the padding begins.
ONEPASS_API void from_layout(const ConstTensor& x, const Tensor& y, BlockedLayout layout,
                             const Context& context = {});
ONEPASS_API TensorType infer_from_layout(const TensorType& x, BlockedLayout layout,
                                         const Shape& shape);

}  // namespace onepass
