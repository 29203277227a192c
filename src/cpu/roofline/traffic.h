#pragma once

// The benchmark's roofline: a loop that moves an operator's bytes and computes nothing.

#include <cstddef>
#include <cstdint>
#include <span>

namespace onepass::cpu {

/// A buffer, of which each step of the loop takes `lines` cache lines.
struct Traffic {
  std::byte* data;
  std::int64_t lines;
};

/// How the loop treats the caches. Which is fastest depends on the CPU and on the size.
struct Caching {
  bool stream;  ///< Outputs, which must start on a cache line, are written past the caches.
  bool prefetch;
};

/// Reads the inputs and overwrites the outputs over the steps [first, last).
void move_bytes(std::span<const Traffic> inputs, std::span<const Traffic> outputs,
                std::int64_t first, std::int64_t last, Caching caching);

}  // namespace onepass::cpu
