// Loads and stores of up to one vector of elements: 0 <= count <= lanes(). No byte past them is
// touched, and loads give zeros there.

#if defined(ONEPASS_CPU_PARTIAL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_PARTIAL_INL_H_
#undef ONEPASS_CPU_PARTIAL_INL_H_
#else
#define ONEPASS_CPU_PARTIAL_INL_H_
#endif

#include <array>
#include <cstdint>
#include <cstring>

#include "cpu/simd/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Whether these take a mask, and so are short enough to inline.
inline constexpr bool kHasMasks = ONEPASS_AVX512 || HWY_TARGET == HWY_AVX2;

using Halves = hn::Vec<HalfU16>;

#if ONEPASS_AVX512

HWY_INLINE Vector load_floats(const std::byte* from, std::int64_t count) {
  return hn::MaskedLoad(first_lanes(F32(), count), F32(), as<float>(from));
}
HWY_INLINE void store_floats(Vector values, std::byte* to, std::int64_t count) {
  hn::BlendedStore(values, first_lanes(F32(), count), F32(), as<float>(to));
}
HWY_INLINE Halves load_halves(const std::byte* from, std::int64_t count) {
  return hn::MaskedLoad(first_lanes(HalfU16(), count), HalfU16(), as<std::uint16_t>(from));
}
HWY_INLINE void store_halves(hn::Vec<U16> values, std::byte* to, std::int64_t count) {
  hn::BlendedStore(hn::LowerHalf(HalfU16(), values), first_lanes(HalfU16(), count), HalfU16(),
                   as<std::uint16_t>(to));
}

#elif HWY_TARGET == HWY_AVX2

// Highway's masked load reads the whole vector here. The instructions' masks cover four bytes a
// lane, so an odd 16-bit element goes by itself.

HWY_INLINE Vector load_floats(const std::byte* from, std::int64_t count) {
  return Vector{_mm256_maskload_ps(as<float>(from), first_lanes(I32(), count).raw)};
}
HWY_INLINE void store_floats(Vector values, std::byte* to, std::int64_t count) {
  if (count == lanes()) return put(values, to, false);  // Masked stores are slow up to Zen 3.
  _mm256_maskstore_ps(as<float>(to), first_lanes(I32(), count).raw, values.raw);
}
HWY_INLINE Halves load_halves(const std::byte* from, std::int64_t count) {
  const Halves pairs{
      _mm_maskload_epi32(as<int>(from), first_lanes(hn::Half<I32>(), count >> 1).raw)};
  if ((count & 1) == 0) return pairs;
  std::uint16_t last = 0;
  std::memcpy(&last, from + 2 * (count - 1), 2);
  const auto odd = hn::AndNot(first_lanes(HalfU16(), count - 1), first_lanes(HalfU16(), count));
  return hn::IfThenElse(odd, hn::Set(HalfU16(), last), pairs);
}
HWY_INLINE void store_halves(hn::Vec<U16> values, std::byte* to, std::int64_t count) {
  const Halves halves = hn::LowerHalf(HalfU16(), values);
  if (count == lanes()) return _mm_storeu_si128(as<__m128i_u>(to), halves.raw);
  _mm_maskstore_epi32(as<int>(to), first_lanes(hn::Half<I32>(), count >> 1).raw, halves.raw);
  if ((count & 1) == 0) return;
  std::array<std::uint16_t, 8> all;
  hn::StoreU(halves, HalfU16(), all.data());
  std::memcpy(to + 2 * (count - 1), all.data() + (count - 1), 2);
}

#else

HWY_INLINE Vector load_floats(const std::byte* from, std::int64_t count) {
  return hn::BitCast(F32(), load_bytes(from, 4 * count));
}
HWY_INLINE void store_floats(Vector values, std::byte* to, std::int64_t count) {
  store_bytes(hn::BitCast(U8(), values), to, 4 * count);
}
HWY_INLINE Halves load_halves(const std::byte* from, std::int64_t count) {
  return hn::LowerHalf(HalfU16(), hn::BitCast(U16(), load_bytes(from, 2 * count)));
}
HWY_INLINE void store_halves(hn::Vec<U16> values, std::byte* to, std::int64_t count) {
  store_bytes(hn::BitCast(U8(), values), to, 2 * count);
}

#endif

template <class Format>
HWY_INLINE Vector read_some(const std::byte* from, std::int64_t count) {
  if constexpr (Format::kSize == 4) {
    return load_floats(from, count);
  } else {
    HWY_ALIGN std::byte buffer[kMaxChunk];  // NOLINT(modernize-avoid-c-arrays)
    hn::Store(load_halves(from, count), HalfU16(), as<std::uint16_t>(buffer));
    return Format::widen(buffer);
  }
}

template <class Format>
HWY_INLINE void write_some(Vector values, std::byte* to, std::int64_t count) {
  if constexpr (Format::kSize == 4) {
    store_floats(values, to, count);
  } else {
    store_halves(hn::BitCast(U16(), Format::narrow(values, values)), to, count);
  }
}

// Only single vectors cross a call: GCC 12 can leave the stack misaligned for a Floats.

inline HWY_NOINLINE Vector read_some_of(DType dtype, const std::byte* from, std::int64_t count) {
  if (dtype == DType::kFloat32) return read_some<Float32>(from, count);
  return dtype == DType::kFloat16 ? read_some<Float16>(from, count)
                                  : read_some<BFloat16>(from, count);
}

inline HWY_NOINLINE void write_some_of(DType dtype, Vector values, std::byte* to,
                                       std::int64_t count) {
  if (dtype == DType::kFloat32) return write_some<Float32>(values, to, count);
  if (dtype == DType::kFloat16) return write_some<Float16>(values, to, count);
  write_some<BFloat16>(values, to, count);
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
