// The kernels that find the scales of add_rms_norm_dynamic_quant and dynamic_quant.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize/scales_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <limits>

#include "cpu/quantize/quant_terms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

struct TileAbsmaxes {
  RowTotals<Sum> squares;
  RowTotals<Absmax> first;
  RowTotals<Absmax> second;  ///< only with a second branch
};

/// With kSquares: the squares of x and the absolute maxima of x * gamma * smooth. Else the absolute
/// maxima of v, which take `states`.
template <bool kSquares, class Specialization>
HWY_NOINLINE void find_absmaxes(Specialization spec, const QuantOperands& shared, Extent extent,
                                const RowStates* states, TileAbsmaxes& tile) {
  const QuantOperands operands = shared;  // A copy, which no store can change.
  const bool both = spec.has(kSecondBranch);

  sweep_tile(extent, kChunksPerBlock, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const QuantRow<Specialization, Phase::kMeasure> terms(spec, operands, extent, row);
    const Normalizer norm = kSquares ? kIdentity : states->norm(row);
    Floats squares = splat(0);
    Ints first = ints(0);
    Ints second = ints(0);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const Floats x = terms.x(at);
      if constexpr (kSquares) {
        terms.x.keep(at, x);
        squares = mul_add(x, x, squares);
        terms.raise_absmaxes(at, mul(x, terms.affine.gamma(at)), first, second);
      } else {
        terms.raise_absmaxes(at, terms.shifted(at, terms.y(at, x, norm)), first, second);
      }
    });
    if (kSquares) tile.squares.add(row, positions, joined(positions, squares));
    if (both) tile.second.add(row, positions, from_bits(second));
    tile.first.add(row, positions, from_bits(first));
  });
  if (kSquares) tile.squares.reduce(extent.rows);
  if (both) tile.second.reduce(extent.rows);
  tile.first.reduce(extent.rows);
}

void find_squares_and_absmaxes(const QuantOperands& operands, Extent extent, TileAbsmaxes& tile) {
  specialize_quantizer<Variant<kAdd | kGamma, kSmooth1 | kSum>>(
      operands, Phase::kMeasure, 0, [&](auto spec) ONEPASS_LAMBDA {
        find_absmaxes<true>(spec, operands, extent, nullptr, tile);
      });
}

void find_absmaxes_of_v(const QuantOperands& operands, Extent extent, RowStates states,
                        TileAbsmaxes& tile) {
  specialize_quantizer<Variant<0, kSmooth1>>(
      operands, Phase::kMeasure, options_of(states, extent.rows), [&](auto spec) ONEPASS_LAMBDA {
        find_absmaxes<false>(spec, operands, extent, &states, tile);
      });
}

void copy_absmaxes(const QuantOperands& operands, const TileAbsmaxes& tile, std::int64_t rows,
                   RowPartial* partials) {
  for (std::int64_t row = 0; row < rows; ++row) {
    partials[row].absmaxes = {tile.first[row],
                              operands.quantized[1].present() ? tile.second[row] : 0};
  }
}

void measure_squares_and_absmaxes(const QuantOperands& operands, Extent extent,
                                  RowPartial* partials) {
  TileAbsmaxes tile;
  find_squares_and_absmaxes(operands, extent, tile);
  copy_absmaxes(operands, tile, extent.rows, partials);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const BlockSums sums{static_cast<double>(extent.columns), 1, 0, 0, tile.squares[row]};
    partials[row].moments =
        sums.in_range() ? sums.moments() : cpu::careful_moments(operands.x, false, extent, row);
  }
}

void measure_absmaxes(const QuantOperands& operands, Extent extent, RowStates states,
                      RowPartial* partials) {
  TileAbsmaxes tile;
  find_absmaxes_of_v(operands, extent, states, tile);
  copy_absmaxes(operands, tile, extent.rows, partials);
}

/// row_scale for one branch of a vector of rows. Returns the rows for which float32 will do.
HWY_INLINE hn::Mask<F32> set_scales(RowStates states, int branch, std::int64_t row, Vector measured,
                                    Vector gains, const QuantLimits& limits) {
  const Vector absmaxes = hn::Mul(measured, gains);
  const Vector largest = hn::Set(F32(), static_cast<float>(limits.largest));
  const Vector least = hn::Set(F32(), static_cast<float>(limits.min_scale));
  set_field(states, RowStates::kScalar + branch, row, hn::Max(hn::Div(absmaxes, largest), least));
  set_field(states, RowStates::kMultiplier + branch, row,
            hn::Div(largest, hn::Max(absmaxes, hn::Mul(least, largest))));
  return hn::And(between(1e-20F, absmaxes, 1e30F), between(1e-20F, measured, 1e30F));
}

bool finalize_scales(const QuantOperands& operands, const QuantLimits& limits, Extent extent,
                     RowStates states) {
  const bool normalizes = operands.affine.gamma.present();
  const bool one_sweep = normalizes && !operands.affine.beta.present();
  TileAbsmaxes tile;
  if (one_sweep) {
    find_squares_and_absmaxes(operands, extent, tile);
  } else {
    if (normalizes) {
      cpu::finalize_norms(operands.x, false, limits.epsilon, extent, states);
    } else {
      for (std::int64_t row = 0; row < extent.rows; row += lanes()) {
        set_norms(states, row, 0.0F, hn::Set(F32(), 1), -0.0F);
      }
    }
    find_absmaxes_of_v(operands, extent, states, tile);
  }
  const Vector share = hn::Set(F32(), 1 / static_cast<float>(extent.columns));
  bool complete = true;
  for (std::int64_t row = 0; row < extent.rows; row += lanes()) {
    Vector gain = hn::Set(F32(), 1);
    if (one_sweep) {
      const Vector squares = tile.squares.from(row);
      gain = hn::IfThenElseZero(is_ordinary(squares, limits.epsilon),
                                gains_for(hn::Mul(squares, share), limits.epsilon));
      set_norms(states, row, 0.0F, gain, -0.0F);
    }
    auto ordinary = set_scales(states, 0, row, tile.first.from(row), gain, limits);
    if (operands.quantized[1].present()) {
      ordinary = hn::And(ordinary, set_scales(states, 1, row, tile.second.from(row), gain, limits));
    }
    set_complete(states, row, ordinary);
    complete &= all_rows(ordinary, row, extent.rows);
  }
  return complete;
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void measure_squares_and_absmaxes(const QuantOperands& operands, Extent extent,
                                  RowPartial* partials) {
  ONEPASS_DISPATCH(measure_squares_and_absmaxes)(operands, extent, partials);
}

void measure_absmaxes(const QuantOperands& operands, Extent extent, RowStates states,
                      RowPartial* partials) {
  ONEPASS_DISPATCH(measure_absmaxes)(operands, extent, states, partials);
}

bool finalize_scales(const QuantOperands& operands, const QuantLimits& limits, Extent extent,
                     RowStates states) {
  return ONEPASS_DISPATCH(finalize_scales)(operands, limits, extent, states);
}

}  // namespace onepass::cpu
#endif
