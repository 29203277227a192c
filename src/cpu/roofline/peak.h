#pragma once

#include <cstdint>

namespace onepass::cpu {

/// The benchmark's roofline for products: so many multiply-adds on operands that never leave the
/// core. Returns a sum of the results, so that they must be computed.
float spend_multiply_adds(std::int64_t count, bool int8);

}  // namespace onepass::cpu
