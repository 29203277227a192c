#pragma once

// LSTM and GRU as a float64 loop, one sequence and one step at a time.

#include <string>
#include <vector>

#include "support/array.h"

namespace onepass::testing {

/// A layer and one call of it. Weights have their D axis.
struct Recurrent {
  std::string gate_order;  ///< four letters make an LSTM, and three a GRU
  Direction direction = Direction::kForward;
  double forget_bias = 0;
  bool linear_before_reset = true;
  bool quantize = false;
  Array weight_ih{}, weight_hh{}, bias_ih{}, bias_hh{}, weight_hr{};
  Array x{}, lengths{}, h0{}, c0{};

  bool is_lstm() const { return gate_order.size() == 4; }
};

struct RecurrentValues {
  Values y, h, c;
  std::array<Values, 5> gates;  ///< i, g, f, o, tanh(c); for one direction
};

/// With `quantize`, every row of weights, x and h is rounded to int8 before its product.
RecurrentValues recurrent_reference(const Recurrent& call);

/// Rounds a row to 255 levels of its largest magnitude.
Values through_int8(Values row);

}  // namespace onepass::testing
