#pragma once

// The inverses of the public *_named functions that have no public one.

#include <string_view>

#include "onepass/onepass.h"

namespace onepass {

std::string_view name_of(BlockedLayout layout);
std::string_view name_of(Direction direction);
std::string_view name_of(Gate gate);

}  // namespace onepass
