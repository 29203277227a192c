#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/transpose_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/transpose_kernels.h"
#include "cpu/simd/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

using Four = hn::FixedTag<float, 4>;
#if HWY_ARCH_X86
using Wide = F32;
#else
using Wide = Four;
#endif

/// One vector of the blocks read(0), read(4), read(8) and so on, which hold four floats each.
template <class D, class Read>
HWY_INLINE hn::Vec<D> join_blocks(D d, const Read& read, std::int64_t first) {
  if constexpr (std::is_same_v<D, Four> || hn::MaxLanes(D()) == 4) {
    return read(first);
  } else {
    const hn::Half<D> half;
    const auto upper = join_blocks(half, read, first + static_cast<std::int64_t>(hn::Lanes(half)));
    return hn::Combine(d, upper, join_blocks(half, read, first));
  }
}

/// Transposes as many blocks as `d` has lanes into four vectors, and calls write(index, vector).
template <class D, class Read, class Write>
HWY_INLINE void transpose_blocks(D d, const Read& read, const Write& write) {
  const auto out = [&](std::int64_t index, auto even, auto odd) ONEPASS_LAMBDA {
    write(index, hn::InterleaveLower(d, even, odd));
    write(index + 1, hn::InterleaveUpper(d, even, odd));
  };
  const auto first = join_blocks(d, read, 0);
  const auto second = join_blocks(d, read, 1);
  const auto third = join_blocks(d, read, 2);
  const auto fourth = join_blocks(d, read, 3);
  out(0, hn::InterleaveLower(d, first, third), hn::InterleaveLower(d, second, fourth));
  out(2, hn::InterleaveUpper(d, first, third), hn::InterleaveUpper(d, second, fourth));
}

void gather_columns(std::byte* const* rows, float factor, const Columns& shared) {
  const Columns columns = shared;
  const Wide wide;
  const auto step = static_cast<std::int64_t>(hn::Lanes(wide));
  for (std::int64_t column = 0; column < columns.count; column += step) {
    for (std::int64_t row = 0; row < columns.rows; row += 4) {
      transpose_blocks(
          wide,
          [&](std::int64_t lane) ONEPASS_LAMBDA {
            const std::byte* const from = rows[column + lane] + 4 * row;
            return hn::LoadU(Four(), as<float>(from));
          },
          [&](std::int64_t index, auto values) ONEPASS_LAMBDA {
            hn::StoreU(hn::Mul(values, hn::Set(wide, factor)), wide,
                       columns.data + (row + index) * columns.stride + column);
          });
    }
  }
}

void scatter_columns(const Columns& shared, const float* totals, std::byte* const* rows) {
  const Columns columns = shared;
  for (std::int64_t column = 0; column < columns.count; column += 4) {
    const auto total = hn::LoadU(Four(), totals + column);
    HWY_ALIGN float factors[4];  // NOLINT(modernize-avoid-c-arrays)
    hn::StoreU(
        hn::IfThenZeroElse(hn::Eq(total, hn::Zero(Four())), hn::Div(hn::Set(Four(), 1), total)),
        Four(), factors);
    std::int64_t row = 0;
    const auto scatter = [&]<class D>(D d) ONEPASS_LAMBDA {
      const auto step = static_cast<std::int64_t>(hn::Lanes(d));
      for (; row + step <= columns.rows; row += step) {
        transpose_blocks(
            d,
            [&](std::int64_t index) ONEPASS_LAMBDA {
              return hn::LoadU(Four(), columns.data + (row + index) * columns.stride + column);
            },
            [&](std::int64_t lane, auto values) ONEPASS_LAMBDA {
              hn::StoreU(hn::Mul(values, hn::Set(d, factors[lane])), d,
                         as<float>(rows[column + lane]) + row);
            });
      }
    };
    scatter(Wide());
    scatter(Four());
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void gather_columns(std::byte* const* rows, float factor, const Columns& columns) {
  ONEPASS_DISPATCH(gather_columns)(rows, factor, columns);
}

void scatter_columns(const Columns& columns, const float* totals, std::byte* const* rows) {
  ONEPASS_DISPATCH(scatter_columns)(columns, totals, rows);
}

}  // namespace onepass::cpu
#endif
