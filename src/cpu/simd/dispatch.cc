#define ONEPASS_WITH_DOT_TARGETS
#include "cpu/simd/dispatch.h"

#include <hwy/detect_targets.h>

namespace onepass::cpu {

bool is_compiled(Target target) {
  constexpr std::array kHighwayTargets{
      HWY_SSE2, HWY_AVX2, HWY_AVX3, HWY_AVX3_DL, HWY_NEON_WITHOUT_AES, HWY_NEON_BF16, HWY_SVE};
  return (HWY_TARGETS & kHighwayTargets[static_cast<std::size_t>(target)]) != 0;
}

}  // namespace onepass::cpu
