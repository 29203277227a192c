// The quantized formats. An encoder turns one chunk of v * multiplier, which must not pass the
// format's Q by more than rounding, into one vector of bytes.

#if defined(ONEPASS_CPU_ENCODERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_ENCODERS_INL_H_
#undef ONEPASS_CPU_ENCODERS_INL_H_
#else
#define ONEPASS_CPU_ENCODERS_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "cpu/simd/storage-inl.h"
#include "onepass/quant.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Narrows function(part) of each part to bytes, in order, saturating as signed values.
template <class Function>
HWY_INLINE Bytes narrow_to_bytes(U8 /*d*/, Floats all, const Function& function) {
  const Ints a = function(part<0>(all));
  const Ints b = function(part<1>(all));
  const Ints c = function(part<2>(all));
  const Ints d = function(part<3>(all));
#if HWY_TARGET == HWY_AVX2
  // Packs within 128-bit blocks, and restores the order once.
  HWY_ALIGN static constexpr std::int32_t kOrder[8] = {
      0, 4, 1, 5, 2, 6, 3, 7};  // NOLINT(modernize-avoid-c-arrays)
  const auto packed = hn::ReorderDemote2To(I8(), hn::ReorderDemote2To(I16(), a, b),
                                           hn::ReorderDemote2To(I16(), c, d));
  return hn::BitCast(
      U8(), hn::TableLookupLanes(hn::BitCast(I32(), packed), hn::SetTableIndices(I32(), kOrder)));
#else
  return hn::BitCast(U8(), hn::OrderedDemote2To(I8(), hn::OrderedDemote2To(I16(), a, b),
                                                hn::OrderedDemote2To(I16(), c, d)));
#endif
}

#if ONEPASS_AVX512
/// A Short's quantized values fill a quarter of a vector, on which arithmetic is that much quicker.
using ShortBytes = hn::Rebind<std::uint8_t, F32>;

template <class Function>
HWY_INLINE hn::Vec<ShortBytes> narrow_to_bytes(ShortBytes d, Floats all, const Function& function) {
  return hn::BitCast(d, hn::DemoteTo(hn::RebindToSigned<ShortBytes>(), function(part<0>(all))));
}
#else
using ShortBytes = U8;
#endif

/// The vector that holds a position's quantized values.
HWY_INLINE U8 quantized_tag(Whole /*at*/) { return {}; }
HWY_INLINE U8 quantized_tag(Pair /*at*/) { return {}; }
HWY_INLINE ShortBytes quantized_tag(Short /*at*/) { return {}; }

/// 0x80 where the value is negative. Saturation keeps the sign of a float's bits.
template <class D>
HWY_INLINE hn::Vec<D> sign_bits(D d, Floats all) {
  return hn::And(narrow_to_bytes(d, all, [](Vector v) ONEPASS_LAMBDA { return bits_of(v); }),
                 hn::Set(d, 0x80));
}

template <class D>
HWY_INLINE hn::Vec<D> encode_integer(D d, Floats v, float multiplier) {
  const Floats rounded = mul_add(v, multiplier, kRounder);
#if ONEPASS_AVX512
  // The lower half of each lane holds its quantized value already.
  if constexpr (!std::is_same_v<D, U8>) {
    return hn::TruncateTo(d, hn::BitCast(U32(), part<0>(rounded)));
  } else {
    const auto halves = [](Vector first, Vector second) ONEPASS_LAMBDA {
      return hn::ConcatEven(I16(), hn::BitCast(I16(), second), hn::BitCast(I16(), first));
    };
    return hn::BitCast(U8(), hn::OrderedDemote2To(I8(), halves(part<0>(rounded), part<1>(rounded)),
                                                  halves(part<2>(rounded), part<3>(rounded))));
  }
#else
  return narrow_to_bytes(d, rounded, [](Vector vector) ONEPASS_LAMBDA {
    return hn::Sub(bits_of(vector), bits_of(hn::Set(F32(), kRounder)));
  });
#endif
}

/// Two quantized values a byte, in the lower half of the result.
template <class D>
HWY_INLINE hn::Vec<D> encode_int4(D d, Floats v, float multiplier) {
  const auto pairs = hn::BitCast(hn::Repartition<std::uint16_t, D>(),
                                 hn::And(encode_integer(d, v, multiplier), hn::Set(d, 0x0F)));
  const auto joined = hn::BitCast(d, hn::Or(pairs, hn::ShiftRight<4>(pairs)));
  return hn::ConcatEven(d, joined, joined);
}

template <int kMantissaBits, int kBias, class D>
HWY_INLINE hn::Vec<D> encode_float8(D d, Floats v, float multiplier) {
  const Floats scaled = mul(v, multiplier);
  return hn::Or(sign_bits(d, scaled), narrow_to_bytes(d, scaled, [](Vector vector) ONEPASS_LAMBDA {
                  return small_float_bits<kMantissaBits, kBias>(hn::Abs(vector));
                }));
}

/// HiFloat8 keeps 3 mantissa bits while |exponent| <= 3, 2 up to 7, 1 up to 15, and none from -16
/// to -22. Ties round away from zero, so only the top four mantissa bits of a value matter.
template <class D>
HWY_INLINE hn::Vec<D> encode_hifloat8(D d, Floats v, float multiplier) {
  const hn::RebindToSigned<D> i8;
  const Floats scaled = mul(v, multiplier);
  auto exponent =
      hn::BitCast(i8, narrow_to_bytes(d, scaled, [](Vector vector) ONEPASS_LAMBDA {
                    return hn::Sub(hn::ShiftRight<23>(magnitude_bits(vector)), ints(127));
                  }));
  auto top = narrow_to_bytes(d, scaled, [](Vector vector) ONEPASS_LAMBDA {
    return hn::And(hn::ShiftRight<19>(bits_of(vector)), ints(15));
  });
  const auto below = [&](std::int8_t limit) ONEPASS_LAMBDA {
    return hn::RebindMask(d, hn::Lt(exponent, hn::Set(i8, limit)));
  };
  const auto size = [&]() ONEPASS_LAMBDA {
    return hn::Min(hn::BitCast(d, hn::Abs(exponent)), hn::Set(d, 15));
  };
  const auto is_zero = below(-23);

  // Add half a unit in the last place; a carry moves on to the next power of two.
  const auto halves = hn::Dup128VecFromValues(d, 1, 1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 4, 4, 4, 4, 4);
  top =
      hn::Add(top, hn::IfThenElse(below(-15), hn::Set(d, 8), hn::TableLookupBytes(halves, size())));
  const auto carries = hn::Gt(hn::BitCast(i8, top), hn::Set(i8, 15));
  exponent = hn::Sub(exponent, hn::VecFromMask(i8, carries));
  top = hn::IfThenZeroElse(hn::RebindMask(d, carries), top);

  // By |exponent|: the encoding of the power of two itself, and the bit of the exponent's sign.
  const auto powers = hn::Dup128VecFromValues(d, 0x08, 0x10, 0x20, 0x28, 0x40, 0x44, 0x48, 0x4C,
                                              0x60, 0x62, 0x64, 0x66, 0x68, 0x6A, 0x6C, 0x6E);
  const auto signs = hn::Dup128VecFromValues(d, 0, 8, 16, 16, 16, 16, 16, 16,  //
                                             16, 16, 16, 16, 16, 16, 16, 16);
  const auto index = size();
  const auto mantissa = hn::IfThenElse(
      hn::Lt(index, hn::Set(d, 4)), hn::ShiftRight<1>(top),
      hn::IfThenElse(hn::Lt(index, hn::Set(d, 8)), hn::ShiftRight<2>(top), hn::ShiftRight<3>(top)));
  const auto normal = hn::Or3(hn::TableLookupBytes(powers, index), mantissa,
                              hn::IfThenElseZero(below(0), hn::TableLookupBytes(signs, index)));
  const auto denormal = hn::Max(hn::Add(hn::BitCast(d, exponent), hn::Set(d, 23)), hn::Set(d, 1));
  const auto encoding = hn::Or(hn::IfThenElse(below(-15), denormal, normal), sign_bits(d, scaled));
  return hn::IfThenZeroElse(is_zero, encoding);
}

template <class D>
HWY_INLINE hn::Vec<D> encode(D d, QuantType type, Floats v, float multiplier) {
  switch (type) {
    case QuantType::kInt8:
      return encode_integer(d, v, multiplier);
    case QuantType::kInt4:
      return encode_int4(d, v, multiplier);
    case QuantType::kFloat8E4M3FN:
      return encode_float8<3, 7>(d, v, multiplier);
    case QuantType::kFloat8E5M2:
      return encode_float8<2, 15>(d, v, multiplier);
    default:
      return encode_hifloat8(d, v, multiplier);
  }
}

/// Stores the quantized values of one position.
HWY_INLINE void store_quantized(Whole at, std::byte* row, QuantType type, Bytes quantized,
                                bool stream) {
  if (type == QuantType::kInt4) {
    const hn::Half<U8> half;
    hn::StoreU(hn::LowerHalf(half, quantized), half, as<std::uint8_t>(row + at.index / 2));
  } else {
    put(quantized, row + at.index, stream);
  }
}
HWY_INLINE void store_quantized(Pair at, std::byte* row, QuantType type, Bytes quantized,
                                bool /*stream*/) {
  if (type == QuantType::kInt4) {
    const hn::Rebind<std::uint8_t, F32> quarter;
    hn::StoreU(hn::ResizeBitCast(quarter, quantized), quarter,
               as<std::uint8_t>(row + at.index / 2));
  } else {
    const hn::Half<U8> half;
    hn::StoreU(hn::LowerHalf(half, quantized), half, as<std::uint8_t>(row + at.index));
  }
}
#if ONEPASS_AVX512
HWY_INLINE
#else
inline HWY_NOINLINE
#endif
void store_quantized(Short at, std::byte* row, QuantType type, hn::Vec<ShortBytes> quantized,
                     bool /*stream*/) {
  const int shift = type == QuantType::kInt4 ? 1 : 0;
  const hn::Rebind<std::uint8_t, F32> quarter;
  hn::StoreN(hn::ResizeBitCast(quarter, quantized), quarter,
             as<std::uint8_t>(row + (at.index >> shift)),
             static_cast<std::size_t>(at.count >> shift));
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
