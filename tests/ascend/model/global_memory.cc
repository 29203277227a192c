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

/// What is known of one byte.
struct Cell {
  History history;  ///< on the core that touched it last
  std::uint32_t launch = 0;
  std::uint16_t core = 0;
  std::uint16_t reads = 0;
  bool shared = false;   ///< more than one core has read it in this launch
  bool changed = false;  ///< in this launch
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

/// Notes that the running core touches a byte.
void touch(Cell& cell, const Core& core, bool writes) {
  if (cell.launch != launches) {
    cell = {
        .history = {}, .launch = launches, .reads = cell.reads, .initialized = cell.initialized};
  } else if (cell.core != core.index()) {
    require(!cell.changed, kCores, "a core touches an address that another writes");
    cell.history = {};
    cell.shared = true;
  }
  require(!(writes && cell.shared), kCores, "a core writes an address that another reads");
  cell.core = static_cast<std::uint16_t>(core.index());
  cell.changed = cell.changed || writes;
}

/// Issues a copy, and calls each(place in UB, range in global memory) for its blocks.
template <class Visit>
void for_each_block(Pipe pipe, Local local, Global global, const Blocks& blocks,
                    const Visit& each) {
  Core& core = Core::current();
  require(blocks.count <= 4095, kArgument, "DataCopyPad takes at most 4095 blocks");
  require(core.position_of(local) != Position::kCompute, kArgument,
          "DataCopyPad takes a tensor of VECIN or VECOUT");
  core.pipes().issue(pipe);
  for (std::int64_t i = 0; i < blocks.count; ++i) {
    each(local, range_at(global, blocks.bytes));
    local.offset += round_up(blocks.bytes, kBlockBytes) + blocks.local_gap * kBlockBytes;
    global.offset += blocks.bytes + blocks.global_gap;
  }
}

}  // namespace

void copy_in(const Local& to, const Global& from, const Blocks& blocks) {
  Core& core = Core::current();
  for_each_block(kCopyIn, to, from, blocks, [&](const Local& local, const Range& range) {
    Traffic& traffic = range.allocation.traffic;
    for (Cell* cell = range.cells; cell < range.cells + blocks.bytes; ++cell) {
      touch(*cell, core, false);
      require(cell->initialized, kUninitialized, "a read of global memory finds garbage");
      core.pipes().read(cell->history);
      traffic.most_reads = std::max<int>(traffic.most_reads, ++cell->reads);
    }
    traffic.read += blocks.bytes;
    // The device fills the rest of the last 32 bytes, with nothing that a kernel should use.
    std::memcpy(core.write_padded(local, blocks.bytes), range.bytes,
                static_cast<std::size_t>(blocks.bytes));
  });
}

void copy_out(const Global& to, const Local& from, const Blocks& blocks) {
  Core& core = Core::current();
  for_each_block(kCopyOut, from, to, blocks, [&](const Local& local, const Range& range) {
    std::memcpy(range.bytes, core.read(local, blocks.bytes),
                static_cast<std::size_t>(blocks.bytes));
    for (Cell* cell = range.cells; cell < range.cells + blocks.bytes; ++cell) {
      touch(*cell, core, true);
      core.pipes().write(cell->history);
      cell->initialized = true;
    }
    range.allocation.traffic.written += blocks.bytes;
  });
}

void begin_launch() { ++launches; }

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
