#pragma once

#include "base/checker.h"
#include "cpu/rows/row_grid.h"
#include "cpu/rows/row_kernels.h"
#include "cpu/rows/row_plan.h"

namespace onepass {

/// An operator that works row by row: it measures each row in one or more passes, then writes it.
/// run() does the planning, tiling, threading and merging for it.
class RowOperator {
 public:
  RowOperator(const Shape& shape, int axis, RowCost cost) : grid_(shape, axis), cost_(cost) {}
  RowOperator(const RowOperator&) = delete;
  RowOperator& operator=(const RowOperator&) = delete;
  virtual ~RowOperator() = default;

  /// `input` is the tensor that the log names.
  void run(const Checker& check, const TensorType& input, const Context& context);

  /// The quick way for a tile that holds whole rows. Returns true if it has filled in every state.
  /// Otherwise the rows that it has marked incomplete take the passes below.
  virtual bool finalize(const Tile& tile, cpu::RowStates states) const;
  /// Fills in a partial for each row of the tile. Partials start as zeros, and states as the
  /// identity.
  virtual void measure(int /*pass*/, const Tile& /*tile*/, cpu::RowStates /*states*/,
                       cpu::RowPartial* /*partials*/) const {}
  /// Updates a row's state from its merged partials. Passes go on until the state is complete.
  virtual void finish(int /*pass*/, const cpu::RowPartial& /*total*/,
                      cpu::RowState& /*state*/) const {}
  /// Writes the tile's outputs.
  virtual void apply(const Tile& tile, cpu::RowStates states) const = 0;

 protected:
  RowGrid& grid() { return grid_; }

  /// Writes states[row].scalars[index] to an output with one element a row, if it is present.
  static void write_scalars(const Tile& tile, Slot slot, cpu::RowStates states, std::size_t index);

 private:
  RowGrid grid_;
  RowCost cost_;
};

}  // namespace onepass
