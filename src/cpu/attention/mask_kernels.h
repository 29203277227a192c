#pragma once

// Reads a mask: as flags, which are bytes that are not 0 where a key is visible, or as terms, which
// are floats that are added to the scores.

#include <cstdint>

#include "cpu/simd/operand.h"

namespace onepass::cpu {

/// A term of this or less hides its key. It is -10000 in bfloat16.
inline constexpr float kHidingTerm = -9984.0F;

/// What one row of a mask shows.
struct Sight {
  std::int64_t first = 0;   ///< visible key
  std::int64_t end = 0;     ///< past the last visible key
  std::int64_t count = 0;   ///< of visible keys
  bool adds = false;        ///< some visible key's term is not 0
  bool has_finite = false;  ///< some term is above -Inf
};

/// Takes in the flags of the keys from `key` on, and raises those of `seen` where they are raised.
/// `seen` has room for whole vectors.
void scan_flags(const std::uint8_t* flags, std::int64_t key, std::int64_t count, std::uint8_t* seen,
                Sight& sight);

/// Writes the terms' flags, and notes in `sight` what only the terms tell.
void flags_of_terms(const float* terms, std::int64_t count, std::uint8_t* flags, Sight& sight);

/// 0 or -Inf.
void terms_of_flags(const std::uint8_t* flags, std::int64_t count, float* terms);

/// Whether any of these rows of terms shows a key.
bool shows_any(const float* terms, std::int64_t stride, Extent extent);

}  // namespace onepass::cpu
