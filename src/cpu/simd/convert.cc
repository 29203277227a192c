// Conversions between a tensor's type and float32.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/convert.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cstdlib>

#include "cpu/simd/convert.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class From, class To>
HWY_INLINE void convert(const void* source, void* target, std::int64_t count, DType dtype) {
  const auto row_at = [&]<class Format>(Format, const void* data) ONEPASS_LAMBDA {
    return Operand{static_cast<std::byte*>(const_cast<void*>(data)), 0, 0,
                   Format::kSize == 4 ? DType::kFloat32 : dtype, false};
  };
  const Operand from = row_at(From(), source);
  const Operand to = row_at(To(), target);
  sweep_tile({1, count}, [&](std::int64_t /*row*/, auto positions) ONEPASS_LAMBDA {
    sweep(positions,
          [&](auto at) ONEPASS_LAMBDA { store<To>(at, to, load<From>(at, from), false); });
  });
}

// Rows are often short, so these take their arguments in registers: loading a copied structure
// would wait for the stores of the row before.

void widen(const std::byte* from, DType dtype, std::int64_t count, float* to) {
  with_format(dtype, [&]<class Format>(Format)
                         ONEPASS_LAMBDA { convert<Format, Float32>(from, to, count, dtype); });
}

void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype) {
  with_format(dtype, [&]<class Format>(Format)
                         ONEPASS_LAMBDA { convert<Float32, Format>(from, to, count, dtype); });
}

template <class From, class To>
HWY_INLINE void convert_tile(const Operand from, const Operand to, Extent extent) {
  // The hardware does not foresee short rows that lie far apart.
  constexpr std::int64_t kRowsAhead = 8;
  const Operand far = std::abs(from.stride) > std::abs(to.stride) ? from : to;
  const std::int64_t bytes =
      std::min<std::int64_t>(extent.columns * size_in<Mixed>(far.dtype), 512);
  sweep_tile(extent, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    for (std::int64_t line = 0; row + kRowsAhead < extent.rows && line < bytes;
         line += kCacheLine) {
      __builtin_prefetch(far.row(row + kRowsAhead).data + line);
    }
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      store<To>(at, to.row(row), load<From>(at, from.row(row)), false);
    });
  });
}

void convert_rows(const Operand& from, const Operand& to, Extent extent) {
  if (from.dtype != DType::kFloat32) return convert_tile<Mixed, Float32>(from, to, extent);
  if (to.dtype != DType::kFloat32) return convert_tile<Float32, Mixed>(from, to, extent);
  convert_tile<Float32, Float32>(from, to, extent);
}

void add_floats(const float* from, std::int64_t count, float* to) {
  for (std::int64_t i = 0; i < count; i += lanes()) {
    hn::StoreU(hn::Add(hn::LoadU(F32(), to + i), hn::LoadU(F32(), from + i)), F32(), to + i);
  }
}

void transpose(const float* from, std::int64_t from_stride, Extent extent, float* to,
               std::int64_t to_stride) {
  const hn::FixedTag<float, 4> four;
  for (std::int64_t row = 0; row < extent.rows; row += 4) {
    for (std::int64_t column = 0; column < extent.columns; column += 4) {
      const auto in = [&](std::int64_t index) ONEPASS_LAMBDA {
        return hn::LoadU(four, from + (row + index) * from_stride + column);
      };
      const auto out = [&](std::int64_t index, auto even, auto odd) ONEPASS_LAMBDA {
        float* const first = to + (column + index) * to_stride + row;
        hn::StoreU(hn::InterleaveLower(four, even, odd), four, first);
        hn::StoreU(hn::InterleaveUpper(four, even, odd), four, first + to_stride);
      };
      const auto a = in(0);
      const auto b = in(1);
      const auto c = in(2);
      const auto d = in(3);
      out(0, hn::InterleaveLower(four, a, c), hn::InterleaveLower(four, b, d));
      out(2, hn::InterleaveUpper(four, a, c), hn::InterleaveUpper(four, b, d));
    }
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void widen(const std::byte* from, DType dtype, std::int64_t count, float* to) {
  ONEPASS_DISPATCH(widen)(from, dtype, count, to);
}

void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype) {
  ONEPASS_DISPATCH(narrow)(from, count, to, dtype);
}

void convert_rows(const Operand& from, const Operand& to, Extent extent) {
  ONEPASS_DISPATCH(convert_rows)(from, to, extent);
}

void add_floats(const float* from, std::int64_t count, float* to) {
  ONEPASS_DISPATCH(add_floats)(from, count, to);
}

void transpose(const float* from, std::int64_t from_stride, Extent extent, float* to,
               std::int64_t to_stride) {
  ONEPASS_DISPATCH(transpose)(from, from_stride, extent, to, to_stride);
}

}  // namespace onepass::cpu
#endif
