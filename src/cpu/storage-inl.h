// Storage traits: loads and stores of Floats at a position in an operand's first row. All formats
// give the same floats in the same lanes, so results do not depend on which code ran.

#if defined(ONEPASS_CPU_STORAGE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_STORAGE_INL_H_
#undef ONEPASS_CPU_STORAGE_INL_H_
#else
#define ONEPASS_CPU_STORAGE_INL_H_
#endif

#include <hwy/cache_control.h>

#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "cpu/formats-inl.h"
#include "cpu/operand.h"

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

// Tails are converted out of line. Floats cross such a call in a buffer and never by value: GCC 12
// can leave the stack misaligned for an argument of several vectors.

inline HWY_NOINLINE void read_tail(const std::byte* row, DType dtype, Tail at, TailBuffer& buffer) {
  buffer.fill(row + at.index * size_in<Mixed>(dtype), at.count * size_in<Mixed>(dtype));
  if (dtype == DType::kFloat32) return;
  Float32::write(read<Mixed>(buffer.data(), dtype), buffer.data(), false);
}

inline HWY_NOINLINE void write_tail(TailBuffer& buffer, std::byte* row, DType dtype, Tail at) {
  if (dtype != DType::kFloat32) {
    write<Mixed>(Float32::read(buffer.data()), buffer.data(), dtype, false);
  }
  buffer.drain(row + at.index * size_in<Mixed>(dtype), at.count * size_in<Mixed>(dtype));
}

template <class Format>
HWY_INLINE Floats load(Whole at, const Operand& operand) {
  return read<Format>(operand.data + at.index * size_in<Format>(operand.dtype), operand.dtype);
}
template <class Format>
HWY_INLINE Floats load(Tail at, const Operand& operand) {
  TailBuffer buffer;
  read_tail(operand.data, operand.dtype, at, buffer);
  return Float32::read(buffer.data());
}

/// One step of a kernel's own float32 table, which is padded to whole steps.
HWY_INLINE Floats load_table(const float* from) {
  return Float32::read(reinterpret_cast<const std::byte*>(from));
}
HWY_INLINE void store_table(Floats all, float* to) {
  Float32::write(all, reinterpret_cast<std::byte*>(to), false);
}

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
  TailBuffer buffer;
  Float32::write(all, buffer.data(), false);
  write_tail(buffer, operand.data, operand.dtype, at);
}

/// Whether an output asks to bypass the cache, and the addresses of its rows allow it.
HWY_INLINE bool can_stream(const Operand& operand) {
  return operand.stream &&
         (reinterpret_cast<std::intptr_t>(operand.data) | operand.stride) % step() == 0;
}

/// Starts to fetch what the next call will need at this position. A kernel with kSweeps sweeps
/// fetches a part of the row in each, from element `first` on, so that memory never idles.
template <class Format, int kSweeps = 1>
HWY_INLINE void prefetch_ahead(Whole at, const Operand& operand, std::int64_t first = 0) {
  const std::int64_t size = size_in<Format>(operand.dtype);
  for (std::int64_t line = 0; line < step() * size / kSweeps; line += kCacheLine) {
    hwy::Prefetch(operand.data + operand.ahead + first * size + at.index * (size / kSweeps) + line);
  }
}
template <class Format, int kSweeps = 1>
HWY_INLINE void prefetch_ahead(Tail /*at*/, const Operand& /*operand*/,
                               std::int64_t /*first*/ = 0) {}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
