// The Walsh-Hadamard rotation. Every instruction set runs the butterflies in one order, from the
// shortest stride to the longest, so rotated weights do not depend on the vector width.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize/rotation.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Stored weights were rotated in blocks of this many, so it never changes.
constexpr std::int64_t kBlock = 128;

/// Each lane's partner, kStride lanes away.
template <int kStride>
HWY_INLINE Vector partners(Vector x) {
  if constexpr (kStride == 1) {
    return hn::Reverse2(F32(), x);
  } else if constexpr (kStride == 2) {
    const hn::Repartition<std::uint64_t, F32> pairs;
    return hn::BitCast(F32(), hn::Reverse2(pairs, hn::BitCast(pairs, x)));
  } else {
#if HWY_ARCH_X86 && HWY_MAX_BYTES >= 32
    if constexpr (kStride == 4) return hn::SwapAdjacentBlocks(x);
#endif
    const Ints indices = hn::Xor(hn::Iota(I32(), 0), ints(kStride));
    return hn::TableLookupLanes(x, hn::IndicesFromVec(F32(), indices));
  }
}

/// The butterflies within each vector, from this stride on. A product with 1 or -1 is exact.
template <int kStride = 1>
HWY_INLINE Floats mix_lanes(Floats x) {
  if constexpr (4 * kStride >= kMaxChunk) {
    return x;
  } else {
    if (kStride >= lanes()) return x;
    const auto second = hn::RebindMask(F32(), hn::TestBit(hn::Iota(I32(), 0), ints(kStride)));
    const Vector signs = hn::IfThenElse(second, hn::Set(F32(), -1), hn::Set(F32(), 1));
    const Floats others = floats(partners<kStride>(part<0>(x)), partners<kStride>(part<1>(x)),
                                 partners<kStride>(part<2>(x)), partners<kStride>(part<3>(x)));
    return mix_lanes<2 * kStride>(mul_add(x, signs, others));
  }
}

/// Two rounds of butterflies among four vectors.
HWY_INLINE Floats mix_parts(Floats x) {
  const Vector a = hn::Add(part<0>(x), part<1>(x));
  const Vector b = hn::Sub(part<0>(x), part<1>(x));
  const Vector c = hn::Add(part<2>(x), part<3>(x));
  const Vector d = hn::Sub(part<2>(x), part<3>(x));
  return floats(hn::Add(a, c), hn::Add(b, d), hn::Sub(a, c), hn::Sub(b, d));
}

/// The same among four vectors in memory.
HWY_INLINE Floats mix_four(float* at, std::int64_t stride) {
  const Floats mixed =
      mix_parts(floats(hn::LoadU(F32(), at), hn::LoadU(F32(), at + stride),
                       hn::LoadU(F32(), at + 2 * stride), hn::LoadU(F32(), at + 3 * stride)));
  hn::StoreU(part<0>(mixed), F32(), at);
  hn::StoreU(part<1>(mixed), F32(), at + stride);
  hn::StoreU(part<2>(mixed), F32(), at + 2 * stride);
  hn::StoreU(part<3>(mixed), F32(), at + 3 * stride);
  return mixed;
}

/// The butterflies of a block at strides from chunk() on.
HWY_INLINE void mix_steps(float* block, std::int64_t size) {
  std::int64_t stride = chunk();
  if (4 * stride <= size) {
    for (float* group = block; group != block + size; group += 4 * stride) {
      for (float* at = group; at != group + stride; at += lanes()) {
        mix_four(at, stride);
      }
    }
    stride *= 4;
  }
  // No chunk is under 16 elements, so at most one round is left.
  for (float* at = block; stride < size && at != block + stride; at += chunk()) {
    const Floats first = load_table(at);
    const Floats second = load_table(at + stride);
    store_table(add(first, second), at);
    store_table(sub(first, second), at + stride);
  }
}

/// Applied before the butterflies, so that no sum overflows unless the result does.
HWY_INLINE float gain_of(std::int64_t size) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(size)));
}

/// The next block, where so many columns are left.
HWY_INLINE std::int64_t block_size(std::int64_t left) {
  return left >= kBlock
             ? kBlock
             : static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(left)));
}

/// The blocks at the end of a row that are shorter than a chunk.
HWY_NOINLINE void rotate_short_blocks(float* block, std::int64_t left) {
  for (std::int64_t size = 0; left > 0; block += size, left -= size) {
    size = block_size(left);
    const float gain = gain_of(size);
    for (std::int64_t i = 0; i < size; ++i) block[i] *= gain;
    for (std::int64_t stride = 1; stride < size; stride *= 2) {
      for (std::int64_t pair = 0; pair < size / 2; ++pair) {
        float* first = block + pair + (pair & -stride);
        const float second = first[stride];
        first[stride] = *first - second;
        *first += second;
      }
    }
  }
}

template <class Format>
HWY_NOINLINE float rotate_row(const RotationOperands& shared, std::int64_t columns, float* to) {
  const RotationOperands operands = shared;  // A copy, which no store can change.
  const Operand y = float_rows(to);
  const auto smoothed = [&](auto at) ONEPASS_LAMBDA {
    Floats values = load<Format>(at, operands.x);
    if (HWY_UNLIKELY(operands.shift.present())) {
      values = add(values, load<Format>(at, operands.shift));
    }
    return operands.smooth.present() ? mul(values, load<Format>(at, operands.smooth)) : values;
  };
  Ints absmaxes = ints(0);
  std::int64_t first = 0;
  // A block of two chunks never leaves the registers.
  for (; operands.rotate && 2 * chunk() == kBlock && columns - first >= kBlock; first += kBlock) {
    const auto half = [&](std::int64_t index) ONEPASS_LAMBDA {
      return mix_parts(mix_lanes(mul(smoothed(Whole{index}), gain_of(kBlock))));
    };
    const Floats a = half(first);
    const Floats b = half(first + chunk());
    store_table(add(a, b), to + first);
    store_table(sub(a, b), to + first + chunk());
    absmaxes = raise_absmax(raise_absmax(absmaxes, add(a, b)), sub(a, b));
  }
  // One of four chunks is measured as its last butterflies are stored.
  for (; operands.rotate && 4 * chunk() == kBlock && columns - first >= kBlock; first += kBlock) {
    const std::int64_t step = chunk();
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Whole at{first + quarter * step};
      store_table(mix_parts(mix_lanes(mul(smoothed(at), gain_of(kBlock)))), to + at.index);
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < 4; ++vector) {
      absmaxes = raise_absmax(absmaxes, mix_four(to + first + vector * lanes(), step));
    }
  }
  const std::int64_t measured = first;
  while (operands.rotate && columns - first >= chunk()) {
    const std::int64_t size = block_size(columns - first);
    const float gain = size == kBlock ? gain_of(kBlock) : gain_of(size);
    sweep(Wholes{first, first + size}, [&](Whole at) ONEPASS_LAMBDA {
      store_table(mix_parts(mix_lanes(mul(smoothed(at), gain))), to + at.index);
    });
    mix_steps(to + first, size);
    first += size;
  }
  sweep(first, columns,
        [&](auto at) ONEPASS_LAMBDA { store<Float32>(at, y, smoothed(at), false); });
  if (operands.rotate && first < columns) rotate_short_blocks(to + first, columns - first);
  sweep(measured, columns,
        [&](auto at) ONEPASS_LAMBDA { absmaxes = raise_absmax(absmaxes, load<Float32>(at, y)); });
  return absmax_of(absmaxes);
}

float smooth_and_rotate(const RotationOperands& operands, std::int64_t columns, float* to) {
  const DType type =
      common_type({operands.x.dtype, operands.shift.dtype, operands.smooth.dtype}, DType::kNone);
  return type == DType::kFloat32 ? rotate_row<Float32>(operands, columns, to)
                                 : rotate_row<Mixed>(operands, columns, to);
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

float smooth_and_rotate(const RotationOperands& operands, std::int64_t columns, float* to) {
  return ONEPASS_DISPATCH(smooth_and_rotate)(operands, columns, to);
}

}  // namespace onepass::cpu
#endif
