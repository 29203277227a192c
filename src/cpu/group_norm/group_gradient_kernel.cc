#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/group_norm/group_gradient_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/group_norm/group_gradient_kernels.h"
#include "cpu/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Format, bool kLast>
struct Terms {
  template <class At>
  HWY_INLINE auto of(const float* table, At at) const {
    if constexpr (kLast) {
      return load_table(table + at.index);
    } else {
      return table[row];
    }
  }

  template <class At>
  HWY_INLINE Floats normalized(At at) const {
    return mul(add(load<Format>(at, o.x.row(row)), of(o.shift, at)), of(o.inverse, at));
  }

  /// dt. The activation is chosen in the loop, where a branch costs little beside it.
  template <class At>
  HWY_INLINE Floats incoming(At at, Floats n) const {
    using enum Activation;
    Floats dt = load<Format>(at, o.dy.row(row));
    if (o.activation == kNone) return dt;
    const Floats t = mul_add(n, of(o.gamma, at), of(o.beta, at));
    with_activation<kSilu, kGelu, kGeluTanh, kRelu, kQuickGelu>(
        o.activation, [&](auto tag) ONEPASS_LAMBDA {
          Floats unused = t;
          dt = mul(dt, differentiate<tag()>(t, unused));
        });
    return dt;
  }

  const GroupGradientOperands& o;
  std::int64_t row;
};

template <class Format, bool kLast>
HWY_NOINLINE void sum_rows(const GroupGradientOperands& shared, Extent extent,
                           const ChannelSums sums, bool keeps_dt) {
  const GroupGradientOperands o = shared;  // A copy, which no store can change.
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const Terms<Format, kLast> terms{o, row};
    Floats dt_sum = splat(0);
    Floats dt_n_sum = dt_sum;
    Floats n_sum = dt_sum;
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      const Floats n = inside(at, terms.normalized(at));
      const Floats dt = terms.incoming(at, n);
      if (keeps_dt) store<Format>(at, o.dx.row(row), dt, false);
      if constexpr (kLast) {
        add_to_table(dt, sums.dt + at.index);
        add_to_table(mul(dt, n), sums.dt_n + at.index);
        if (sums.n != nullptr) add_to_table(n, sums.n + at.index);
      } else {
        dt_sum = add(dt_sum, dt);
        dt_n_sum = mul_add(dt, n, dt_n_sum);
        n_sum = add(n_sum, n);
      }
    });
    if constexpr (!kLast) {
      sums.dt[row] += sum_of(dt_sum);
      sums.dt_n[row] += sum_of(dt_n_sum);
      if (sums.n != nullptr) sums.n[row] += sum_of(n_sum);
    }
  }
}

template <class Format, bool kLast>
HWY_NOINLINE void write_rows(const GroupGradientOperands& shared, Extent extent, const float* along,
                             const float* level) {
  const GroupGradientOperands o = shared;
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const Terms<Format, kLast> terms{o, row};
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      const Floats n = terms.normalized(at);
      const Floats direct = mul(terms.incoming(at, n), terms.of(o.gamma, at));
      const Floats rest = mul_add(n, terms.of(along, at), terms.of(level, at));
      store<Format>(at, o.dx.row(row), mul_add(direct, terms.of(o.inverse, at), rest), false);
    });
  }
}

void sum_group_gradient(const GroupGradientOperands& o, Extent extent, const ChannelSums& sums,
                        bool keeps_dt) {
  with_float32_or_mixed({o.dy.dtype, o.x.dtype}, [&]<class Format>(Format) ONEPASS_LAMBDA {
    o.channels_last ? sum_rows<Format, true>(o, extent, sums, keeps_dt)
                    : sum_rows<Format, false>(o, extent, sums, keeps_dt);
  });
}

void write_group_gradient(const GroupGradientOperands& o, Extent extent, const float* along,
                          const float* level) {
  with_float32_or_mixed({o.dy.dtype, o.x.dtype}, [&]<class Format>(Format) ONEPASS_LAMBDA {
    o.channels_last ? write_rows<Format, true>(o, extent, along, level)
                    : write_rows<Format, false>(o, extent, along, level);
  });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void sum_group_gradient(const GroupGradientOperands& operands, Extent extent,
                        const ChannelSums& sums, bool keeps_dt) {
  ONEPASS_DISPATCH(sum_group_gradient)(operands, extent, sums, keeps_dt);
}

void write_group_gradient(const GroupGradientOperands& operands, Extent extent, const float* along,
                          const float* level) {
  ONEPASS_DISPATCH(write_group_gradient)(operands, extent, along, level);
}

}  // namespace onepass::cpu
#endif
