#pragma once

// What the kernels that quantize share.

#include "kernel_operator.h"
#include "kernels/buffers.h"
#include "kernels/encoders.h"

namespace onepass::ascend::kernel {

struct QuantTensors {
  GM_ADDR x1;
  GM_ADDR x2;
  GM_ADDR gamma;
  GM_ADDR smooth1;
  GM_ADDR smooth2;
  GM_ADDR beta;
  GM_ADDR y1;
  GM_ADDR y2;
  GM_ADDR y3;
  GM_ADDR y4;
  GM_ADDR x;
  GM_ADDR scale1;
  GM_ADDR scale2;
  GM_ADDR workspace;
};

/// Below this absolute maximum, a row counts as zeros.
constexpr float kSmallestAbsmax = 1e-30F;
constexpr float kLargestInt8 = 127;

struct RowScale {
  float scale;
  float multiplier;  ///< 0 for a row whose quantized values are all 0
};

/// The larger of two absolute maxima, or the new one if that is not finite.
__aicore__ inline float larger_absmax(float known, float found) {
  return found > known || !is_finite(found) ? found : known;
}

__aicore__ inline RowScale scale_for(float absmax, float largest_quantized) {
  // Times zero, a maximum that is too small gives 0, and one that is not finite gives NaN.
  if (!is_finite(absmax) || absmax < kSmallestAbsmax) return {absmax * 0, 0};
  return {absmax / largest_quantized, largest_quantized / absmax};
}

/// Brings values into the range of the quantized type.
__aicore__ inline void apply_scale(const Floats& to, const Floats& from, const RowScale& scale,
                                   int32_t count) {
  if (scale.multiplier == 0) {
    AscendC::Duplicate(to, 0.0F, count);
  } else {
    AscendC::Muls(to, from, scale.multiplier, count);
  }
}

}  // namespace onepass::ascend::kernel
