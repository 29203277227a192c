#pragma once

// What steps are lowered to. An op knows its own arithmetic, and nothing of threads or of where its
// values lie.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/program/batch.h"
#include "runtime/parallel.h"

namespace onepass::program {

inline constexpr std::size_t kMostInputs = 3;
inline constexpr std::size_t kMostOutputs = 2;

/// Some rows and columns of one op's work. Its values start at the first of these rows, but at
/// their own column 0.
struct Tile {
  const Batch& batch;
  Range rows;
  Range columns;
  std::array<cpu::Operand, kMostInputs> in;
  std::array<cpu::Operand, kMostOutputs> out;
  const cpu::Operand* vectors;  ///< the graph's, as float32
  std::byte* scratch;

  cpu::Extent extent() const { return {rows.count, columns.count}; }
  cpu::Operand vector(std::optional<std::size_t> index) const {
    return index ? vectors[*index] : cpu::Operand{};
  }
};

class Op {
 public:
  enum class Kind : std::uint8_t {
    kRows,       ///< a TileOp: a row of its outputs depends on that row of its inputs
    kProduct,    ///< a TileOp that has weights, and is cut into strips of columns
    kAttention,  ///< a SequenceOp
  };

  struct Output {
    int value;
    /// The input whose place it may take, if nothing reads that later.
    std::optional<std::size_t> replaces{};
    bool is_optional = false;  ///< whether it is left out if nothing reads it
  };

  struct Traits {
    Kind kind = Kind::kRows;
    std::vector<Columns> inputs{};
    std::vector<Output> outputs{};
    std::int64_t width = 0;
    /// If not 0, each run of so many columns depends only on the same columns of the inputs.
    std::int64_t unit = 0;
    double per_element = 0;    ///< rough nanoseconds on one core, without the weights
    std::int64_t weights = 0;  ///< that each row is multiplied by
  };

  explicit Op(Traits own) : traits(std::move(own)) {}
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  virtual ~Op() = default;

  /// Checks the operands that it reads.
  virtual void check(const Batch& /*batch*/) const {}
  /// The last that may fail, after all checks. It runs once, and may extend a cache.
  virtual void prepare(const Batch& /*batch*/) const {}

  const Traits traits;
};

class TileOp : public Op {
 public:
  using Op::Op;

  /// For tiles of up to so many rows.
  virtual std::int64_t scratch_bytes(std::int64_t /*rows*/) const { return 0; }
  /// Must not throw.
  virtual void run(const Tile& tile) const = 0;
};

/// The tasks that work on some sequences together, as one of them sees it.
struct Team {
  int members;
  Share share;
  std::byte* scratch;  ///< the first member's
  std::int64_t stride;

  std::byte* scratch_of(int member) const { return scratch + member * stride; }
};

/// It cuts its work into pieces itself.
class SequenceOp : public Op {
 public:
  using Op::Op;

  struct Scratch {
    std::int64_t shared = 0;
    std::int64_t member = 0;
  };

  /// Nanoseconds on one core.
  virtual double work(const Batch& batch, std::int64_t sequence) const = 0;
  virtual Scratch scratch_bytes(const Batch& batch, Range sequences, int members) const = 0;
  /// Every member calls it, with a tile that has all rows of the sequences and the shared scratch.
  /// Must not throw.
  virtual void run(const Tile& tile, Range sequences, const Team& team) const = 0;
};

}  // namespace onepass::program
