#include "vector_unit.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/arithmetic.h"
#include "base/scalar.h"
#include "cpu/quantize/float8_values.h"

namespace onepass::model {
namespace {

using enum Element;
using enum Fault::Kind;

/// The float32s that the unit takes at a time.
constexpr std::int64_t kRepeat = 64;

template <class T>
void store(std::byte* to, std::int64_t index, T value) {
  std::memcpy(to + index * std::int64_t{sizeof(T)}, &value, sizeof(T));
}

float load(const std::byte* from, std::int64_t index) {
  return load_unaligned<float>(from + 4 * index);
}

/// Issues an instruction that writes `count` elements.
Core& issue(std::int64_t count) {
  require(count >= 0, kArgument, "a count is negative");
  Core& core = Core::current();
  require(!core.identity().cube, kArgument, "a Cube core has no vector unit");
  core.pipes().issue(kVector);
  return core;
}

void require_floats(std::initializer_list<Local> operands) {
  for (const Local& operand : operands) {
    require(operand.element != kHalf, kType, "the model has no arithmetic on half");
    require(operand.element == kFloat, kType, "the arithmetic calls take half and float only");
  }
}

/// Reads an operand, which must be exactly the destination or apart from it.
const std::byte* source(const Local& from, const Local& to, std::int64_t count) {
  const std::int64_t read = bytes_in(from.element, count);
  const std::int64_t written = bytes_in(to.element, count);
  const bool same = from.offset == to.offset && read == written;
  const bool apart = from.offset + read <= to.offset || to.offset + written <= from.offset;
  require(from.buffer != to.buffer || same || apart, kArgument, "operands partly overlap");
  return Core::current().read(from, read);
}

float evaluate(Operation operation, float a, float b) {
  switch (operation) {
    case Operation::kAdd:
      return a + b;
    case Operation::kSub:
      return a - b;
    case Operation::kMul:
      return a * b;
    case Operation::kDiv:
      return a / b;
    case Operation::kMax:
      return std::isnan(a) || a > b ? a : b;
    case Operation::kAbs:
      return std::abs(a);
    default:
      return static_cast<float>(std::exp(static_cast<double>(a)));
  }
}

std::uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

/// Casts to integers saturate, and NaN becomes 0.
std::int32_t to_integer(float value, int bits) {
  const double limit = std::ldexp(1, bits - 1);
  return std::isnan(value)
             ? 0
             : static_cast<std::int32_t>(std::clamp<double>(std::rint(value), -limit, limit - 1));
}

bool is_float8(Element element) {
  return element == kE4M3 || element == kE5M2 || element == kHiFloat8;
}

/// The nearest finite value. A tie goes to the even code, or in HiFloat8 away from zero.
std::uint8_t to_float8(Element element, float value) {
  const cpu::Float8Values& values = element == kE4M3   ? cpu::kE4M3FNValues
                                    : element == kE5M2 ? cpu::kE5M2Values
                                                       : cpu::kHiFloat8Values;
  const bool is_tapered = element == kHiFloat8;
  if (std::isnan(value)) return is_tapered ? 0x80 : 0x7F;
  const double size = std::abs(value);
  std::size_t best = 0;
  for (std::size_t code = 1; code < 128; ++code) {
    const double gain = std::abs(values[best] - size) - std::abs(values[code] - size);
    const bool wins_tie = is_tapered ? values[code] > values[best] : code % 2 == 0;
    if (gain > 0 || (gain == 0 && wins_tie)) best = code;
  }
  const bool has_sign = std::signbit(value) && !(is_tapered && best == 0);
  return static_cast<std::uint8_t>(best | (has_sign ? 0x80U : 0U));
}

/// The chip's casts between the modelled types, but for those from 8 and 4 bits.
bool has_cast(Element to, Element from, Rounding rounding) {
  const bool rounds = rounding == Rounding::CAST_RINT;
  const bool away = rounding == Rounding::CAST_ROUND;
  if (is_float8(to)) {
    return Core::chip->has_float8 && from == kFloat && (to == kHiFloat8 ? away : rounds);
  }
  if (away || (Core::chip->is_kirin && (to == kBFloat16 || from == kBFloat16))) return false;
  if (from == kFloat) return to == kHalf || (rounds && (to == kBFloat16 || to == kInt32));
  if (from == kInt32) return to == kHalf || to == kFloat;
  if (from == kHalf && (to == kInt8 || to == kInt4)) return true;
  return (from == kHalf || from == kBFloat16) && to == kFloat && !rounds;
}

void encode(Element element, std::byte* to, std::int64_t index, float value) {
  if (element == kFloat) {
    store(to, index, value);
  } else if (element == kHalf || element == kBFloat16) {
    store(to, index, element == kHalf ? to_half(value) : to_bfloat16(value));
  } else if (element == kInt32) {
    store(to, index, to_integer(value, 32));
  } else if (element == kInt8) {
    store(to, index, static_cast<std::int8_t>(to_integer(value, 8)));
  } else if (is_float8(element)) {
    store(to, index, to_float8(element, value));
  } else {
    const auto nibble = static_cast<std::byte>(to_integer(value, 4) & 0xF);
    to[index / 2] = index % 2 == 0 ? nibble : to[index / 2] | nibble << 4;
  }
}

}  // namespace

std::int64_t bytes_in(Element element, std::int64_t count) {
  if (element == kInt4) return count / 2;
  if (element == kInt8 || is_float8(element)) return count;
  return count * (element == kHalf || element == kBFloat16 ? 2 : 4);
}

float decode(Element element, const std::byte* from, std::int64_t index) {
  const std::byte* at = from + bytes_in(element, index);
  if (element == kInt32) return static_cast<float>(load_unaligned<std::int32_t>(at));
  if (element == kInt8) return load_unaligned<std::int8_t>(at);
  if (element == kFloat) return load(at, 0);
  return load_float(at, element == kHalf ? DType::kFloat16 : DType::kBFloat16);
}

std::uint16_t to_half(float value) {
  const float size = std::abs(value);
  int bits = std::isnan(value) ? 0x7E00 : 0x7C00;
  if (size < 65520) {
    const int exponent = std::max(std::ilogb(size), -14);
    bits = ((exponent + 14) << 10) + static_cast<int>(std::rint(std::ldexp(size, 10 - exponent)));
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

void compute(Operation operation, const Local& to, const Local& a, const Local& b,
             std::int64_t count) {
  require_floats({to, a, b});
  Core& core = issue(count);
  const std::byte* left = source(a, to, count);
  const std::byte* right = source(b, to, count);
  std::byte* result = core.write(to, 4 * count);
  for (std::int64_t i = 0; i < count; ++i) {
    store(result, i, evaluate(operation, load(left, i), load(right, i)));
  }
}

void compute(Operation operation, const Local& to, const Local& a, float b, std::int64_t count) {
  require_floats({to, a});
  Core& core = issue(count);
  const std::byte* left = source(a, to, count);
  std::byte* result = core.write(to, 4 * count);
  for (std::int64_t i = 0; i < count; ++i) store(result, i, evaluate(operation, load(left, i), b));
}

void fill(const Local& to, float value, std::int64_t count) {
  require_floats({to});
  std::byte* result = issue(count).write(to, 4 * count);
  for (std::int64_t i = 0; i < count; ++i) store(result, i, value);
}

/// In the order that A2 sums: a binary tree inside each repeat, and the repeats one after another.
void reduce(Operation operation, const Local& to, const Local& from, const Local& temporary,
            std::int64_t count) {
  require_floats({to, from, temporary});
  Core& core = issue(count);
  if (count == 0) return;
  const bool sums = operation == Operation::kAdd;
  const float neutral = sums ? 0 : -std::numeric_limits<float>::infinity();
  const std::byte* values = core.read(from, 4 * count);
  float total = neutral;
  for (std::int64_t first = 0; first < count; first += kRepeat) {
    std::array<float, kRepeat> lanes{};
    lanes.fill(neutral);
    std::memcpy(lanes.data(), values + 4 * first, 4 * std::min(kRepeat, count - first));
    for (std::size_t left = kRepeat / 2; left > 0; left /= 2) {
      for (std::size_t i = 0; i < left; ++i) {
        lanes[i] = evaluate(operation, lanes[2 * i], lanes[2 * i + 1]);
      }
    }
    total = evaluate(operation, total, lanes[0]);
  }
  core.clobber(temporary, round_up((sums ? 4 : 8) * ceil_div(count, kRepeat), kBlockBytes));
  store(core.write(to, 4, sums ? 4 : 8), 0, total);
}

void cast(const Local& to, const Local& from, Rounding rounding, std::int64_t count) {
  require(has_cast(to.element, from.element, rounding), kType,
          "Cast lacks this pair of types, or this rounding for it");
  require(to.element != kInt4 || count % 2 == 0, kArgument, "a cast to int4 needs an even count");
  Core& core = issue(count);
  const float factor = from.element == kInt32 && to.element == kHalf ? core.deq_scale : 1;
  require(factor != 0, kUninitialized, "a cast from int32 to half needs SetDeqScale");
  const std::byte* values = source(from, to, count);
  std::byte* result = core.write(to, bytes_in(to.element, count));
  for (std::int64_t i = 0; i < count; ++i) {
    encode(to.element, result, i, decode(from.element, values, i) * factor);
  }
}

}  // namespace onepass::model
