#pragma once

// The vector instructions. Arithmetic is modelled for float32 only, and is correctly rounded.

#include <cstdint>

#include "core.h"

namespace onepass::model {

enum class Operation : std::uint8_t { kAdd, kSub, kMul, kDiv, kMax, kAbs, kExp };

enum class Rounding : std::uint8_t { CAST_NONE, CAST_RINT, CAST_ROUND };

std::int64_t bytes_in(Element element, std::int64_t count);
float decode(Element element, const std::byte* from, std::int64_t index);
std::uint16_t to_half(float value);

/// to = operation(a, b), where an operation of one operand ignores b.
void compute(Operation operation, const Local& to, const Local& a, const Local& b,
             std::int64_t count);
void compute(Operation operation, const Local& to, const Local& a, float b, std::int64_t count);
void fill(const Local& to, float value, std::int64_t count);
/// With kAdd or kMax.
void reduce(Operation operation, const Local& to, const Local& from, const Local& temporary,
            std::int64_t count);
void cast(const Local& to, const Local& from, Rounding rounding, std::int64_t count);

}  // namespace onepass::model
