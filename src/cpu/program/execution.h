#pragma once

// Carries out one call's schedule.

#include <cstddef>
#include <cstdint>

#include "cpu/program/schedule.h"
#include "runtime/buffer.h"

namespace onepass::program {

class Execution {
 public:
  /// The call must have been checked.
  Execution(const Graph& graph, const Layout& layout, const Batch& batch, const Schedule& schedule);

  std::int64_t scratch_bytes() const;
  /// Takes the scratch, and reads the vectors.
  void start(std::byte* scratch);
  /// What run_teams needs.
  std::byte* teams_scratch() const { return space_.teams; }

  /// Takes a run through the program. Every member of the team calls it.
  void run(int team, Range sequences, Share share) const;

 private:
  struct Space {
    std::byte* teams;
    cpu::Operand* tensors;  ///< for each storage: the tensor that stands in for it, if any
    cpu::Operand* vectors;
    float* numbers;  ///< of the vectors
    std::byte* runs;
    std::byte* blocks;
    std::byte* shared;  ///< attention's
    std::byte* members;
  };

  /// Memory for the storages of one level.
  struct Room {
    std::byte* data = nullptr;
    std::int64_t first = 0;  ///< row
    std::int64_t rows = 0;   ///< that it can hold
  };
  using Rooms = std::array<Room, 3>;

  Space allocate_space(Arena& arena) const;
  Tile open(const PlacedOp& placed, const Rooms& rooms, Range rows, Range columns,
            std::byte* scratch) const;
  void run_block(const Segment& segment, const Rooms& rooms, Range rows, const Team& team) const;
  void run_chain(const Chain& chain, Rooms rooms, Range rows, Range columns,
                 std::byte* scratch) const;

  const Graph& graph_;
  const Layout& layout_;
  const Batch& batch_;
  const Schedule& schedule_;
  // For each team:
  std::int64_t run_rows_ = 0;
  std::int64_t block_rows_ = 0;
  std::int64_t shared_bytes_ = 0;
  // For each member:
  std::int64_t tile_bytes_;
  std::int64_t member_bytes_ = 0;
  Space space_{};
};

}  // namespace onepass::program
