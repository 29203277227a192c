#include "global_memory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "acl/acl.h"
#include "base/arithmetic.h"

namespace onepass::model {
namespace {

using enum Fault::Kind;

/// One instruction. Time 0 is before the launch.
struct Access {
  std::uint32_t time = 0;
  std::uint32_t core : 24 = 0;
  Pipe pipe : 8 = kScalar;
};

/// A list of reads, whose tail other lists may share.
struct Read {
  Access access;
  std::uint32_t earlier;
};

/// Those of this launch. Number 0 is the empty list.
std::vector<Read> reads;

/// What is known of one byte.
struct Cell {
  Access write{};
  std::uint32_t reads_since = 0;
  std::uint32_t launch = 0;  ///< of the two above
  std::uint16_t read_count = 0;
  bool initialized = false;
};

struct Allocation {
  std::vector<std::byte> bytes;
  std::vector<Cell> cells;
  Traffic traffic;
};

std::map<const std::byte*, Allocation> allocations;
std::uint32_t launches = 0;

/// Some bytes of an allocation.
struct Range {
  Allocation& allocation;
  std::byte* bytes;
  Cell* cells;
};

Range range_at(const Global& at, std::int64_t bytes) {
  const auto* base = static_cast<const std::byte*>(at.base);
  auto found = allocations.upper_bound(base);
  require(found != allocations.begin(), kOutside, "an address is not in global memory");
  Allocation& allocation = (--found)->second;
  const std::int64_t size = std::ssize(allocation.bytes);
  const auto inside = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(base) -
                                                reinterpret_cast<std::uintptr_t>(found->first));
  const std::int64_t first = inside + at.offset;
  require(inside <= size && first >= 0 && first + bytes <= size, kOutside,
          "a copy runs outside its tensor in global memory");
  return {allocation, allocation.bytes.data() + first, allocation.cells.data() + first};
}

Access current_access() {
  const Core& core = Core::current();
  const Pipe pipe = core.pipes().current();
  return {core.pipes().issued()[pipe], static_cast<std::uint32_t>(core.identity().number), pipe};
}

/// Requires that the current instruction follows an earlier one, on this core or on another.
void require_after(const Core& core, const Access& earlier, const char* here, const char* there) {
  if (earlier.time == 0) return;
  if (earlier.core == core.identity().number) {
    require(core.pipes().follows(earlier.pipe, earlier.time), kUnordered, here);
  } else {
    require(core.follows(earlier.core, earlier.pipe, earlier.time), kCores, there);
  }
}

/// Calls each(cell) for a range, after the last write to it.
template <class Visit>
void touch(const Range& range, std::int64_t bytes, const char* passes, const Visit& each) {
  const Core& core = Core::current();
  for (Cell* cell = range.cells; cell < range.cells + bytes; ++cell) {
    if (cell->launch != launches) *cell = {{}, 0, launches, cell->read_count, cell->initialized};
    require_after(core, cell->write, passes, "a core touches an address that another writes");
    each(*cell);
  }
}

Range write_global(const Global& to, std::int64_t bytes) {
  const Core& core = Core::current();
  const Range range = range_at(to, bytes);
  const Access access = current_access();
  std::uint32_t checked = 0;
  touch(range, bytes, kWritePassesWrite, [&](Cell& cell) {
    for (std::uint32_t at = cell.reads_since; at != 0 && at != checked; at = reads[at].earlier) {
      require_after(core, reads[at].access, kWritePassesRead,
                    "a core writes an address that another reads");
    }
    checked = cell.reads_since;
    cell = {access, 0, launches, cell.read_count, true};
  });
  range.allocation.traffic.written += bytes;
  return range;
}

/// Issues a copy, and calls each(place in UB, place in global memory) for its blocks.
template <class Visit>
void for_each_block(Pipe pipe, Local local, Global global, const Blocks& blocks,
                    const Visit& each) {
  Core& core = Core::current();
  require(blocks.count <= 4095, kArgument, "DataCopyPad takes at most 4095 blocks");
  require(core.position_of(local) < Position::kCompute, kArgument,
          "DataCopyPad takes a tensor of VECIN or VECOUT");
  core.pipes().issue(pipe);
  for (std::int64_t i = 0; i < blocks.count; ++i) {
    each(local, global);
    local.offset += round_up(blocks.bytes, kBlockBytes) + blocks.local_gap * kBlockBytes;
    global.offset += blocks.bytes + blocks.global_gap;
  }
}

}  // namespace

const std::byte* read_global(const Global& from, std::int64_t bytes) {
  const Range range = range_at(from, bytes);
  Traffic& traffic = range.allocation.traffic;
  const Access access = current_access();
  const std::size_t first_new = reads.size();
  touch(range, bytes, kReadPassesWrite, [&](Cell& cell) {
    require(cell.initialized, kUninitialized, "a read of global memory finds garbage");
    if (reads.size() == first_new || reads.back().earlier != cell.reads_since) {
      reads.push_back({access, cell.reads_since});
    }
    cell.reads_since = static_cast<std::uint32_t>(reads.size() - 1);
    traffic.most_reads = std::max<int>(traffic.most_reads, ++cell.read_count);
  });
  traffic.read += bytes;
  return range.bytes;
}

void put_global(const Global& to, const Contents& contents) {
  const Range range = write_global(to, std::ssize(contents));
  for (std::size_t i = 0; i < contents.size(); ++i) {
    range.bytes[i] = contents[i].value_or(std::byte{0});
    range.cells[i].initialized = contents[i].has_value();
  }
}

void copy_in(const Local& to, const Global& from, const Blocks& blocks) {
  for_each_block(kCopyIn, to, from, blocks, [&](const Local& local, const Global& global) {
    const std::byte* values = read_global(global, blocks.bytes);
    // The device fills the rest of the last 32 bytes, with nothing that a kernel should use.
    std::copy_n(values, blocks.bytes, Core::current().write_padded(local, blocks.bytes));
  });
}

void copy_out(const Global& to, const Local& from, const Blocks& blocks) {
  for_each_block(kCopyOut, from, to, blocks, [&](const Local& local, const Global& global) {
    const std::byte* values = Core::current().read(local, blocks.bytes);
    std::copy_n(values, blocks.bytes, write_global(global, blocks.bytes).bytes);
  });
}

void begin_launch() {
  ++launches;
  reads.assign(1, {});
}

Traffic traffic_of(const void* address) { return range_at({address}, 0).allocation.traffic; }

}  // namespace onepass::model

aclError aclrtMalloc(void** address, std::size_t size, aclrtMemMallocPolicy /*policy*/) {
  using namespace onepass::model;
  if (size == 0) return ACL_ERROR_INVALID_PARAM;
  Allocation allocation{std::vector<std::byte>(size), std::vector<Cell>(size), {}};
  std::byte* first = allocation.bytes.data();
  allocations.emplace(first, std::move(allocation));
  *address = first;
  return ACL_SUCCESS;
}

aclError aclrtFree(void* address) {
  const bool known = onepass::model::allocations.erase(static_cast<std::byte*>(address)) == 1;
  return known ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}

aclError aclrtMemcpy(void* to, std::size_t room, const void* from, std::size_t size,
                     aclrtMemcpyKind kind) {
  using namespace onepass::model;
  if (size > room) return ACL_ERROR_INVALID_PARAM;
  const bool upload = kind == ACL_MEMCPY_HOST_TO_DEVICE;
  const Range range = range_at({upload ? to : from}, static_cast<std::int64_t>(size));
  for (Cell* cell = range.cells; cell < range.cells + size; ++cell) {
    require(upload || cell->initialized, Fault::Kind::kUninitialized,
            "the host reads a byte that no kernel wrote");
    cell->initialized = true;
  }
  std::memcpy(to, from, size);
  return ACL_SUCCESS;
}
