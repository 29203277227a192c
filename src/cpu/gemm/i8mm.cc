// The int8 product with Arm's SMMLA, which multiplies two rows by two columns over eight values of
// k. Interleaving two quads of a panel gives it the columns, so the weights need no other packing.

#include "cpu/gemm/gemm_kernels.h"

#if defined(__aarch64__)

#include <arm_neon.h>

#include <algorithm>
#include <array>

#include "cpu/gemm/arm_instructions.h"

namespace onepass::cpu {
namespace {

constexpr std::size_t kTileColumns = 8;
constexpr std::int64_t kLine = 4 * kPanel;

int32x4_t add_products(int32x4_t sums, int8x16_t rows, int32x4_t columns) {
  asm inline(ONEPASS_ARM_SMMLA : "+w"(sums) : "w"(rows), "w"(columns));
  return sums;
}

/// Four columns of one quad, without the 128 that they are stored with.
int32x4_t quads_at(const std::byte* weights) {
  const uint8x16_t stored = vld1q_u8(reinterpret_cast<const std::uint8_t*>(weights));
  return vreinterpretq_s32_u8(veorq_u8(stored, vdupq_n_u8(0x80)));
}

/// Pairs of rows from `first` on. Past the last row, that row is computed again.
template <std::size_t kPairs>
void sum_tile(const Rows& rows, const Panels& panels, const Product& product, std::int64_t first,
              std::int64_t column) {
  std::array<const std::byte*, 2 * kPairs> left{};
  const auto row_of = [&](std::size_t index) {
    return std::min(first + static_cast<std::int64_t>(index), rows.count - 1);
  };
  for (std::size_t i = 0; i < left.size(); ++i) left[i] = rows.data + row_of(i) * rows.stride;
  int32x4_t sums[kPairs][kTileColumns / 2] = {};  // NOLINT(modernize-avoid-c-arrays)
  const std::byte* weights = panels.data + column / kPanel * panels.stride + column % kPanel * 4;
  // An odd quad reads on into the next panel or the slack, and meets the rows' zeros there.
  for (std::int64_t k = 0; k < panels.depth; k += 8, weights += 2 * kLine) {
    const auto eight = [&](std::size_t row) {
      return vld1_s8(reinterpret_cast<const std::int8_t*>(left[row] + sizeof(QuantizedRow) + k));
    };
#pragma GCC unroll 2
    for (std::size_t half = 0; half < 2; ++half) {
      const int32x4_t early = quads_at(weights + 16 * half);
      const int32x4_t late = quads_at(weights + 16 * half + kLine);
#pragma GCC unroll 4
      for (std::size_t pair = 0; pair < kPairs; ++pair) {
        const int8x16_t both = vcombine_s8(eight(2 * pair), eight(2 * pair + 1));
        int32x4_t* const own = sums[pair] + 2 * half;
        own[0] = add_products(own[0], both, vzip1q_s32(early, late));
        own[1] = add_products(own[1], both, vzip2q_s32(early, late));
      }
    }
  }
#pragma GCC unroll 8
  for (std::size_t row = 0; row < left.size(); ++row) {
    const float scale = reinterpret_cast<const QuantizedRow*>(left[row])->scale;
#pragma GCC unroll 2
    for (std::size_t half = 0; half < 2; ++half) {
      const int64x2_t a = vreinterpretq_s64_s32(sums[row / 2][2 * half]);
      const int64x2_t b = vreinterpretq_s64_s32(sums[row / 2][2 * half + 1]);
      const int32x4_t sum =
          vreinterpretq_s32_s64(row % 2 == 0 ? vzip1q_s64(a, b) : vzip2q_s64(a, b));
      const std::int64_t at = column + 4 * static_cast<std::int64_t>(half);
      const float32x4_t scaled = vmulq_f32(vcvtq_f32_s32(sum), vld1q_f32(panels.scales + at));
      vst1q_f32(product.data + row_of(row) * product.stride + (at - product.first),
                vfmaq_n_f32(vld1q_f32(panels.bias + at), scaled, scale));
    }
  }
}

}  // namespace

void multiply_i8mm(const Rows& rows, const Panels& panels, const Product& product) {
  for (std::int64_t column = product.first; column < product.last;
       column += std::int64_t{kTileColumns}) {
    std::int64_t row = 0;
    for (; rows.count - row > 4; row += 8) sum_tile<4>(rows, panels, product, row, column);
    if (row < rows.count) sum_tile<2>(rows, panels, product, row, column);
  }
}

}  // namespace onepass::cpu

#endif
