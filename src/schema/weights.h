#pragma once

// The checks that the weights of the linear and the recurrent layers share.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/checker.h"
#include "onepass/quant.h"

namespace onepass {

/// 128 * 127 times this is below 2^31.
inline constexpr std::int64_t kMaxInt8Depth = 1 << 17;

/// The rows of a weight matrix: `gates` runs of `units` each.
struct GateOrder {
  std::int64_t units;
  int gates = 1;
  std::array<int, 4> source{0, 1, 2, 3};  ///< the run that each gate comes from
};

/// Checks a `quantize` option, and returns whether it asks for int8.
bool wants_int8(const Checker& check, std::optional<QuantType> quantize);

/// Checks that a matrix is float and has no scales, or int8 and has float32 ones.
void check_weight_types(const Checker& check, Argument weights, Argument scales);

/// Refuses weights whose rows are too long for their int8 product to fit 32 bits.
void check_int8_depth(const Checker& check, std::string_view name, std::int64_t depth);

}  // namespace onepass
