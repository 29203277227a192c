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

/// Reads the inputs and overwrites the outputs over the steps [first, last). With `stream`, outputs
/// must start on a cache line.
void move_bytes(std::span<const Traffic> inputs, std::span<const Traffic> outputs,
                std::int64_t first, std::int64_t last, bool stream);

}  // namespace onepass::cpu
