// layer_norm, rms_norm, add_layer_norm and add_rms_norm: their checks, and their table entries.

#include "schema/norm.h"

#include "schema/table.h"

namespace onepass {
namespace {

/// Checks the parameters and options of a norm over such rows. Returns y's type.
template <class Options>
TensorType infer_norm(const Checker& check, DType dtype, const Shape& shape,
                      std::initializer_list<Argument> parameters, const Options& options,
                      int axis = -1) {
  for (const Argument& parameter : parameters) check.broadcasts(parameter, shape);
  check.epsilon(options.epsilon);
  check.finite("gamma_offset", options.gamma_offset);
  const int rank = shape.has_rank() ? shape.rank() : kMaxRank;
  if (axis < -rank || axis >= rank) {
    check.bad_value("axis must be from ", -rank, " to ", rank - 1, " for shape ", shape, ", got ",
                    axis);
  }
  return {check.result_dtype(options.dtype, dtype), shape};
}

template <class Inputs, class Options>
AddNormResults<TensorType> infer_add_norm(const Checker& check, const Inputs& in,
                                          std::initializer_list<Argument> parameters,
                                          const Options& options) {
  check.rows({"x1", in.x1});
  check.required({"x2", in.x2});
  const Shape shape = check.more_rows({"x2", in.x2}, in.x1.shape);
  const TensorType y = infer_norm(check, in.x1.dtype, shape, parameters, options);
  return {y, options.return_sum ? y : TensorType()};
}

}  // namespace

NormResults<TensorType> infer_layer_norm(const LayerNormInputs& in,
                                         const LayerNormOptions& options) {
  kLayerNorm.rows({"x", in.x});
  const int axis = options.axis;
  const TensorType y = infer_norm(kLayerNorm, in.x.dtype, in.x.shape,
                                  {{"gamma", in.gamma}, {"beta", in.beta}}, options, axis);
  TensorType stats;
  if (options.return_stats) {
    stats = {DType::kFloat32, y.shape.slice(0, axis < 0 ? axis + y.shape.rank() : axis)};
  }
  return {y, stats, stats};
}

TensorType infer_rms_norm(const RmsNormInputs& in, const RmsNormOptions& options) {
  kRmsNorm.rows({"x", in.x});
  return infer_norm(kRmsNorm, in.x.dtype, in.x.shape, {{"gamma", in.gamma}}, options, options.axis);
}

AddNormResults<TensorType> infer_add_layer_norm(const AddLayerNormInputs& in,
                                                const AddLayerNormOptions& options) {
  return infer_add_norm(kAddLayerNorm, in,
                        {{"gamma", in.gamma}, {"beta", in.beta}, {"bias", in.bias}}, options);
}

AddNormResults<TensorType> infer_add_rms_norm(const AddRmsNormInputs& in,
                                              const AddRmsNormOptions& options) {
  return infer_add_norm(kAddRmsNorm, in, {{"gamma", in.gamma}, {"bias", in.bias}}, options);
}

namespace table {
namespace {

Operator layer_norm_entry() {
  using Input = LayerNormInputs;
  using Option = LayerNormOptions;
  return {.name = "layer_norm",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"gamma", &Input::gamma},
                         {"beta", &Input::beta},
                         {"epsilon", &Option::epsilon},
                         {"axis", &Option::axis},
                         {"return_stats", &Option::return_stats},
                         {"gamma_offset", &Option::gamma_offset},
                         {"dtype", &Option::dtype}},
          .outputs = {{"y"}, {"mean", "return_stats"}, {"variance", "return_stats"}},
          .functions = functions_of<infer_layer_norm, layer_norm>(),
          .omits_outputs = true};
}

Operator rms_norm_entry() {
  using Input = RmsNormInputs;
  using Option = RmsNormOptions;
  return {.name = "rms_norm",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"gamma", &Input::gamma},
                         {"epsilon", &Option::epsilon},
                         {"axis", &Option::axis},
                         {"gamma_offset", &Option::gamma_offset},
                         {"dtype", &Option::dtype}},
          .outputs = {{"y"}},
          .functions = functions_of<infer_rms_norm, rms_norm>()};
}

Operator add_layer_norm_entry() {
  using Input = AddLayerNormInputs;
  using Option = AddLayerNormOptions;
  return {.name = "add_layer_norm",
          .parameters = {{"x1", &Input::x1, Need::kRequired},
                         {"x2", &Input::x2, Need::kRequired, Role::kSameShape},
                         {"gamma", &Input::gamma},
                         {"beta", &Input::beta},
                         {"bias", &Input::bias},
                         {"epsilon", &Option::epsilon},
                         {"return_sum", &Option::return_sum},
                         {"gamma_offset", &Option::gamma_offset},
                         {"dtype", &Option::dtype}},
          .outputs = {{"y"}, {"x", "return_sum"}},
          .functions = functions_of<infer_add_layer_norm, add_layer_norm>(),
          .omits_outputs = true};
}

Operator add_rms_norm_entry() {
  using Input = AddRmsNormInputs;
  using Option = AddRmsNormOptions;
  return {.name = "add_rms_norm",
          .parameters = {{"x1", &Input::x1, Need::kRequired},
                         {"x2", &Input::x2, Need::kRequired, Role::kSameShape},
                         {"gamma", &Input::gamma},
                         {"bias", &Input::bias},
                         {"epsilon", &Option::epsilon},
                         {"return_sum", &Option::return_sum},
                         {"gamma_offset", &Option::gamma_offset},
                         {"dtype", &Option::dtype}},
          .outputs = {{"y"}, {"x", "return_sum"}},
          .functions = functions_of<infer_add_rms_norm, add_rms_norm>(),
          .omits_outputs = true};
}

}  // namespace

std::vector<Operator> norm_operators() {
  return {layer_norm_entry(), rms_norm_entry(), add_layer_norm_entry(), add_rms_norm_entry()};
}

}  // namespace table
}  // namespace onepass
