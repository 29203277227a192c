// The loop drivers, and the positions that they hand to a kernel.

#if defined(ONEPASS_CPU_SWEEP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_SWEEP_INL_H_
#undef ONEPASS_CPU_SWEEP_INL_H_
#else
#define ONEPASS_CPU_SWEEP_INL_H_
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/simd/floats-inl.h"
#include "cpu/simd/operand.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// A position in a row with chunk() elements at it.
struct Whole {
  std::int64_t index;
};

/// The last position of a row, with 0 < count < chunk() elements. Loads give zeros past them, and
/// stores stop at them.
struct Tail {
  std::int64_t index;
  std::int64_t count;
};

/// A position with 0 < count <= lanes() elements. Only the first part of a Floats is loaded and
/// stored there, so the compiler drops the arithmetic on the other three.
struct Short {
  std::int64_t index;
  std::int64_t count;
};

/// A position with two full vectors, which are the first two parts of a Floats.
struct Pair {
  std::int64_t index;
};

/// Calls body(at) for each position in [first, last), where `at` is a Whole or a Tail.
template <class Body>
HWY_INLINE void sweep(std::int64_t first, std::int64_t last, const Body& body) {
  std::int64_t index = first;
  for (const std::int64_t stop = last - chunk(); index <= stop; index += chunk())
    body(Whole{index});
  if (index < last) body(Tail{index, last - index});
}

/// The positions [first, last) of a row, all of them whole.
struct Wholes {
  std::int64_t first;
  std::int64_t last;
};

template <class Body>
HWY_INLINE void sweep(Wholes positions, const Body& body) {
  for (auto index = positions.first; index < positions.last; index += chunk()) body(Whole{index});
}
template <class Body>
HWY_INLINE void sweep(Short position, const Body& body) {
  body(position);
}
template <class Body>
HWY_INLINE void sweep(Pair position, const Body& body) {
  body(position);
}

/// Calls body(row, position) for the Shorts that follow each row's last multiple of `step`. It goes
/// column by column, so that a narrow row costs only its vectors.
template <class Body>
HWY_INLINE void sweep_ends(Extent extent, std::int64_t step, const Body& body) {
  for (auto index = extent.columns - extent.columns % step; index < extent.columns;
       index += lanes()) {
    const Short position{index, std::min(lanes(), extent.columns - index)};
    for (std::int64_t row = 0; row < extent.rows; ++row) body(row, position);
  }
}

/// Covers a tile with calls of body(row, positions), for Wholes of up to `run` chunks or a Short.
template <class Body>
HWY_INLINE void sweep_tile(Extent extent, std::int64_t run, const Body& body) {
  const std::int64_t whole = extent.columns - extent.columns % chunk();
  for (std::int64_t first = 0; first < whole; first += run * chunk()) {
    const Wholes positions{first, std::min(whole, first + run * chunk())};
    for (std::int64_t row = 0; row < extent.rows; ++row) body(row, positions);
  }
  sweep_ends(extent, chunk(), body);
}

template <class Body>
HWY_INLINE void sweep_tile(Extent extent, const Body& body) {
  sweep_tile(extent, extent.columns, body);
}

/// Like sweep_tile, with a Pair in place of a row's first two Shorts. It pays where a position has
/// a high fixed cost, as arithmetic on bytes has.
template <class Body>
HWY_INLINE void sweep_tile_with_pairs(Extent extent, const Body& body) {
  const std::int64_t whole = extent.columns - extent.columns % chunk();
  for (std::int64_t row = 0; row < extent.rows && whole > 0; ++row) body(row, Wholes{0, whole});
  if (extent.columns - whole >= 2 * lanes()) {
    for (std::int64_t row = 0; row < extent.rows; ++row) body(row, Pair{whole});
  }
  sweep_ends(extent, 2 * lanes(), body);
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
HWY_INLINE Floats inside(Short at, Floats all) {
  const Vector zero = hn::Zero(F32());
  return floats(hn::IfThenElseZero(first_lanes(F32(), at.count), part<0>(all)), zero, zero, zero);
}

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

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
