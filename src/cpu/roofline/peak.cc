// The loop behind the benchmark's peak rate.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/roofline/peak.cc"
#include <hwy/foreach_target.h>

#include <array>
#include <numeric>

#include "cpu/gemm/amx_unit.h"
#include "cpu/gemm/dot-inl.h"
#include "cpu/roofline/peak.h"
#include "cpu/simd/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

#if ONEPASS_AVX512
void spend_on_tiles(std::int64_t count) {
  // Zeros would let the unit draw less power than real weights do.
  std::array<std::uint8_t, kTileRows * kTileBytes> operand{};
  std::iota(operand.begin(), operand.end(), 0);
  AmxUnit::configure(tile_config(kTileRows));
  AmxUnit::load<4>(operand.data(), kTileBytes);
  AmxUnit::load<6>(operand.data(), kTileBytes);
  for (; count > 0; count -= 4 * kTileRows * kTileBytes * kPanel) {
    AmxUnit::dot<0, 4, 6>();
    AmxUnit::dot<1, 4, 6>();
    AmxUnit::dot<2, 4, 6>();
    AmxUnit::dot<3, 4, 6>();
  }
  AmxUnit::release();
}
#endif

template <class Format>
float spend_on_vectors(std::int64_t count, bool int8) {
  HWY_ALIGN std::byte operands[4 * kMaxChunk]{};  // NOLINT(modernize-avoid-c-arrays)
  const auto unknown = [&]() ONEPASS_LAMBDA {
    asm volatile("" : : "r"(operands) : "memory");
    return Float32::read(operands);
  };
  Floats a = unknown();
  Floats b = unknown();
  Floats c = unknown();
  const auto dots = [&](Floats sums, const std::byte* quantized) ONEPASS_LAMBDA {
    const auto one = [&](Vector sum, std::int64_t index) ONEPASS_LAMBDA {
      return from_bits(
          dot<Format>(bits_of(sum), Format::stored(operands + index * chunk(), 0), quantized));
    };
    return floats(one(part<0>(sums), 0), one(part<1>(sums), 1), one(part<2>(sums), 2),
                  one(part<3>(sums), 3));
  };
  // VNNI's one instruction wants more sums in flight, and no loads beside them. The other
  // instruction sets' products would be moved out of the loop if their operands were known to stay
  // the same.
  constexpr bool kFused = HWY_ARCH_X86 && Format::kDot;
  for (; int8 && count > 0; count -= (kFused ? 12 : 8) * chunk()) {
    if constexpr (!kFused) asm volatile("" : : "r"(operands) : "memory");
    a = dots(a, operands);
    b = dots(b, operands + 4);
    if constexpr (kFused) c = dots(c, operands + 8);
  }
  for (; count > 0; count -= 3 * chunk()) {
    a = mul_add(a, 0.5F, 1.0F);
    b = mul_add(b, 0.5F, 1.0F);
    c = mul_add(c, 0.5F, 1.0F);
  }
  return sum_of(add(add(a, b), c));
}

float spend_multiply_adds(std::int64_t count, bool int8) {
  float result = 0;
#if ONEPASS_AVX512
  if (int8 && active_instruction_set().int8 == Int8Unit::kAmx) {
    spend_on_tiles(count);
    return result;
  }
#endif
  with_int8([&]<class Format>(Format)
                ONEPASS_LAMBDA { result = spend_on_vectors<Format>(count, int8); });
  return result;
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

float spend_multiply_adds(std::int64_t count, bool int8) {
  return ONEPASS_DISPATCH(spend_multiply_adds)(count, int8);
}

}  // namespace onepass::cpu
#endif
