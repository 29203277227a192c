#pragma once

// Global memory, which the ACL calls of acl/acl.h allocate, and the cores' ways to it.

#include <cstdint>

#include "core.h"

namespace onepass::model {

/// A place in one allocation. The address that it was made from tells which.
struct Global {
  const void* base = nullptr;
  std::int64_t offset = 0;  ///< in bytes
};

/// Blocks of bytes, with gaps between them.
struct Blocks {
  std::int64_t count;
  std::int64_t bytes;
  std::int64_t global_gap;  ///< in bytes
  std::int64_t local_gap;   ///< in units of 32 bytes
};

// Accesses by the instruction that the current core issued last.
const std::byte* read_global(const Global& from, std::int64_t bytes);
void put_global(const Global& to, const Contents& contents);

void copy_in(const Local& to, const Global& from, const Blocks& blocks);
void copy_out(const Global& to, const Local& from, const Blocks& blocks);

/// Forgets which cores and pipes touched what, as the last launch has ended.
void begin_launch();

/// The bytes that kernels have moved from and to an allocation.
struct Traffic {
  std::int64_t read = 0;
  std::int64_t written = 0;
  int most_reads = 0;  ///< of any one byte
};

Traffic traffic_of(const void* address);

}  // namespace onepass::model
