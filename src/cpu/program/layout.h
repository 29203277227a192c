#pragma once

// What is decided once for a program: which ops run together, and where each value lies.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/program/graph.h"

namespace onepass::program {

/// How many rows of a value exist at a time.
enum class Level : std::uint8_t {
  kTile,   ///< a few: it lives within one stage of row ops
  kBlock,  ///< those that pass through a segment together
  kRun,    ///< those of whole sequences
};

/// Rows of memory for one value, and for those that take its place.
struct Storage {
  Level level = Level::kTile;
  std::int64_t stride = 0;  ///< in bytes
  /// With room for n rows at its level, it starts n times this many bytes into that room.
  std::int64_t offset = 0;
  /// The tensor that stands in for it, if that has plain rows.
  std::optional<std::size_t> input{};
  std::optional<std::size_t> result{};
};

/// Where an op's input or output starts. An absent one has no storage.
struct Place {
  std::optional<std::size_t> storage{};
  std::int64_t column = 0;
};

struct PlacedOp {
  const Op* op;
  std::int64_t column = 0;  ///< of the chain's first op, at which this one's column 0 lies
  std::array<Place, kMostInputs> in{};
  std::array<Place, kMostOutputs> out{};
};

/// Ops that take a tile in turn, while it is in the cache: row ops, or a product and those that
/// follow it column by column.
struct Chain {
  std::vector<PlacedOp> ops{};
  std::int64_t unit = 1;  ///< Strips of a product are multiples of this.

  std::int64_t width() const { return ops[0].op->traits.width; }
};

/// Work whose pieces do not depend on each other. Only products have several chains.
struct Stage {
  Op::Kind kind;
  std::vector<Chain> chains{};
  double per_row = 0;  ///< nanoseconds, without the weights
  std::int64_t weights = 0;
};

/// One stage of attention, or all stages between two, which a row can pass on its own.
struct Segment {
  std::vector<Stage> stages{};
  std::int64_t weights = 0;

  bool attends() const { return stages[0].kind == Op::Kind::kAttention; }
  const SequenceOp& attention() const {
    return static_cast<const SequenceOp&>(*stages[0].chains[0].ops[0].op);
  }
};

struct Layout {
  std::vector<Segment> segments;
  std::vector<Storage> storages;
  std::array<std::int64_t, 3> row_bytes{};  ///< at each level

  std::int64_t bytes_at(Level level) const { return row_bytes[static_cast<std::size_t>(level)]; }
};

/// The result points at the graph's ops.
Layout lay_out(const Graph& graph);

}  // namespace onepass::program
