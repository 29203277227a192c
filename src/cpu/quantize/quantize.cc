// add_rms_norm_dynamic_quant, and dynamic_quant, which is the same without the add and the norm.

#include <algorithm>
#include <array>
#include <limits>

#include "cpu/quantize/quantize_kernels.h"
#include "cpu/quantize/staged_quantizer.h"
#include "cpu/rows/row_operator.h"
#include "cpu/simd/row_scale.h"
#include "onepass/quant.h"
#include "schema/quantize.h"

namespace onepass {
namespace {

using Inputs = AddRmsNormDynamicQuantInputs;
using Options = AddRmsNormDynamicQuantOptions;
template <class T>
using Results = AddRmsNormDynamicQuantResults<T>;

constexpr double kLargestFloat = std::numeric_limits<float>::max();

/// Without gamma there is no norm. Without beta, one pass finds both the mean square and the
/// absolute maxima; with it, or when that pass leaves the range of float32, a second pass finds the
/// absolute maxima.
class QuantOperator final : public RowOperator {
 public:
  QuantOperator(const Inputs& in, const Results<Tensor>& out, const Options& options,
                QuantFormat format)
      : RowOperator(in.x1.shape, in.x1.shape.rank() - normalized_axes(in),
                    {.per_element = 0.3, .reduces = true}),
        options_(options),
        largest_(format.largest),
        normalizes_(in.gamma),
        x1_(grid().input(in.x1)),
        x2_(grid().input(in.x2)),
        gamma_(grid().parameter(in.gamma)),
        beta_(grid().parameter(in.beta)) {
    const auto add_branch = [&](const ConstTensor& smooth, const Tensor& quantized,
                                const Tensor& scale) {
      if (!quantized) return;
      branches_[branch_count_++] = {grid().parameter(smooth),
                                    grid().output(quantized, format.packed), grid().scalars(scale)};
    };
    add_branch(in.smooth_scale1, out.y1, out.scale1);
    add_branch(in.smooth_scale2, out.y2, out.scale2);
    y3_ = grid().output(out.y3);
    y4_ = grid().output(out.y4);
    sum_ = grid().output(out.x);
  }

  bool finalize(const Tile& tile, cpu::RowStates states) const override {
    return cpu::finalize_scales(operands(tile), {options_.epsilon, largest_, options_.min_scale},
                                tile.extent, states);
  }

  void measure(int pass, const Tile& tile, cpu::RowStates states,
               cpu::RowPartial* partials) const override {
    if (pass > 0 || !normalizes_) {
      cpu::measure_absmaxes(operands(tile), tile.extent, states, partials);
    } else if (beta_ == kAbsent) {
      cpu::measure_squares_and_absmaxes(operands(tile), tile.extent, partials);
    } else {
      cpu::measure_moments(operands(tile).x, false, tile.extent, partials);
    }
  }

  void finish(int pass, const cpu::RowPartial& total, cpu::RowState& state) const override {
    double gain = 1;
    if (pass == 0 && normalizes_) {
      state.norm = cpu::normalizer_for(total.moments, options_.epsilon);
      if (state.norm.prescale != 1) return;
      for (std::size_t k = 0; k < branch_count_; ++k) {
        if (!(total.absmaxes[k] >= 1e-20 && total.absmaxes[k] <= kLargestFloat)) return;
      }
      gain = state.norm.gain;
    }
    for (std::size_t k = 0; k < branch_count_; ++k) {
      const double absmax = std::max(total.absmaxes[k] * gain, options_.min_scale * largest_);
      const auto [scale, multiplier] = cpu::row_scale(absmax, largest_);
      state.scalars[k] = scale;
      state.multipliers[k] = multiplier;
    }
    state.complete = true;
  }

  void apply(const Tile& tile, cpu::RowStates states) const override {
    cpu::quantize(operands(tile), tile.extent, states);
    for (std::size_t k = 0; k < branch_count_; ++k)
      write_scalars(tile, branches_[k].scale, states, k);
  }

 private:
  struct Branch {
    Slot smooth = kAbsent;
    Slot quantized = kAbsent;
    Slot scale = kAbsent;
  };

  cpu::QuantOperands operands(const Tile& tile) const {
    return {.x = {tile[x1_], tile[x2_], {}, tile[sum_]},
            .affine = {tile[gamma_], tile[beta_], static_cast<float>(options_.gamma_offset)},
            .smooth = {tile[branches_[0].smooth], tile[branches_[1].smooth]},
            .type = options_.dst_type,
            .quantized = {tile[branches_[0].quantized], tile[branches_[1].quantized]},
            .y_float32 = tile[y3_],
            .y = tile[y4_]};
  }

  const Options& options_;
  double largest_;
  bool normalizes_;
  Slot x1_, x2_, gamma_, beta_, y3_, y4_, sum_;
  std::array<Branch, 2> branches_{};
  std::size_t branch_count_ = 0;
};

void run_rotated(const Checker& check, const Inputs& in, const Results<Tensor>& out,
                 const Options& options, const Context& context) {
  StagedQuantizer quantizer(in.x1.shape,
                            {options.dst_type, true, options.min_scale, normalized_axes(in)});
  const StagedNorm norm(quantizer.grid(), {in.x1, in.x2, in.gamma, {}}, false, options.epsilon,
                        options.gamma_offset);
  quantizer.add_inputs(in.beta, {in.smooth_scale1, in.smooth_scale2});
  quantizer.add_outputs({{{out.y1, out.scale1}, {out.y2, out.scale2}}}, {out.y3, out.y4});
  const Slot sum = quantizer.grid().output(out.x);
  quantizer.run(check, in.x1, context, [&](const Tile& tile, cpu::Operand& values) {
    if (in.gamma) {
      norm.normalize(tile, sum, values);
    } else {
      values = norm.source(tile);
    }
  });
}

void run(const Checker& check, const Inputs& in, const Results<Tensor>& out, const Options& options,
         const Context& context) {
  if (options.rotate) return run_rotated(check, in, out, options, context);
  QuantOperator(in, out, options, format_of(check, "dst_type", options.dst_type))
      .run(check, in.x1, context);
}

}  // namespace

void add_rms_norm_dynamic_quant(const Inputs& in, const Results<Tensor>& out,
                                const Options& options, const Context& context) {
  const Results<TensorType> types = infer_add_rms_norm_dynamic_quant(in, options);
  kRmsNormQuant.memory({{"x1", in.x1},
                        {"x2", in.x2},
                        {"gamma", in.gamma},
                        {"smooth_scale1", in.smooth_scale1},
                        {"smooth_scale2", in.smooth_scale2},
                        {"beta", in.beta}},
                       {{"y1", out.y1, types.y1},
                        {"y2", out.y2, types.y2},
                        {"y3", out.y3, types.y3},
                        {"y4", out.y4, types.y4},
                        {"x", out.x, types.x},
                        {"scale1", out.scale1, types.scale1, false},
                        {"scale2", out.scale2, types.scale2, false}},
                       context);
  run(kRmsNormQuant, in, out, options, context);
}

void dynamic_quant(const DynamicQuantInputs& in, const DynamicQuantResults<Tensor>& out,
                   const DynamicQuantOptions& options, const Context& context) {
  const DynamicQuantResults<TensorType> types = infer_dynamic_quant(in, options);
  kDynamicQuant.memory({{"x", in.x}, {"smooth_scale", in.smooth_scale}},
                       {{"y", out.y, types.y}, {"scale", out.scale, types.scale, false}}, context);
  run(kDynamicQuant, {.x1 = in.x, .smooth_scale1 = in.smooth_scale},
      {.y1 = out.y, .scale1 = out.scale}, {.dst_type = options.dst_type, .rotate = options.rotate},
      context);
}

}  // namespace onepass
