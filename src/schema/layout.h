#pragma once

#include <cstdint>

#include "base/checker.h"
#include "onepass/layout.h"

namespace onepass {

inline constexpr Checker kToLayout("to_layout");
inline constexpr Checker kFromLayout("from_layout");

inline constexpr std::int64_t kBlockBytes = 32;
inline constexpr std::int64_t kFractalRows = 16;

}  // namespace onepass
