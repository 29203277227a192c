#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/checker.h"
#include "cpu/rows/row_grid.h"

namespace onepass {

/// A backward pass that works on whole rows, and also sums some of its results across the rows.
class RowGradient {
 public:
  static constexpr std::size_t kMostRows = 3;
  /// float32 rows in scratch, padded to whole chunks. One that is not in use is null.
  using Tables = std::array<float*, kMostRows>;

  RowGradient(const Shape& shape, int axis) : grid_(shape, axis), shape_(shape), axis_(axis) {}
  RowGradient(const RowGradient&) = delete;
  RowGradient& operator=(const RowGradient&) = delete;
  virtual ~RowGradient() = default;

  /// `parameters` and `sums` are single rows, and may be absent.
  void run(const Checker& check, const std::array<ConstTensor, kMostRows>& parameters,
           const std::array<Tensor, kMostRows>& sums, const Context& context) const;

 protected:
  /// Writes the tile's outputs, and adds to `sums`. `row` is scratch.
  virtual void compute(const Tile& tile, const Tables& parameters, const Tables& sums,
                       float* row) const = 0;

  RowGrid& grid() { return grid_; }

 private:
  /// Calls body(line, first, count) for the runs of a single row.
  template <class Body>
  void for_each_line(const ConstTensor& row, const Body& body) const;

  RowGrid grid_;
  Shape shape_;
  int axis_;
};

}  // namespace onepass
