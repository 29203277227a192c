#pragma once

// DynamicRNNV2's arguments in the terms of the LSTM that it is.

#include "base/strided.h"
#include "onepass/recurrent.h"

namespace onepass {

inline LstmWeights lstm_weights(const DynamicRnnV2Inputs& in) {
  return {swap_first_axes(in.weight_input), swap_first_axes(in.weight_hidden), in.b};
}

inline LstmOptions lstm_options(const DynamicRnnV2Options& options) {
  return {options.direction, options.gate_order == "ijfo" ? "igfo" : "ifgo", options.forget_bias,
          options.quantize};
}

inline RecurrentInputs step_inputs(const DynamicRnnV2Inputs& in) {
  return {in.x, in.seq_length, in.init_h, in.init_c};
}

}  // namespace onepass
