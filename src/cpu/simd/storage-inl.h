// Storage traits: loads and stores of Floats at a position in an operand's first row. All formats
// give the same floats in the same lanes, so results do not depend on which code ran.

#if defined(ONEPASS_CPU_STORAGE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_STORAGE_INL_H_
#undef ONEPASS_CPU_STORAGE_INL_H_
#else
#define ONEPASS_CPU_STORAGE_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "base/arithmetic.h"
#include "cpu/simd/operand.h"
#include "cpu/simd/partial-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Stands for a format where each operand has its own.
struct Mixed {};

template <class Format>
HWY_INLINE std::int64_t size_in(DType dtype) {
  if constexpr (std::is_same_v<Format, Mixed>) {
    return dtype == DType::kFloat32 ? 4 : 2;
  } else {
    return Format::kSize;
  }
}

template <class Format>
HWY_INLINE Floats read(const std::byte* from, DType dtype) {
  if constexpr (std::is_same_v<Format, Mixed>) {
    if (dtype == DType::kFloat32) return Float32::read(from);
    return dtype == DType::kFloat16 ? Float16::read(from) : BFloat16::read(from);
  } else {
    return Format::read(from);
  }
}

template <class Format>
HWY_INLINE void write(Floats all, std::byte* to, DType dtype, bool stream) {
  if constexpr (!std::is_same_v<Format, Mixed>) {
    Format::write(all, to, stream);
  } else if (dtype == DType::kFloat32) {
    Float32::write(all, to, stream);
  } else if (dtype == DType::kFloat16) {
    Float16::write(all, to, stream);
  } else {
    BFloat16::write(all, to, stream);
  }
}

/// The vector of a Tail that starts so many vectors in. It may be empty.
HWY_INLINE Short vector_of(Tail at, std::int64_t index) {
  const std::int64_t skipped = std::min(at.count, index * lanes());
  return {at.index + skipped, std::min(at.count - skipped, lanes())};
}

template <class Format>
HWY_INLINE Vector load_vector(Short at, const Operand& operand) {
  const std::byte* from = operand.data + at.index * size_in<Format>(operand.dtype);
  if constexpr (!std::is_same_v<Format, Mixed>) {
    if constexpr (kHasMasks) return read_some<Format>(from, at.count);
    if (at.count == lanes()) return Format::widen(from);
  }
  return read_some_of(operand.dtype, from, at.count);
}

template <class Format>
HWY_INLINE void store_vector(Short at, const Operand& operand, Vector values) {
  std::byte* to = operand.data + at.index * size_in<Format>(operand.dtype);
  if constexpr (!std::is_same_v<Format, Mixed>) {
    if constexpr (kHasMasks) return write_some<Format>(values, to, at.count);
    if (Format::kSize == 4 && at.count == lanes()) return put(values, to, false);
  }
  write_some_of(operand.dtype, values, to, at.count);
}

template <class Format>
HWY_INLINE Floats load(Whole at, const Operand& operand) {
  return read<Format>(operand.data + at.index * size_in<Format>(operand.dtype), operand.dtype);
}
template <class Format>
HWY_INLINE Floats load(Tail at, const Operand& operand) {
  const auto one = [&](std::int64_t index) ONEPASS_LAMBDA {
    return load_vector<Format>(vector_of(at, index), operand);
  };
  return floats(one(0), one(1), one(2), one(3));
}
template <class Format>
HWY_INLINE Floats load(Short at, const Operand& operand) {
  const Vector zero = hn::Zero(F32());
  return floats(load_vector<Format>(at, operand), zero, zero, zero);
}
template <class Format>
HWY_INLINE Floats load(Pair at, const Operand& operand) {
  const auto one = [&](std::int64_t index) ONEPASS_LAMBDA {
    if constexpr (std::is_same_v<Format, Mixed>) {
      return load_vector<Mixed>(Short{index, lanes()}, operand);
    } else {
      return Format::widen(operand.data + index * Format::kSize);
    }
  };
  const Vector zero = hn::Zero(F32());
  return floats(one(at.index), one(at.index + lanes()), zero, zero);
}

/// One chunk of a kernel's own float32 table, which is padded to whole chunks.
HWY_INLINE Floats load_table(const float* from) {
  return Float32::read(reinterpret_cast<const std::byte*>(from));
}
HWY_INLINE void store_table(Floats all, float* to) {
  Float32::write(all, reinterpret_cast<std::byte*>(to), false);
}

HWY_INLINE void add_to_table(Floats all, float* to) { store_table(add(load_table(to), all), to); }

/// `stream` needs an operand that can_stream.
template <class Format>
HWY_INLINE void store(Whole at, const Operand& operand, Floats all, bool stream) {
  std::byte* to = operand.data + at.index * size_in<Format>(operand.dtype);
  if (stream) {
    write<Format>(all, to, operand.dtype, true);
  } else {
    write<Format>(all, to, operand.dtype, false);
  }
}
template <class Format>
HWY_INLINE void store(Tail at, const Operand& operand, Floats all, bool /*stream*/) {
  store_vector<Format>(vector_of(at, 0), operand, part<0>(all));
  store_vector<Format>(vector_of(at, 1), operand, part<1>(all));
  store_vector<Format>(vector_of(at, 2), operand, part<2>(all));
  store_vector<Format>(vector_of(at, 3), operand, part<3>(all));
}
template <class Format>
HWY_INLINE void store(Short at, const Operand& operand, Floats all, bool /*stream*/) {
  // Shorts go down a tile's columns, an order that the hardware's prefetchers do not follow.
  __builtin_prefetch(operand.data + operand.ahead + at.index * size_in<Format>(operand.dtype), 1,
                     2);
  store_vector<Format>(at, operand, part<0>(all));
}
template <class Format>
HWY_INLINE void store(Pair at, const Operand& operand, Floats all, bool stream) {
  store<Format>(Short{at.index, lanes()}, operand, all, stream);
  store_vector<Format>(Short{at.index + lanes(), lanes()}, operand, part<1>(all));
}

/// Whether sweep_output moves the whole chunks of an output's rows onto cache lines.
HWY_INLINE bool shifts_rows(const Operand& y, Extent extent) {
  const std::intptr_t bits = reinterpret_cast<std::intptr_t>(y.data) | y.stride;
  return extent.columns >= 4 * kLongestChunk && bits % kCacheLine != 0 &&
         (bits & (size_in<Mixed>(y.dtype) - 1)) == 0;
}

/// Whether an output asks to bypass the cache, and the addresses of its rows allow it.
HWY_INLINE bool can_stream(const Operand& operand) {
  return operand.stream &&
         (reinterpret_cast<std::intptr_t>(operand.data) | operand.stride) % chunk() == 0;
}

/// Like sweep_tile, for a kernel that writes `y` and whose positions are independent. A wide row
/// that starts inside a cache line begins with Shorts, so that its whole chunks can stream and none
/// of their stores is split.
template <class Format, class Body>
HWY_INLINE void sweep_output(Extent extent, const Operand& y, const Body& body) {
  const std::int64_t size = size_in<Format>(y.dtype);
  const bool shifts = shifts_rows(y, extent);
  const auto wholes_of = [&](const std::byte* row) ONEPASS_LAMBDA {
    const auto address = reinterpret_cast<std::intptr_t>(row);
    const std::int64_t head = shifts ? (-address & (kCacheLine - 1)) / size : 0;
    return Wholes{head, extent.columns - (extent.columns - head) % chunk()};
  };
  for (std::int64_t row = 0; row < extent.rows && extent.columns >= chunk(); ++row) {
    const Wholes wholes = wholes_of(y.row(row).data);
    if (shifts && y.stream) {
      // Shorts go through the cache, and the streamed stores would wait for their lines.
      const std::byte* next = y.row(row).data + y.ahead;
      for (auto end = wholes_of(next).last * size; end < extent.columns * size; end += kCacheLine) {
        __builtin_prefetch(next + end, 1);
      }
    }
    const auto shorts = [&](std::int64_t first, std::int64_t last) ONEPASS_LAMBDA {
      for (; shifts && first < last; first += lanes()) {
        body(row, Short{first, std::min(lanes(), last - first)});
      }
    };
    shorts(0, wholes.first);
    body(row, wholes);
    shorts(wholes.last, extent.columns);
  }
  if (!shifts) sweep_ends(extent, chunk(), body);
}

/// Starts to fetch what the next call will need at this position. A kernel with kSweeps sweeps
/// fetches a part of the row in each, from element `first` on, so that memory never idles.
template <class Format, int kSweeps = 1, class At>
HWY_INLINE void prefetch_ahead(At at, const Operand& operand, std::int64_t first = 0) {
  const std::int64_t size = size_in<Format>(operand.dtype);
  const std::int64_t bytes = std::is_same_v<At, Whole> ? chunk() * size / kSweeps : 1;
  for (std::int64_t line = 0; line < bytes; line += kCacheLine) {
    // To the second level: the first is too small to hold a tile beside the next.
    __builtin_prefetch(
        operand.data + operand.ahead + first * size + at.index * (size / kSweeps) + line, 0, 2);
  }
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
