#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/strided.h"
#include "cpu/simd/operand.h"
#include "onepass/tensor.h"

namespace onepass {

/// Names one operand of a RowGrid. Absent tensors all get kAbsent.
using Slot = std::size_t;
inline constexpr Slot kAbsent = 0;
inline constexpr std::size_t kMaxSlots = 14;

/// A rectangle of a grid. Its rows lie in one run.
struct Window {
  std::int64_t row;
  std::int64_t column;
  cpu::Extent extent;
};

/// A window as the kernels see it.
struct Tile : Window {
  std::array<cpu::Operand, kMaxSlots> operands;

  const cpu::Operand& operator[](Slot slot) const { return operands[slot]; }
};

/// The tensors of one call, seen as matrices with the same rows and columns. It hides ranks,
/// broadcasting and strides from the kernels: an operand whose rows are not contiguous is copied
/// through scratch a tile at a time, and every other one is used where it lies.
class RowGrid {
 public:
  /// Columns cover `axis`, which must not be negative, and all axes after it.
  RowGrid(const Shape& shape, int axis);

  /// Tensors that broadcast to the grid's shape. With `packed`, two columns share an element.
  Slot input(const ConstTensor& tensor, bool packed = false);
  Slot output(const ConstTensor& tensor, bool packed = false);
  /// An input that kernels may read after they have written an output at the same position. It is
  /// copied if an output, added later, takes its memory.
  Slot parameter(const ConstTensor& tensor);
  /// An input or output with one element a row.
  Slot scalars(const ConstTensor& tensor);

  std::int64_t rows() const { return rows_; }
  std::int64_t columns() const { return columns_; }
  /// Rows come in runs of this many, within which every operand has one row stride.
  std::int64_t run() const { return run_; }
  std::int64_t left_in_run(std::int64_t row) const {
    return run_ - (row < run_ ? row : row % run_);
  }
  /// Whether there is anything to write.
  bool has_work() const { return rows_ > 0 && count_ > 1; }
  bool copies() const { return copies_; }
  /// Bytes in one column of the inputs that differ from row to row, and of the outputs.
  std::int64_t input_bytes() const { return input_bytes_; }
  std::int64_t output_bytes() const { return output_bytes_; }

  /// Makes outputs bypass the cache, except those that are also inputs.
  void stream_outputs();

  /// The scratch that open() needs for windows up to this extent.
  std::int64_t scratch_bytes(cpu::Extent extent) const;

  /// Starts to fetch the grid itself into this thread's cache.
  void prefetch() const {
    for (Slot slot = 1; slot < count_; ++slot) __builtin_prefetch(&members_[slot]);
  }

  /// Calls body(tile) for each part of a window that lies in one run. The tile is not open yet.
  template <class Body>
  void for_each_run(const Window& window, const Body& body) const {
    Tile tile;
    static_cast<Window&>(tile) = window;
    for (const auto end = window.row + window.extent.rows; tile.row < end;
         tile.row += tile.extent.rows) {
      tile.extent.rows = std::min(end - tile.row, left_in_run(tile.row));
      body(tile);
    }
  }

  /// Points the tile's operands at its window, copying inputs where needed. `next` is the window
  /// that this thread will probably open next.
  void open(Tile& tile, const Window& next, std::byte* scratch) const;
  /// Copies outputs from scratch to their tensors.
  void close(const Tile& tile) const;

 private:
  enum class Role : std::uint8_t { kInput, kParameter, kOutput, kScalars };

  /// What open() reads of a plain operand lies in one cache line: each line costs other threads
  /// a miss at every call.
  struct alignas(kCacheLine) Member {
    std::byte* data;
    DType dtype;
    Role role;
    bool copied;
    bool stream;
    int size;
    int shift;             ///< from a column to an element
    int bytes_per_column;  ///< where rows are used as they lie
    Axes outer;
    Axes inner;
  };

  Slot add(const ConstTensor& tensor, Role role, bool packed);
  static void copy(const Member& member, const Window& window, const cpu::Operand& buffer);

  Shape shape_;
  int axis_;
  std::int64_t rows_ = 1;
  std::int64_t columns_ = 1;
  std::int64_t run_;
  std::int64_t input_bytes_ = 0;
  std::int64_t output_bytes_ = 0;
  bool copies_ = false;
  std::size_t count_ = 1;
  std::array<Member, kMaxSlots> members_;  // only [1, count_) are set
};

}  // namespace onepass
