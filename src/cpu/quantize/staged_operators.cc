// add_layer_norm_dynamic_quant and activation_dynamic_quant.

#include "cpu/activation/gate_kernels.h"
#include "cpu/quantize/staged_quantizer.h"
#include "schema/activation.h"
#include "schema/quantize.h"

namespace onepass {

void add_layer_norm_dynamic_quant(const AddLayerNormDynamicQuantInputs& in,
                                  const AddLayerNormDynamicQuantResults<Tensor>& out,
                                  const AddLayerNormDynamicQuantOptions& options,
                                  const Context& context) {
  const auto types = infer_add_layer_norm_dynamic_quant(in, options);
  kLayerNormQuant.memory({{"x1", in.x1},
                          {"x2", in.x2},
                          {"gamma", in.gamma},
                          {"beta", in.beta},
                          {"smooth_scale", in.smooth_scale}},
                         {{"y", out.y, types.y},
                          {"scale", out.scale, types.scale, false},
                          {"normalized", out.normalized, types.normalized},
                          {"x", out.x, types.x}},
                         context);
  StagedQuantizer quantizer(in.x1.shape, {options.dst_type, options.rotate});
  const StagedNorm norm(quantizer.grid(), {in.x1, in.x2, in.gamma, in.beta}, true, options.epsilon,
                        0);
  quantizer.add_inputs({}, {in.smooth_scale});
  quantizer.add_outputs({{{out.y, out.scale}}}, {out.normalized});
  const Slot sum = quantizer.grid().output(out.x);
  quantizer.run(kLayerNormQuant, in.x1, context,
                [&](const Tile& tile, cpu::Operand& values) { norm.normalize(tile, sum, values); });
}

void activation_dynamic_quant(const ActivationDynamicQuantInputs& in,
                              const DynamicQuantResults<Tensor>& out,
                              const ActivationDynamicQuantOptions& options,
                              const Context& context) {
  const auto types = infer_activation_dynamic_quant(in, options);
  kActivationQuant.memory({{"x", in.x},
                           {"bias", in.bias},
                           {"up", in.up},
                           {"up_bias", in.up_bias},
                           {"smooth_scale", in.smooth_scale}},
                          {{"y", out.y, types.y}, {"scale", out.scale, types.scale, false}},
                          context);
  const GatedActivationInputs terms =
      options.gate ? split_gate(gate_inputs(in), *options.gate) : gate_inputs(in);
  StagedQuantizer quantizer(terms.x.shape, {options.dst_type, options.rotate});
  RowGrid& grid = quantizer.grid();
  const std::array slots{grid.input(terms.x), grid.input(terms.bias), grid.input(terms.up),
                         grid.input(terms.up_bias)};
  quantizer.add_inputs({}, {in.smooth_scale});
  quantizer.add_outputs({out});
  quantizer.run(kActivationQuant, in.x, context, [&](const Tile& tile, cpu::Operand& values) {
    cpu::epilogue({tile[slots[0]], tile[slots[1]], tile[slots[2]], tile[slots[3]],
                   options.activation, values},
                  tile.extent);
  });
}

}  // namespace onepass
