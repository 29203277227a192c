// Exact int8 dot products, four quantized values to a lane.
//
// Without VNNI, x86's fast way adds two products in 16 bits, where they can saturate. A stored
// weight is at most 255, so two inputs are safe if their sum is within 128. In a row scaled to its
// largest value few pairs are not: their second input spills into a list, and is multiplied alone.

#if defined(ONEPASS_CPU_DOT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_DOT_INL_H_
#undef ONEPASS_CPU_DOT_INL_H_
#else
#define ONEPASS_CPU_DOT_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/gemm/arm_instructions.h"
#include "cpu/gemm/gemm_kernels.h"
#include "cpu/gemm/int4.h"
#include "cpu/simd/sweep-inl.h"
#include "runtime/instruction_set.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Whether these vectors may come with a dot-product instruction that the compiler does not assume.
inline constexpr bool kMayHaveDot = HWY_TARGET != HWY_SSE2 && !HWY_TARGET_IS_SVE;

/// The formats of int8 weights: for a processor with that instruction, and for one without.
template <bool kHasDot>
struct Int8 {
  static constexpr std::int64_t kSize = 4;  ///< A lane takes four quantized values at a time.
  static constexpr bool kDot = kHasDot;
  static constexpr bool kSpills = HWY_ARCH_X86 && kMayHaveDot && !kHasDot;
  static constexpr int kQuads = 1;  ///< in a lane's four bytes

  /// One of those quads, as int8 panels store it.
  static HWY_INLINE Bytes stored(const std::byte* weights, int /*quad*/) {
    return hn::Load(U8(), as<std::uint8_t>(weights));
  }
};

template <class Base>
struct Int4 : Base {
  static constexpr int kQuads = 2;

  static HWY_INLINE Bytes stored(const std::byte* weights, int quad) {
    const auto levels = hn::LoadDup128(U8(), as<std::uint8_t>(kStoredLevels.data()));
    const auto pairs = hn::BitCast(I16(), Base::stored(weights, 0));
    const auto indices = hn::BitCast(U8(), quad == 0 ? pairs : hn::ShiftRight<4>(pairs));
    return hn::TableLookupBytes(levels, hn::And(indices, hn::Set(U8(), 15)));
  }

 private:
  alignas(16) static constexpr auto kStoredLevels = [] {
    std::array<std::byte, kInt4Levels.size()> bytes{};
    for (std::size_t index = 0; index < bytes.size(); ++index) {
      bytes[index] = static_cast<std::byte>(kInt4Levels[index] + 128);
    }
    return bytes;
  }();
};

template <class Format>
inline constexpr bool kIsInt4 = requires { requires Format::kQuads == 2; };

template <class Format>
inline constexpr bool kIsInt8 = requires { Format::kSpills; };

/// Calls body(format) with the format for the active instruction set.
template <class Body>
HWY_INLINE void with_int8(const Body& body) {
  if constexpr (kMayHaveDot) {
    if (active_instruction_set().int8 != Int8Unit::kPlain) return body(Int8<true>());
  }
  body(Int8<false>());
}

/// What a stored weight exceeds its quantized value by, as `dot` sees it.
inline constexpr std::int32_t kWeightOffset = HWY_ARCH_X86 ? 128 : 0;

/// Adds to each lane the product of its four stored weights and the four bytes at `quantized`.
template <class Format>
HWY_INLINE Ints dot(Ints sums, Bytes stored, const void* quantized) {
  std::int32_t quad = 0;
  std::memcpy(&quad, quantized, sizeof(quad));
  const auto signed_values = hn::BitCast(I8(), ints(quad));
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // Through intrinsics, GCC 12 holds each sum twice, as lanes of 32 and of 64 bits. A tile of them
  // then outgrows the registers.
  if constexpr (!Format::kDot) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(I16(), stored, signed_values);
    const Ints quads = hn::WidenMulPairwiseAdd(I32(), pairs, hn::Set(I16(), 1));
    asm("vpaddd %1, %0, %0" : "+v"(sums.raw) : "v"(quads.raw));
  } else if constexpr (ONEPASS_AVX512) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(stored.raw), "v"(signed_values.raw));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(stored.raw), "v"(signed_values.raw));
  }
  return sums;
#elif HWY_ARCH_X86
  return hn::SumOfMulQuadAccumulate(I32(), stored, signed_values, sums);
#else
  const auto centered = hn::BitCast(I8(), hn::Xor(stored, hn::Set(U8(), 0x80)));
#if !HWY_TARGET_IS_SVE
  if constexpr (Format::kDot) {
    asm inline(ONEPASS_ARM_SDOT : "+w"(sums.raw) : "w"(centered.raw), "w"(signed_values.raw));
    return sums;
  }
#endif
  return hn::SumOfMulQuadAccumulate(I32(), centered, signed_values, sums);
#endif
}

/// A finished sum as floats.
template <class Format>
HWY_INLINE Vector float_of(Ints sums) {
#if HWY_ARCH_X86
  // Keeps this view of the lanes out of the loop before it.
  if constexpr (Format::kDot) asm volatile("" : "+v"(sums.raw));
#endif
  return hn::ConvertTo(F32(), sums);
}

/// Sets a row's offset and takes out its spills. Its quantized values must be padded with zeros.
template <class Format>
HWY_INLINE void finish_quantized_as(QuantizedRow& row, std::int64_t depth) {
  auto* quantized = as<std::int8_t>(row.quantized());
  auto* spills = as<Spill>(row.quantized() + padded_depth(depth));
  std::int32_t count = 0;
  Ints total = ints(0);
  // Spills are listed for so many values at a time, as a branch for each chunk would often go
  // wrong.
  constexpr std::int64_t kListed = 256;
  for (std::int64_t first = 0; kWeightOffset != 0 && first < depth; first += kListed) {
    HWY_ALIGN std::int32_t quads[kListed / 4];  // NOLINT(modernize-avoid-c-arrays)
    std::uint64_t spilled = 0;
    for (std::int64_t index = 0; index < std::min(kListed, depth - first); index += chunk()) {
      const auto all = hn::Load(I8(), quantized + first + index);
      const auto pairs = hn::SatWidenMulPairwiseAdd(I16(), hn::Set(U8(), 1), all);
      total = hn::Add(total, hn::WidenMulPairwiseAdd(I32(), pairs, hn::Set(I16(), 1)));
#if HWY_ARCH_X86
      if constexpr (Format::kSpills) {
        const auto second =
            hn::IfThenElseZero(hn::Gt(hn::Abs(pairs), hn::Set(I16(), 128)), hn::Set(I16(), -256));
        const Ints taken = hn::And(hn::BitCast(I32(), all), hn::BitCast(I32(), second));
        hn::Store(hn::Xor(all, hn::BitCast(I8(), taken)), I8(), quantized + first + index);
        hn::Store(taken, I32(), quads + index / 4);
        spilled |= hn::BitsFromMask(I32(), hn::Ne(taken, ints(0))) << (index / 4);
      }
#endif
    }
    for (; spilled != 0; spilled &= spilled - 1) {
      const int quad = std::countr_zero(spilled);
      spills[count++] = {static_cast<std::int32_t>(first / 4 + quad), quads[quad]};
    }
  }
  // The product's sums may wrap around on the way, and so may this.
  row.offset =
      static_cast<std::int32_t>(std::int64_t{-kWeightOffset} * hn::ReduceSum(I32(), total));
  row.spills = count;
}

HWY_INLINE void finish_quantized(QuantizedRow& row, std::int64_t depth) {
  with_int8([&]<class Format>(Format) ONEPASS_LAMBDA { finish_quantized_as<Format>(row, depth); });
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
