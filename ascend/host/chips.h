#pragma once

// What the planner, the operators' definitions and the host model know of each chip.

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <string_view>

#include "onepass/quant.h"

namespace onepass::ascend {

struct Chip {
  std::string_view name;  ///< as CANN's compute units are named
  int cores;              ///< the vector cores of a usual model
  /// What a kernel may use of each unified buffer. CANN keeps the rest.
  std::int64_t ub_bytes;
  /// Of each Cube core. It is 0 where a Cube has no pair of vector cores to run beside it.
  std::int64_t l1_bytes;
  /// What CANN keeps at the start of a workspace in a graph.
  std::int64_t reserved_bytes;
  /// Its inputs are float16 and its quantized values int8, and the quantizer has no beta or mask.
  bool is_kirin = false;
  bool has_float8 = false;

  constexpr bool reads(DType dtype) const { return !is_kirin || dtype == DType::kFloat16; }
  constexpr bool writes(QuantType type) const {
    return type == QuantType::kInt8 || (type == QuantType::kInt4 ? !is_kirin : has_float8);
  }
};

inline constexpr Chip kAscend910B{"ascend910b", 40, 184 << 10, 512 << 10, 16 << 20};
inline constexpr Chip kAscend950{"ascend950", 56, 248 << 10, 512 << 10, 16 << 20, false, true};
inline constexpr Chip kKirinX90{"kirinx90", 1, 118 << 10, 0, 2 << 20, true};
inline constexpr Chip kKirin9030{"kirin9030", 1, 118 << 10, 0, 2 << 20, true};
inline constexpr std::array kChips{&kAscend910B, &kAscend950, &kKirinX90, &kKirin9030};

/// From the name of a model, such as "Ascend910B3". Null if there is no profile for it.
inline const Chip* chip_named(std::string_view model) {
  const auto lower = [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); };
  const auto* const found = std::ranges::find_if(kChips, [&](const Chip* chip) {
    return std::ranges::equal(model.substr(0, chip->name.size()), chip->name, {}, lower);
  });
  return found == kChips.end() ? nullptr : *found;
}

}  // namespace onepass::ascend
