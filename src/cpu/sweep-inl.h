// The loop driver, and the one routine that reads and writes the end of a row.

#if defined(ONEPASS_CPU_SWEEP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_SWEEP_INL_H_
#undef ONEPASS_CPU_SWEEP_INL_H_
#else
#define ONEPASS_CPU_SWEEP_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// A position in a row with step() elements at it.
struct Whole {
  std::int64_t index;
};

/// The last position of a row, with 0 < count < step() elements. Loads give zeros past them, and
/// stores stop at them.
struct Tail {
  std::int64_t index;
  std::int64_t count;
};

/// Calls body(at) for each position in [first, last), where `at` is a Whole or a Tail.
template <class Body>
HWY_INLINE void sweep(std::int64_t first, std::int64_t last, const Body& body) {
  std::int64_t index = first;
  for (const std::int64_t stop = last - step(); index <= stop; index += step()) body(Whole{index});
  if (index < last) body(Tail{index, last - index});
}

/// The first `count` elements of `head`, and the others of `rest`.
template <class Rest>
HWY_INLINE Floats splice(std::int64_t count, Floats head, Rest rest) {
  const auto choose = [&](Vector a, Vector b, std::int64_t skipped) ONEPASS_LAMBDA {
    const Ints index = hn::Iota(I32(), static_cast<std::int32_t>(skipped));
    return hn::IfThenElse(
        hn::RebindMask(F32(), hn::Lt(index, ints(static_cast<std::int32_t>(count)))), a, b);
  };
  return floats(choose(part<0>(head), part<0>(rest), 0),
                choose(part<1>(head), part<1>(rest), lanes()),
                choose(part<2>(head), part<2>(rest), 2 * lanes()),
                choose(part<3>(head), part<3>(rest), 3 * lanes()));
}

/// Zeroes the lanes that lie past the end of the row.
HWY_INLINE Floats inside(Whole /*at*/, Floats all) { return all; }
HWY_INLINE Floats inside(Tail at, Floats all) { return splice(at.count, all, 0.0F); }

template <class T>
HWY_INLINE T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}
template <class T>
HWY_INLINE const T* as(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}

/// Up to one vector of bytes, padded with zeros. No byte past `count` is touched.
HWY_INLINE Bytes load_bytes(const std::byte* from, std::int64_t count) {
  return hn::LoadN(U8(), as<std::uint8_t>(from), static_cast<std::size_t>(count));
}
HWY_INLINE void store_bytes(Bytes bytes, std::byte* to, std::int64_t count) {
  hn::StoreN(bytes, U8(), as<std::uint8_t>(to), static_cast<std::size_t>(count));
}

/// Room for one whole step, through which a tail takes the same code as every other position.
class TailBuffer {
 public:
  std::byte* data() { return bytes_; }

  /// Takes `count` bytes, and zeros after them.
  HWY_INLINE void fill(const std::byte* from, std::int64_t count) {
    for (std::int64_t done = 0; done < 4 * step(); done += step()) {
      const Bytes bytes = done < count ? load_bytes(from + done, count - done) : hn::Zero(U8());
      hn::StoreU(bytes, U8(), as<std::uint8_t>(bytes_ + done));
    }
  }

  /// Gives its first `count` bytes.
  HWY_INLINE void drain(std::byte* to, std::int64_t count) const {
    for (std::int64_t done = 0; done < count; done += step()) {
      store_bytes(hn::LoadU(U8(), as<std::uint8_t>(bytes_ + done)), to + done, count - done);
    }
  }

 private:
  HWY_ALIGN std::byte bytes_[kMaxStep * sizeof(float)];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
