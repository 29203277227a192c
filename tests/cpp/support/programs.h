#pragma once

// Programs for tests: random ones, and transformer layers of any size.

#include <vector>

#include "cpu/program/program.h"
#include "support/array.h"

namespace onepass::testing {

/// What a layer was packed from.
struct LayerWeights {
  Array weight;  ///< int8
  Array bias;
  Array scale;
  Array smooth;
  bool rotate;
};

/// A program, and the tensors of one call.
struct ProgramCall {
  std::vector<program::Step> steps;
  std::vector<program::Result> results;
  std::vector<program::Columns> values;  ///< all of them, whole
  std::vector<LayerWeights> layers;      ///< step by step; an MLP's are up, gate and down
  std::vector<Array> rows;
  std::vector<Array> operands;
  Array lengths;
  Array positions;

  program::Program compile() const;
  /// The rows, the operands, the lengths and the positions.
  std::vector<Array> tensors() const;
  /// Takes views of those apart again.
  program::Inputs inputs(const std::vector<ConstTensor>& views) const;
  std::vector<TensorType> result_types() const;

  /// Calls body(program, inputs, outputs), and returns the outputs.
  std::vector<Array> run_with(
      FunctionRef<const program::Program&, const program::Inputs&, std::span<const Tensor>> body)
      const;
  std::vector<Array> run(const Context& context = {}) const;
};

/// Any steps over any columns, batched or packed, with up to `longest` tokens in a sequence.
ProgramCall random_program(Random& random, std::int64_t sequences, std::int64_t longest);

struct LayerSizes {
  std::int64_t width;
  int heads;
  int kv_heads;
  std::int64_t hidden;
  /// Like Llama, with a rotary embedding and a gate. Otherwise it is like BERT.
  bool is_decoder;
};

ProgramCall transformer_layer(Random& random, const LayerSizes& sizes, std::int64_t sequences,
                              std::int64_t tokens);

}  // namespace onepass::testing
