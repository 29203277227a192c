// The three float formats in memory. Each reads and writes one whole chunk, at any alignment.
// Widening is exact. Narrowing rounds to nearest even, overflows to infinity and keeps the quiet
// NaNs that arithmetic makes.

#if defined(ONEPASS_CPU_FORMATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_FORMATS_INL_H_
#undef ONEPASS_CPU_FORMATS_INL_H_
#else
#define ONEPASS_CPU_FORMATS_INL_H_
#endif

#include <cstddef>
#include <cstdint>

#include "cpu/simd/sweep-inl.h"
#include "runtime/cpu_info.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Writes one vector. With `stream`, `to` must be aligned to a vector.
template <class V>
HWY_INLINE void put(V vector, std::byte* to, bool stream) {
  if (stream) {
    hn::Stream(hn::BitCast(F32(), vector), F32(), as<float>(to));
  } else {
    hn::StoreU(hn::BitCast(U8(), vector), U8(), as<std::uint8_t>(to));
  }
}

struct Float32 {
  static constexpr std::int64_t kSize = 4;

  static HWY_INLINE Vector widen(const std::byte* from) {
    return hn::BitCast(F32(), hn::LoadU(U8(), as<std::uint8_t>(from)));
  }

  static HWY_INLINE Floats read(const std::byte* from) {
    return floats(widen(from), widen(from + chunk()), widen(from + 2 * chunk()),
                  widen(from + 3 * chunk()));
  }

  static HWY_INLINE void write(Floats all, std::byte* to, bool stream) {
    put(part<0>(all), to, stream);
    put(part<1>(all), to + chunk(), stream);
    put(part<2>(all), to + 2 * chunk(), stream);
    put(part<3>(all), to + 3 * chunk(), stream);
  }
};

/// The encoding of a magnitude in an IEEE-like format with denormals, rounded to nearest even. The
/// magnitude must be finite and below 2^64.
template <int kMantissaBits, int kBias>
HWY_INLINE Ints small_float_bits(Vector magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr int kSmallestExponent = 127 + 1 - kBias;
  const Ints binade = bits_of(hn::Max(from_bits(hn::And(bits_of(magnitude), ints(0x7F800000))),
                                      from_bits(ints(kSmallestExponent << 23))));
  // Beside this power of two, one unit in the last place is the format's own.
  const Ints rounder = hn::Add(binade, ints(kDropped << 23));
  const Ints units = hn::Sub(bits_of(hn::Add(magnitude, from_bits(rounder))), rounder);
  return hn::Add(
      units, hn::Sub(hn::ShiftRight<kDropped>(binade), ints(kSmallestExponent << kMantissaBits)));
}

using HalfU16 = hn::Rebind<std::uint16_t, F32>;

HWY_INLINE hn::Vec<HalfU16> load_halves(const std::byte* from) {
  const hn::Repartition<std::uint8_t, HalfU16> bytes;
  return hn::BitCast(HalfU16(), hn::LoadU(bytes, as<std::uint8_t>(from)));
}

/// A 16-bit format, from its widen(address of one vector's elements) and narrow(two vectors).
template <class Codec>
struct Format16 {
  static constexpr std::int64_t kSize = 2;

  static HWY_INLINE Floats read(const std::byte* from) {
    return floats(Codec::widen(from), Codec::widen(from + 2 * lanes()),
                  Codec::widen(from + 4 * lanes()), Codec::widen(from + 6 * lanes()));
  }

  static HWY_INLINE void write(Floats all, std::byte* to, bool stream) {
    put(Codec::narrow(part<0>(all), part<1>(all)), to, stream);
    put(Codec::narrow(part<2>(all), part<3>(all)), to + chunk(), stream);
  }
};

struct Float16 : Format16<Float16> {
#if HWY_TARGET == HWY_SSE2
  // Without F16C. Highway's own emulation turns infinities and NaNs into finite values.
  static HWY_INLINE Vector widen(const std::byte* from) {
    const Ints half = hn::PromoteTo(I32(), load_halves(from));
    const Ints magnitude = hn::And(half, ints(0x7FFF));
    const Ints rebias = ints((127 - 15) << 23);
    Ints bits = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
    bits = hn::Add(bits, hn::IfThenElseZero(hn::Gt(magnitude, ints(0x7BFF)), rebias));
    const Vector denormal = hn::Mul(hn::ConvertTo(F32(), magnitude), hn::Set(F32(), 0x1p-24F));
    bits = hn::IfThenElse(hn::Lt(magnitude, ints(0x0400)), bits_of(denormal), bits);
    return from_bits(hn::Or(bits, hn::ShiftLeft<16>(hn::Xor(half, magnitude))));
  }

  static HWY_INLINE hn::Vec<I16> narrow(Vector first, Vector second) {
    const auto one = [](Vector vector) ONEPASS_LAMBDA {
      const Vector limited = hn::Min(hn::Abs(vector), hn::Set(F32(), 0x1p16F));
      const Ints encoding = hn::IfThenElse(hn::RebindMask(I32(), hn::IsNaN(vector)), ints(0x7E00),
                                           small_float_bits<10, 15>(limited));
      return hn::Or(encoding, hn::ShiftLeft<15>(hn::BroadcastSignBit(bits_of(vector))));
    };
    return hn::OrderedDemote2To(I16(), one(first), one(second));
  }
#else
  using Half = hn::Rebind<hwy::float16_t, F32>;

  static HWY_INLINE Vector widen(const std::byte* from) {
    return hn::PromoteTo(F32(), hn::BitCast(Half(), load_halves(from)));
  }

  static HWY_INLINE hn::Vec<U16> narrow(Vector first, Vector second) {
    return hn::Combine(U16(), hn::BitCast(HalfU16(), hn::DemoteTo(Half(), second)),
                       hn::BitCast(HalfU16(), hn::DemoteTo(Half(), first)));
  }

  /// Half-vector stores save joining the halves.
  static HWY_INLINE void write(Floats all, std::byte* to, bool stream) {
    if (stream) return Format16::write(all, to, true);
    const hn::Repartition<std::uint8_t, Half> bytes;
    const auto one = [&](Vector vector, std::int64_t index) ONEPASS_LAMBDA {
      hn::StoreU(hn::BitCast(bytes, hn::DemoteTo(Half(), vector)), bytes,
                 as<std::uint8_t>(to + 2 * index * lanes()));
    };
    one(part<0>(all), 0);
    one(part<1>(all), 1);
    one(part<2>(all), 2);
    one(part<3>(all), 3);
  }
#endif
};

struct BFloat16 : Format16<BFloat16> {
  static HWY_INLINE Vector widen(const std::byte* from) {
#if HWY_TARGET == HWY_AVX2
    // The load itself copies the elements into both 128-bit blocks, which leaves one shuffle.
    HWY_ALIGN static constexpr std::uint32_t kSpread[8] = {// NOLINT(modernize-avoid-c-arrays)
                                                           0x01008080, 0x03028080, 0x05048080,
                                                           0x07068080, 0x09088080, 0x0B0A8080,
                                                           0x0D0C8080, 0x0F0E8080};
    return hn::BitCast(F32(), hn::TableLookupBytesOr0(hn::LoadDup128(U8(), as<std::uint8_t>(from)),
                                                      hn::Load(U32(), kSpread)));
#elif ONEPASS_AVX512
    // One permutation puts each element in the upper half of a lane, and zeros the lower.
    const Ints order = hn::ShiftLeft<16>(hn::Iota(I32(), 0));
    return Vector{_mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(
        0xAAAAAAAA, order.raw, _mm512_castsi256_si512(load_halves(from).raw)))};
#else
    return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(I32(), load_halves(from))));
#endif
  }

  static HWY_INLINE hn::Vec<U16> narrow(Vector first, Vector second) {
#if HWY_TARGET == HWY_AVX2
    // Splits within 128-bit blocks, and restores the order once, after rounding.
    const hn::Repartition<std::uint64_t, F32> u64;
    const Bytes split = hn::Dup128VecFromValues(U8(), 0, 1, 4, 5, 8, 9, 12, 13,  //
                                                2, 3, 6, 7, 10, 11, 14, 15);
    const auto a = hn::BitCast(u64, hn::TableLookupBytes(hn::BitCast(U8(), first), split));
    const auto b = hn::BitCast(u64, hn::TableLookupBytes(hn::BitCast(U8(), second), split));
    const auto rounded = round(hn::BitCast(U16(), hn::InterleaveUpper(u64, a, b)),
                               hn::BitCast(U16(), hn::InterleaveLower(u64, a, b)));
    return hn::BitCast(U16(), hn::Per4LaneBlockShuffle<3, 1, 2, 0>(hn::BitCast(u64, rounded)));
#else
#if ONEPASS_AVX512
    // Not worth an instruction set of its own. The compiler does not know of the instruction here.
    if (HWY_LIKELY(rounds_to_bfloat16.load(std::memory_order_relaxed))) {
      hn::Vec<U16> both;
      asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.raw) : "v"(first.raw), "v"(second.raw));
      return both;
    }
#endif
    const auto a = hn::BitCast(U16(), first);
    const auto b = hn::BitCast(U16(), second);
    return round(hn::ConcatOdd(U16(), b, a), hn::ConcatEven(U16(), b, a));
#endif
  }

 private:
  /// Rounds float32s, given as their halves. Two saturations keep a NaN from carrying over.
  static HWY_INLINE hn::Vec<U16> round(hn::Vec<U16> high, hn::Vec<U16> low) {
    const auto one = hn::Set(U16(), 1);
    const auto carry = hn::ShiftRight<15>(hn::SaturatedSub(hn::OrAnd(low, high, one), one));
    const auto bounded = hn::Min(high, hn::Set(U16(), 0xFFFE));
    return hn::BitCast(U16(),
                       hn::SaturatedAdd(hn::BitCast(I16(), bounded), hn::BitCast(I16(), carry)));
  }
};

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
