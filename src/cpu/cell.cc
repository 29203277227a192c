// The formulas of LSTM and GRU.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cell.cc"
#include <hwy/foreach_target.h>

#include "cpu/activations-inl.h"
#include "cpu/cell_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// The cell adds up its gates' errors over many steps, so they get the longest polynomial.
constexpr int kDegree = 5;

HWY_INLINE Floats sigmoid(Floats x) { return activate<Activation::kSigmoid, kDegree>(x); }

HWY_INLINE Floats tanh(Floats x) {
  const Floats limited = at_least(-10.0F, at_most(10.0F, x));
  return sub(div(2.0F, one_plus_exp2<kDegree>(limited, -2 * kLog2E)), 1.0F);
}

template <Update kUpdate>
HWY_INLINE void update_step(const CellTile& tile, std::int64_t row, std::int64_t unit) {
  const auto at = [&](const Table& table, std::int64_t gate = 0)
                      ONEPASS_LAMBDA { return table.row(row) + gate * tile.width + unit; };
  const auto both = [&](std::int64_t gate) ONEPASS_LAMBDA {
    return add(load_table(at(tile.from_x, gate)), load_table(at(tile.from_h, gate)));
  };
  const auto blend = [&](Floats z, Floats n) ONEPASS_LAMBDA {
    store_table(mul_add(z, sub(load_table(at(tile.previous)), n), n), at(tile.result));
  };
  if constexpr (kUpdate == Update::kGru) {
    const Floats n = tanh(
        mul_add(sigmoid(both(0)), load_table(at(tile.from_h, 2)), load_table(at(tile.from_x, 2))));
    blend(sigmoid(both(1)), n);
  } else if constexpr (kUpdate == Update::kGruReset) {
    store_table(mul(sigmoid(both(0)), load_table(at(tile.previous))), at(tile.result));
    store_table(sigmoid(both(1)), at(tile.cell));
  } else if constexpr (kUpdate == Update::kGruCandidate) {
    blend(load_table(at(tile.cell)), tanh(both(2)));
  } else {
    const auto kept = [&](std::int64_t index, Floats values) ONEPASS_LAMBDA {
      if (kUpdate == Update::kLstmAndGates)
        store_table(values, at(tile.gates) + index * kUnitBlock);
      return values;
    };
    const Floats i = kept(0, sigmoid(both(0)));
    const Floats added = mul(i, kept(2, tanh(both(2))));
    const Floats f = kept(1, sigmoid(both(1)));
    const Floats c = mul_add(f, load_table(at(tile.cell)), added);
    store_table(c, at(tile.cell));
    const Floats o = kept(3, sigmoid(both(3)));
    store_table(mul(o, kept(4, tanh(c))), at(tile.result));
  }
}

template <Update kUpdate>
HWY_NOINLINE void update_rows(const CellTile tile) {
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (std::int64_t unit = 0; unit < tile.width; unit += step()) {
      update_step<kUpdate>(tile, row, unit);
    }
  }
}

void update_cells(Update update, const CellTile& tile) {
  using enum Update;
  switch (update) {
    case kLstm:
      return update_rows<kLstm>(tile);
    case kLstmAndGates:
      return update_rows<kLstmAndGates>(tile);
    case kGru:
      return update_rows<kGru>(tile);
    case kGruReset:
      return update_rows<kGruReset>(tile);
    case kGruCandidate:
      return update_rows<kGruCandidate>(tile);
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void update_cells(Update update, const CellTile& tile) {
  ONEPASS_DISPATCH(update_cells)(update, tile);
}

}  // namespace onepass::cpu
#endif
