#pragma once

// The driver of the int8 linear layers: it quantizes a block of rows, multiplies it strip by strip,
// and finishes each strip while that is in the cache.

#include <array>
#include <cstdint>
#include <optional>

#include "cpu/linear/projection.h"
#include "cpu/rows/row_grid.h"

namespace onepass {

/// One call. Its arguments must have been checked, and its layers that share rows must read alike.
class LinearCall {
 public:
  /// With `hidden`, the outputs read that projection of the input.
  explicit LinearCall(const QuantizedLinearInputs& in, std::optional<Projection> hidden = {});

  /// Gets the input's residual, if there is one.
  void add_output(const Projection& projection, const Tensor& out);

  void run(const Checker& check, const Context& context);

 private:
  struct Output {
    Output(const Projection& own, const Tensor& tensor, const ConstTensor& added);

    Projection projection;
    RowGrid grid;
    Slot residual;
    Slot result;
  };

  /// Some rows, and what the tasks that work on them share.
  struct Block {
    std::int64_t first;
    std::int64_t rows;
    std::byte* quantized;
    float* hidden;
    std::byte* spaces;  ///< task_bytes_ for each of its tasks
    int tasks;
  };

  /// One task's scratch.
  struct Space {
    float* row;
    float* activated;
    float* up;
    std::byte* copies;
    std::byte* expanded;
  };

  const Output& output(std::size_t index) const;
  Space allocate_space(Arena& arena) const;
  Space space_of(const Block& block, int task) const;
  static cpu::Rows quantized_rows(const Block& block, const Space& space, const Projection& reader);
  /// Multiplies one strip, and returns what its epilogue starts from.
  static cpu::GateOperands products(const Block& block, const Space& space,
                                    const Projection& projection, std::int64_t column,
                                    std::int64_t width);

  void run_block(const Context& context, const Block& block) const;
  void stage_input(const Block& block, const Space& space, std::int64_t first,
                   std::int64_t rows) const;
  void write_strip(const Block& block, const Space& space, const Output& output,
                   std::int64_t column, std::int64_t width) const;

  const QuantizedLinearInputs& in_;
  RowGrid grid_;
  Slot y_;
  Slot scale_;
  std::optional<Projection> hidden_;
  std::array<std::optional<Output>, QuantizedLinearGroup::kMaxLayers> outputs_;
  std::size_t output_count_ = 0;
  std::int64_t height_ = 0;
  std::int64_t task_bytes_ = 0;
};

}  // namespace onepass
