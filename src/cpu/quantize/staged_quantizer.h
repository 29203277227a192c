#pragma once

// The driver of the quantizers that rotate, or follow a LayerNorm or an activation. Their values
// cost too much to compute twice, so a tile of whole rows is staged as float32 in the cache.

#include <array>

#include "base/checker.h"
#include "base/function_ref.h"
#include "cpu/norm/norm_kernels.h"
#include "cpu/rows/row_grid.h"
#include "cpu/simd/operand.h"
#include "onepass/norm.h"
#include "onepass/quant.h"

namespace onepass {

/// Add the operator's own inputs to grid(), call add_inputs and add_outputs, and then run.
class StagedQuantizer {
 public:
  struct Options {
    QuantType type;  ///< must have been checked
    bool rotate;
    double min_scale = 0;
    int axes = 1;  ///< that make a row
  };

  /// Writes a tile's values to its second argument, or points that at an input which holds them.
  using Stage = FunctionRef<const Tile&, cpu::Operand&>;

  StagedQuantizer(const Shape& shape, const Options& options);

  RowGrid& grid() { return grid_; }

  /// Each branch quantizes (values + shift) * its smoothing vector. All are optional.
  void add_inputs(const ConstTensor& shift, const std::array<ConstTensor, 2>& smooth);
  /// `copies` get the values themselves.
  void add_outputs(const std::array<DynamicQuantResults<Tensor>, 2>& branches,
                   const std::array<Tensor, 2>& copies = {});

  void run(const Checker& check, const TensorType& input, const Context& context, Stage stage);

 private:
  struct Branch {
    Slot smooth = kAbsent;
    Slot quantized = kAbsent;
    Slot scale = kAbsent;
  };

  void quantize(const Tile& tile, const Branch& branch, const cpu::Operand& values,
                const cpu::Operand& rotated) const;

  RowGrid grid_;
  Options options_;
  Slot shift_ = kAbsent;
  std::array<Branch, 2> branches_{};
  std::array<Slot, 2> copies_{};
};

/// Measures and writes up to kMaxTileRows whole rows, or one that is longer than a slice.
void normalize_staged(const cpu::NormOperands& operands, bool centered, double epsilon,
                      cpu::Extent extent);

/// The stage of a quantizer that follows a norm. It gives the bits of that norm's own operator.
class StagedNorm {
 public:
  /// `in` has no bias.
  StagedNorm(RowGrid& grid, const AddLayerNormInputs& in, bool centered, double epsilon,
             double gamma_offset);

  const cpu::Operand& source(const Tile& tile) const { return tile[x1_]; }
  /// Also writes x1 + x2 to `sum`, if that is present.
  void normalize(const Tile& tile, Slot sum, const cpu::Operand& values) const;

 private:
  Slot x1_, x2_, gamma_, beta_;
  bool centered_;
  double epsilon_;
  float gamma_offset_;
};

}  // namespace onepass
