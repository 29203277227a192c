// layer_norm and rms_norm in their commonest form, in one loop that writes some rows while it sums
// the next, so that the stores never pause. It sums in statistics.cc's order, and gives its bits.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm/plain_norm_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/norm/norm_kernels.h"
#include "cpu/rows/tile_sums-inl.h"
#include "cpu/simd/storage-inl.h"
#include "runtime/cpu_info.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Bytes ahead of the sums that are prefetched.
constexpr std::int64_t kAhead = 2048;

struct Rows {
  Operand x, gamma, beta, y;
  Operand next;  ///< the rows that are summed
  Extent extent;
};

/// Rows of up to so many whole vectors have loops of their own, which the compiler unrolls.
constexpr int kMostUnrolled = 8;

/// kVectors is the number of whole vectors in a row, or 0 for any.
template <bool kCentered, bool kWrites, bool kSums, int kVectors = 0>
HWY_NOINLINE void write_and_sum(const Rows& shared, RowStates states, TileSums& tile) {
  const Rows rows = shared;  // A copy, which no store can change.
  const std::int64_t columns = rows.extent.columns;
  const std::int64_t vectors = kVectors > 0 ? kVectors * lanes() : columns - columns % lanes();
  // The unrolling pragmas want loop conditions without calls.
  const std::int64_t chunk_bytes = 4 * chunk();
  const std::int64_t step = lanes();
  const std::int64_t wholes = vectors - vectors % chunk();
  for (std::int64_t row = 0; row < rows.extent.rows; ++row) {
    const std::byte* const x = rows.x.row(row).data;
    const std::byte* const gamma = rows.gamma.row(row).data;
    const std::byte* const beta = rows.beta.row(row).data;
    const std::byte* const next = rows.next.row(row).data;
    std::byte* const y = rows.y.row(row).data;
    const Normalizer norm = kWrites ? states.norm(row) : kIdentity;
    const float pivot = kCentered && kSums ? tile.pivots[row] : 0;
    // `read` gives a whole chunk, or one vector.
    const auto result = [&](std::int64_t index, const auto& read) ONEPASS_LAMBDA {
      const auto values = read(x + 4 * index);
      if constexpr (!kCentered) return mul(mul(values, norm.gain), read(gamma + 4 * index));
      return mul_add(mul_add(sub(values, norm.mean), norm.gain, norm.shift),
                     read(gamma + 4 * index), read(beta + 4 * index));
    };
    const auto four = [](const std::byte* from) ONEPASS_LAMBDA { return Float32::read(from); };
    const auto one = [](const std::byte* from) ONEPASS_LAMBDA { return Float32::widen(from); };
    // The last vector overlaps the one before it, which in place is about to be overwritten.
    const Vector last =
        kWrites && vectors < columns ? part<0>(result(columns - lanes(), one)) : hn::Zero(F32());
    Vector total = hn::Set(F32(), -0.0F);
    Vector total_squares = hn::Zero(F32());
    for (std::int64_t first = 0; first < wholes; first += kChunksPerBlock * chunk()) {
      const Wholes positions{first, std::min(wholes, first + kChunksPerBlock * chunk())};
      Floats sum = splat(-0.0F);
      Floats squares = splat(0);
      sweep(positions, [&](Whole at) ONEPASS_LAMBDA {
        if constexpr (kSums) {
#pragma GCC unroll 4
          for (std::int64_t line = 0; line < chunk_bytes; line += kCacheLine) {
            __builtin_prefetch(next + 4 * at.index + kAhead + line);
          }
          const Floats d =
              kCentered ? sub(four(next + 4 * at.index), pivot) : four(next + 4 * at.index);
          sum = add(sum, d);
          squares = mul_add(d, d, squares);
        }
        if constexpr (kWrites)
          store<Float32>(at, {y, 0, 0, DType::kFloat32, false}, result(at.index, four),
                         rows.y.stream);
      });
      total = hn::Add(total, joined(positions, sum));
      total_squares = hn::Add(total_squares, joined(positions, squares));
    }
    const auto take = [&](Vector d) ONEPASS_LAMBDA {
      total = hn::Add(total, d);
      total_squares = hn::Add(total_squares, hn::Mul(d, d));
    };
    const Vector pivots = hn::Set(F32(), pivot);
    const auto prefetch = [&](std::int64_t index) ONEPASS_LAMBDA {
      if constexpr (kSums) __builtin_prefetch(next + 4 * index + kAhead);
      if constexpr (kWrites) __builtin_prefetch(y + 4 * index + kAhead, 1);
    };
#pragma GCC unroll 3
    for (std::int64_t index = wholes; index < vectors; index += step) {
      prefetch(index);
      if constexpr (kSums) take(hn::Sub(one(next + 4 * index), pivots));
      if constexpr (kWrites) put(part<0>(result(index, one)), y + 4 * index, false);
    }
    if (vectors < columns) {
      const std::int64_t count = columns - vectors;
      prefetch(vectors);
      if constexpr (kSums) {
        take(hn::IfThenElseZero(first_lanes(F32(), count),
                                hn::Sub(load_floats(next + 4 * vectors, count), pivots)));
      }
      if constexpr (kWrites) put(last, y + 4 * (columns - lanes()), false);
    }
    if constexpr (kSums) {
      if (kCentered) tile.sums.add(row, Wholes{0, 0}, total);
      tile.squares.add(row, Wholes{0, 0}, total_squares);
    }
  }
}

template <bool kCentered, int kVectors = kMostUnrolled>
HWY_INLINE void overlap(const Rows& rows, RowStates states, TileSums& tile) {
  if constexpr (kVectors > 0) {
    if (rows.extent.columns / lanes() != kVectors) {
      return overlap<kCentered, kVectors - 1>(rows, states, tile);
    }
  }
  write_and_sum<kCentered, true, true, kVectors>(rows, states, tile);
}

HWY_INLINE void choose_pivots(const Operand& x, Extent extent, RowTotals<Sum>& pivots) {
  if (extent.columns <= kChunksWithoutPivot * chunk()) {
    for (std::int64_t row = 0; row < extent.rows; row += lanes()) pivots.set(row, hn::Zero(F32()));
    return;
  }
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    pivots.add(row, Wholes{0, 0}, joined(Wholes{0, 0}, Float32::read(x.row(row).data)));
  }
  pivots.reduce(extent.rows);
  divide_pivots({extent.rows, chunk()}, pivots);
}

/// Gives the incomplete rows to the general kernel, one at a time. Returns false if one of them is
/// so extreme that the general kernel must write it too.
HWY_NOINLINE bool complete_rows(const Rows& rows, bool centered, double epsilon, RowStates states) {
  RowStates::Storage storage;
  const RowStates alone(storage);
  for (std::int64_t first = 0; first < rows.extent.rows; first += lanes()) {
    auto open =
        hn::And(hn::Eq(hn::Load(F32(), &states.at(RowStates::kComplete, first)), hn::Zero(F32())),
                rows_from(first, rows.extent.rows));
    for (; !hn::AllFalse(F32(), open); open = hn::AndNot(hn::SetOnlyFirst(open), open)) {
      const auto row = first + static_cast<std::int64_t>(hn::FindKnownFirstTrue(F32(), open));
      finalize_norms({rows.x.row(row), {}, {}, {}}, centered, epsilon, {1, rows.extent.columns},
                     alone);
      if (alone.norm(0).prescale != 1) return false;
      for (const int field : {RowStates::kMean, RowStates::kGain, RowStates::kShift}) {
        states.at(field, row) = alone.at(field, 0);
      }
    }
  }
  return true;
}

/// Fills in the states, and returns true, unless many rows are extreme or far from their pivots. In
/// narrow rows, a few are far by chance.
HWY_INLINE bool finalize(TileSums& tile, bool centered, double epsilon, const Rows& rows,
                         RowStates states) {
  const Extent extent = rows.extent;
  tile.squares.reduce(extent.rows);
  if (centered) tile.sums.reduce(extent.rows);
  std::int64_t open = 0;
  for (std::int64_t row = 0; row < extent.rows; row += lanes()) {
    auto done = finalize_rows(tile, centered, epsilon, extent.columns, row, states);
    if (centered) done = hn::AndNot(far_pivots(tile, extent.columns, row), done);
    set_complete(states, row, done);
    open += static_cast<std::int64_t>(
        hn::CountTrue(F32(), hn::AndNot(done, rows_from(row, extent.rows))));
  }
  return open == 0 || (open <= extent.rows / 8 && complete_rows(rows, centered, epsilon, states));
}

template <bool kCentered>
HWY_INLINE void normalize_as(const NormOperands& all, double epsilon, Extent extent) {
  const std::int64_t columns = extent.columns;
  // Two batches of rows, and the results of one, stay in the first cache.
  std::int64_t batch = std::clamp<std::int64_t>(cache_sizes().l1 / 16 / columns, 1, kMaxTileRows);
  // Their sums are reduced a vector of rows at a time.
  if (batch > lanes()) batch -= batch % lanes();
  // Only the general kernel streams rows that start inside a cache line.
  const bool serves = columns >= lanes() && !(all.y.stream && shifts_rows(all.y, extent));
  Operand y = all.y;
  y.stream = !serves || can_stream(y);
  TileSums tile;
  RowStates::Storage storage;
  const RowStates states(storage);
  const auto rows_at = [&](std::int64_t first, std::int64_t next, std::int64_t count) {
    return Rows{all.x.x1.row(first), all.affine.gamma.row(first), all.affine.beta.row(first),
                y.row(first),        all.x.x1.row(next),          {count, columns}};
  };
  // The general kernel prefetches for its next call, and the next tile is too far off for that.
  const auto with_next_batch = [&](Operand operand) {
    if (operand.ahead != 0) operand.ahead = batch * operand.stride;
    return operand;
  };
  bool is_summed = false;
  for (std::int64_t first = 0; first < extent.rows; first += batch) {
    const Rows rows = rows_at(first, first, std::min(batch, extent.rows - first));
    if (serves && !is_summed) {
      if (kCentered) choose_pivots(rows.x, rows.extent, tile.pivots);
      write_and_sum<kCentered, false, true>(rows, states, tile);
    }
    is_summed = false;
    if (!serves || !finalize(tile, kCentered, epsilon, rows, states)) {
      const SumOperands x{with_next_batch(rows.x), {}, {}, {}};
      finalize_norms(x, kCentered, epsilon, rows.extent, states);
      normalize({x, {rows.gamma, rows.beta, 0}, with_next_batch(rows.y)}, rows.extent, states);
    } else if (first + 2 * batch <= extent.rows) {
      const Rows both = rows_at(first, first + batch, batch);
      if (kCentered) choose_pivots(both.next, both.extent, tile.pivots);
      overlap<kCentered>(both, states, tile);
      is_summed = true;
    } else {
      write_and_sum<kCentered, true, false>(rows, states, tile);
    }
  }
}

void normalize_plainly(const NormOperands& operands, double epsilon, Extent extent) {
  operands.affine.beta.present() ? normalize_as<true>(operands, epsilon, extent)
                                 : normalize_as<false>(operands, epsilon, extent);
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void normalize_plainly(const NormOperands& operands, double epsilon, Extent extent) {
  ONEPASS_DISPATCH(normalize_plainly)(operands, epsilon, extent);
}

}  // namespace onepass::cpu
#endif
