#pragma once

// What the Cube core and the two vector cores of one AI core agree on for DynamicRNNV2.
//
// They take a band of up to 16 sequences through all its steps. At step s:
//
//   vector cores                          Cube core
//   h(s) to the workspace, kOperands  ->  h(s) times weight_hidden
//   gates(s), giving h(s + 1)         <-  kProducts
//                                         x(s + 1) times weight_input, while the gates run
//
// The products of x, and int8's quantized x, have two buffers each, used in turn.

#include "kernel_operator.h"
#include "kernels/tiles.h"

namespace onepass::ascend::kernel {

struct RnnTensors {
  GM_ADDR x;
  GM_ADDR weight_input;
  GM_ADDR weight_hidden;
  GM_ADDR b;
  GM_ADDR seq_length;
  GM_ADDR init_h;
  GM_ADDR init_c;
  GM_ADDR y;
  GM_ADDR output_h;
  GM_ADDR output_c;
  GM_ADDR i;
  GM_ADDR j;
  GM_ADDR f;
  GM_ADDR o;
  GM_ADDR tanhc;
  GM_ADDR workspace;
};

/// Cross-core flags, and the modes that they are set in.
constexpr uint16_t kOperands = 0;
constexpr uint16_t kProducts = 1;
constexpr uint16_t kWeightsQuantized = 2;
constexpr uint8_t kAllVectorCores = 0;
constexpr uint8_t kCubeAndVector = 2;

/// The length of a sequence whose seq_length is not from 0 to T.
constexpr int32_t kBadLength = -1;

class Exchange {
 public:
  __aicore__ inline Exchange(const RnnTiling& tiling, const RnnTensors& tensors, int64_t ai_core)
      : tiling_(tiling),
        tensors_(tensors),
        own_(tensors.workspace + tiling.places.shared_bytes + ai_core * tiling.places.core_bytes),
        row_(ai_core * tiling.band_rows) {}

  /// Bands are dealt to the AI cores in turn.
  __aicore__ inline Band band() const {
    return {row_, at_most(tiling_.band_rows, tiling_.batch - row_)};
  }
  __aicore__ inline void advance() { row_ += AscendC::GetBlockNum() * tiling_.band_rows; }

  __aicore__ inline int32_t length_of(int64_t sequence) const {
    if (tiling_.seq_length == kAbsent) return tiling_.steps;
    const int64_t length = tiling_.seq_length == kInt32 ? stored_length<int32_t>(sequence)
                                                        : stored_length<int64_t>(sequence);
    return length < 0 || length > tiling_.steps ? kBadLength : static_cast<int32_t>(length);
  }

  /// The band ends with its longest sequence.
  __aicore__ inline int32_t steps() const {
    int32_t longest = 0;
    for (int32_t row = 0; row < band().rows; ++row) {
      const int32_t length = length_of(row_ + row);
      longest = length > longest ? length : longest;
    }
    return longest;
  }

  /// In reverse, a shorter sequence keeps its initial state until time reaches its end.
  __aicore__ inline int32_t time_of(int32_t step, int32_t steps) const {
    return tiling_.reverse != 0 ? steps - 1 - step : step;
  }

  /// [parts, band_rows, H], in the Cube's type
  __aicore__ inline GM_ADDR h() const { return own_; }
  /// [band_rows, I], int8
  __aicore__ inline GM_ADDR quantized_x(int32_t step) const {
    return own_ + tiling_.places.quantized_x +
           int64_t{step % 2} * tiling_.band_rows * tiling_.inputs;
  }
  /// Each is [band_rows, sums_stride], in float32 or int32.
  __aicore__ inline GM_ADDR input_sums(int32_t step) const { return sums(step % 2); }
  __aicore__ inline GM_ADDR hidden_sums() const { return sums(2); }

  /// [I + H, 4H], int8: weight_input and then weight_hidden
  __aicore__ inline GM_ADDR quantized_weights(int32_t row) const {
    return tensors_.workspace + int64_t{row} * kGates * tiling_.units;
  }
  /// [2, 4H], float32
  __aicore__ inline GM_ADDR weight_scales(int32_t matrix) const {
    return tensors_.workspace + tiling_.places.weight_scales +
           int64_t{matrix} * kGates * tiling_.units * kFloatBytes;
  }

 private:
  template <class T>
  __aicore__ inline int64_t stored_length(int64_t sequence) const {
    AscendC::GlobalTensor<T> lengths;
    lengths.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(tensors_.seq_length));
    return lengths.GetValue(sequence);
  }

  __aicore__ inline GM_ADDR sums(int64_t index) const {
    return own_ + tiling_.places.sums +
           index * tiling_.band_rows * tiling_.sums_stride * kFloatBytes;
  }

  const RnnTiling& tiling_;
  const RnnTensors& tensors_;
  GM_ADDR own_;
  int64_t row_;
};

}  // namespace onepass::ascend::kernel
