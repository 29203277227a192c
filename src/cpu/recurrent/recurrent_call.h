#pragma once

// One call of a recurrent layer, after its arguments have been checked.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/recurrent/cell_kernels.h"
#include "cpu/recurrent/recurrent_layer.h"
#include "runtime/team.h"

namespace onepass {

/// x, y and the gates are [T, B, ...] here, whatever batch_first says.
struct RecurrentCall {
  RecurrentInputs in;
  RecurrentResults<Tensor> out;
  std::array<Tensor, 5> gates{};  ///< i, f, g, o and tanh(c): all or none
  /// For packed rows: where each step starts. x, y and the tape then have one stride for their
  /// first two axes, and no padding.
  const std::int64_t* starts = nullptr;
  /// For training, one for each direction. A row has four gates, then an LSTM's c before the step,
  /// and then the h before it.
  std::array<Tensor, 2> tapes{};

  bool keeps_gates() const { return gates[0] || tapes[0]; }
};

inline std::int64_t taped_h_column(const LayerShape& layer) {
  return (layer.is_lstm() ? 5 : 4) * layer.order.units;
}

struct Sequence {
  std::int64_t index;
  std::int64_t length;
};

/// A chain is one direction of one group of sequences. Chains are independent.
struct RecurrentPlan {
  Teams teams;
  std::int64_t groups;
  std::int64_t group_size;  ///< at most
  std::int64_t block_rows;  ///< the most rows of x whose product is taken at once
};

/// `total` is the sum of the lengths, and `longest` the largest.
RecurrentPlan plan_recurrent(const LayerShape& layer, const Shape& x, std::int64_t total,
                             std::int64_t longest, const Context& context);

/// A team's scratch.
struct ChainSpace {
  /// What only one slice uses.
  struct Own {
    cpu::Table from_h;
    cpu::Table gates;
    float* row;            ///< of x, on its way to int8
    std::byte* quantized;  ///< h as quantized rows
  };

  ChainSpace(const LayerShape& layer, const RecurrentPlan& plan, bool keeps_gates, Arena& arena);

  Own own(int slice) const;

  std::byte* x;  ///< a block's rows, as the product wants them
  std::int64_t x_stride;
  cpu::Table from_x;
  std::array<cpu::Table, 2> h;  ///< before even and odd steps
  cpu::Table cell;
  cpu::Table middle;  ///< between a step's two products
  std::int64_t quantized_stride;

 private:
  Own allocate_own(Arena& arena) const;

  std::int64_t rows_;
  std::int64_t gate_floats_;
  std::int64_t row_floats_;
  std::byte* own_;
  std::int64_t own_bytes_;
};

/// Runs one chain. `sequences` is the group's, longest first.
void run_chain(const PackedLayer& layer, const RecurrentCall& call, const RecurrentPlan& plan,
               const ChainSpace& space, int direction, std::span<const Sequence> sequences,
               Member& member);

/// Checks the lengths, plans and launches. `layer` is called only if the call is to run.
void launch_recurrent(const LayerShape& shape, const RecurrentCall& call,
                      std::string_view lengths_name, FunctionRef<const PackedLayer*&> layer,
                      const Context& context);

}  // namespace onepass
