// The formulas of LSTM and GRU, and their gradients.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/recurrent/cell_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/recurrent/cell_kernels.h"
#include "cpu/simd/activations-inl.h"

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

/// Four vectors of a table: one chunk of a row, or with kDown one vector of each of four rows.
template <bool kDown>
struct Place {
  HWY_INLINE Floats load(const Table& table, std::int64_t offset = 0) const {
    const auto one = [&](int index)
                         ONEPASS_LAMBDA { return hn::LoadU(F32(), at(table, index) + offset); };
    return floats(one(0), one(1), one(2), one(3));
  }

  HWY_INLINE void store(Floats all, const Table& table, std::int64_t offset = 0) const {
    hn::StoreU(part<0>(all), F32(), at(table, 0) + offset);
    hn::StoreU(part<1>(all), F32(), at(table, 1) + offset);
    hn::StoreU(part<2>(all), F32(), at(table, 2) + offset);
    hn::StoreU(part<3>(all), F32(), at(table, 3) + offset);
  }

  HWY_INLINE float* at(const Table& table, int index) const {
    return table.row(row) + unit + index * (kDown ? table.stride : lanes());
  }

  std::int64_t row;
  std::int64_t unit;
};

template <Update kUpdate, bool kDown>
HWY_INLINE void update_place(const CellTile& tile, Place<kDown> at) {
  const auto both = [&](std::int64_t gate) ONEPASS_LAMBDA {
    return add(at.load(tile.from_x, gate * tile.width), at.load(tile.from_h, gate * tile.width));
  };
  const auto blend = [&](Floats z, Floats n) ONEPASS_LAMBDA {
    at.store(mul_add(z, sub(at.load(tile.previous), n), n), tile.result);
  };
  const auto kept = [&](std::int64_t index, Floats values) ONEPASS_LAMBDA {
    if (kUpdate == Update::kLstmAndGates || kUpdate == Update::kGruAndGates) {
      at.store(values, tile.gates, index * kUnitBlock);
    }
    return values;
  };
  if constexpr (kUpdate == Update::kGru || kUpdate == Update::kGruAndGates) {
    const Floats r = kept(0, sigmoid(both(0)));
    const Floats n = tanh(mul_add(r, kept(3, at.load(tile.from_h, 2 * tile.width)),
                                  at.load(tile.from_x, 2 * tile.width)));
    blend(kept(1, sigmoid(both(1))), kept(2, n));
  } else if constexpr (kUpdate == Update::kGruReset) {
    at.store(mul(sigmoid(both(0)), at.load(tile.previous)), tile.result);
    at.store(sigmoid(both(1)), tile.cell);
  } else if constexpr (kUpdate == Update::kGruCandidate) {
    blend(at.load(tile.cell), tanh(both(2)));
  } else {
    const Floats i = kept(0, sigmoid(both(0)));
    const Floats added = mul(i, kept(2, tanh(both(2))));
    const Floats f = kept(1, sigmoid(both(1)));
    const Floats c = mul_add(f, at.load(tile.cell), added);
    at.store(c, tile.cell);
    const Floats o = kept(3, sigmoid(both(3)));
    at.store(mul(o, kept(4, tanh(c))), tile.result);
  }
}

template <Update kUpdate>
HWY_NOINLINE void update_rows(const CellTile tile) {
  std::int64_t row = 0;
  // Along a row, a block that is no whole number of chunks would leave lanes idle.
  for (; tile.width % chunk() != 0 && row + 4 <= tile.rows; row += 4) {
    for (std::int64_t unit = 0; unit < tile.width; unit += lanes()) {
      update_place<kUpdate>(tile, Place<true>{row, unit});
    }
  }
  for (; row < tile.rows; ++row) {
    for (std::int64_t unit = 0; unit < tile.width; unit += chunk()) {
      update_place<kUpdate>(tile, Place<false>{row, unit});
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
    case kGruAndGates:
      return update_rows<kGruAndGates>(tile);
    case kGruReset:
      return update_rows<kGruReset>(tile);
    case kGruCandidate:
      return update_rows<kGruCandidate>(tile);
  }
}

/// The gates of one position of a CellGradient.
template <class At>
struct Gates {
  HWY_INLINE Floats taped(std::int64_t gate) const {
    return load<Float32>(at, float_rows(cell.tape + gate * cell.units));
  }
  HWY_INLINE void give(float* row, std::int64_t gate, Floats gradient) const {
    store<Float32>(at, float_rows(row + gate * cell.units), gradient, false);
  }

  const CellGradient& cell;
  At at;
};

HWY_INLINE Floats through_sigmoid(Floats gradient, Floats y) {
  return mul(gradient, mul(y, sub(1.0F, y)));
}
HWY_INLINE Floats through_tanh(Floats gradient, Floats y) {
  return mul(gradient, mul(sub(1.0F, y), add(1.0F, y)));
}

void lstm_gradient(const CellGradient& shared) {
  const CellGradient cell = shared;  // A copy, which no store can change.
  sweep(0, cell.units, [&]<class At>(At at) ONEPASS_LAMBDA {
    const Gates<At> gates{cell, at};
    const Floats squashed =
        tanh(mul_add(gates.taped(1), gates.taped(4), mul(gates.taped(0), gates.taped(2))));
    const Floats dh = load_table(cell.dh + at.index);
    const Floats o = gates.taped(3);
    if (cell.from_h != nullptr) gates.give(cell.from_h, 0, mul(o, squashed));
    gates.give(cell.from_x, 3, through_sigmoid(mul(dh, squashed), o));
    const Floats dc = add(load_table(cell.carry + at.index), through_tanh(mul(dh, o), squashed));
    gates.give(cell.from_x, 0, through_sigmoid(mul(dc, gates.taped(2)), gates.taped(0)));
    gates.give(cell.from_x, 1, through_sigmoid(mul(dc, gates.taped(4)), gates.taped(1)));
    gates.give(cell.from_x, 2, through_tanh(mul(dc, gates.taped(0)), gates.taped(2)));
    store_table(mul(dc, gates.taped(1)), cell.carry + at.index);
  });
}

void gru_gradient(const CellGradient& shared) {
  const CellGradient cell = shared;
  sweep(0, cell.units, [&]<class At>(At at) ONEPASS_LAMBDA {
    const Gates<At> gates{cell, at};
    const auto give_both = [&](std::int64_t gate, Floats gradient) ONEPASS_LAMBDA {
      gates.give(cell.from_x, gate, gradient);
      gates.give(cell.from_h, gate, gradient);
    };
    const Floats dh = load_table(cell.dh + at.index);
    const Floats z = gates.taped(1);
    const Floats n = gates.taped(2);
    store_table(mul(dh, z), cell.carry + at.index);
    give_both(1, through_sigmoid(mul(dh, sub(gates.taped(4), n)), z));
    const Floats dn = through_tanh(mul(dh, sub(1.0F, z)), n);
    gates.give(cell.from_x, 2, dn);
    gates.give(cell.from_h, 2, mul(dn, gates.taped(0)));
    give_both(0, through_sigmoid(mul(dn, gates.taped(3)), gates.taped(0)));
  });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void update_cells(Update update, const CellTile& tile) {
  ONEPASS_DISPATCH(update_cells)(update, tile);
}

void lstm_gradient(const CellGradient& cell) { ONEPASS_DISPATCH(lstm_gradient)(cell); }

void gru_gradient(const CellGradient& cell) { ONEPASS_DISPATCH(gru_gradient)(cell); }

}  // namespace onepass::cpu
#endif
