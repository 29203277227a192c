#pragma once

// Weights in four bits. Each is the index of a level, and a row has one scale. The portable form
// has index i in byte i / 2, the even one in the low half. The levels are part of that stored
// format.

#include <array>
#include <cstddef>
#include <cstdint>

namespace onepass {

/// The 16 values with the least squared error for a normal distribution, which rotated weights
/// have, scaled to the range of int8.
alignas(16) inline constexpr std::array<std::int8_t, 16> kInt4Levels{
    -127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127};

/// Replaces an even number of int8 values by their portable form, in the first half of their
/// memory. Returns what their scale must be multiplied by.
float round_to_int4(std::byte* row, std::int64_t count);

/// Replaces a portable row by its levels.
void widen_int4(std::byte* row, std::int64_t count);

/// Swaps the bits of a mask with those that lie so far above them.
constexpr std::uint32_t swap_bits(std::uint32_t word, std::uint32_t mask, int distance) {
  const std::uint32_t changes = (word ^ word >> distance) & mask;
  return word ^ changes ^ changes << distance;
}

/// Eight portable indices as a panel has them: the first four in the low halves of its bytes.
constexpr std::uint32_t to_panel_order(std::uint32_t word) {
  return swap_bits(swap_bits(word, 0x0000FF00U, 8), 0x00F000F0U, 4);
}

constexpr std::uint32_t from_panel_order(std::uint32_t word) {
  return swap_bits(swap_bits(word, 0x00F000F0U, 4), 0x0000FF00U, 8);
}

}  // namespace onepass
