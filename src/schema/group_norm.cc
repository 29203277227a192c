// group_norm: its checks, and its table entry.

#include "schema/group_norm.h"

#include "schema/table.h"

namespace onepass {
namespace {

/// Checks a parameter of shape [C] or [N, C], which may tell N and C. Returns x's shape.
Shape with_channel_values(Argument argument, const Shape& shape) {
  const Shape& given = argument.tensor.shape;
  kGroupNorm.floating(argument);
  if (!argument.tensor || !given.has_rank()) return shape;
  if (given.rank() == 1) return shape.with(1, kGroupNorm.matches(argument, {shape[1]})[0]);
  if (given.rank() != 2) {
    kGroupNorm.bad_value(argument.name, " must have shape ", Shape{shape[1]}, " or ",
                         Shape{shape[0], shape[1]}, ", got ", given);
  }
  const Shape known = kGroupNorm.matches(argument, {shape[0], shape[1]});
  return shape.with(0, known[0]).with(1, known[1]);
}

}  // namespace

NormResults<TensorType> infer_group_norm(const GroupNormInputs& in,
                                         const GroupNormOptions& options) {
  kGroupNorm.rows({"x", in.x});
  Shape shape = in.x.shape;
  if (shape.has_rank() && (shape.rank() < 2 || shape.rank() > 5))
    kGroupNorm.bad_value("x must be [N, C, *] with 2 to 5 axes, got ", shape);
  for (const Argument& argument :
       {Argument{"gamma", in.gamma}, {"beta", in.beta}, {"bias", in.bias}}) {
    shape = with_channel_values(argument, shape);
  }
  const std::int64_t groups = options.num_groups;
  if (groups < 1) kGroupNorm.bad_value("num_groups must be positive, got ", groups);
  if (shape[1] != kUnknown && shape[1] % groups != 0) {
    kGroupNorm.bad_value("num_groups must divide the ", shape[1], " channels of x, got ", groups);
  }
  kGroupNorm.fits("x's samples and groups", {shape[0], groups});
  kGroupNorm.epsilon(options.epsilon);
  kGroupNorm.finite("gamma_offset", options.gamma_offset);
  if (options.activation == Activation::kSigmoid || options.activation > Activation::kQuickGelu) {
    kGroupNorm.bad_value("activation must be none, silu, gelu, gelu_tanh, quick_gelu or relu, got ",
                         name_of(options.activation));
  }
  const TensorType stats =
      options.return_stats ? TensorType{DType::kFloat32, {shape[0], groups}} : TensorType{};
  return {{in.x.dtype, shape}, stats, stats};
}

Strides group_norm_strides(const ConstTensor& x) {
  Strides strides = dense_strides(x.shape);
  if (is_channels_last(x)) {
    for (int axis = 2; axis < x.shape.rank(); ++axis)
      strides[static_cast<std::size_t>(axis)] *= x.shape[1];
    strides[1] = 1;
  }
  return strides;
}

namespace table {
namespace {

Operator group_norm_entry() {
  using Input = GroupNormInputs;
  using Option = GroupNormOptions;
  return {.name = "group_norm",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"num_groups", &Option::num_groups, Need::kRequired},
                         {"gamma", &Input::gamma, Role::kPerChannel},
                         {"beta", &Input::beta, Role::kPerChannel},
                         {"bias", &Input::bias, Role::kPerChannel},
                         {"epsilon", &Option::epsilon},
                         {"gamma_offset", &Option::gamma_offset},
                         {"activation", &Option::activation},
                         {"return_stats", &Option::return_stats}},
          .outputs = {{"y"}, {"mean", "return_stats"}, {"variance", "return_stats"}},
          .functions = functions_of<infer_group_norm, group_norm>(),
          .independent = Independent::kSamples,
          .omits_outputs = true,
          .strides = group_norm_strides};
}

}  // namespace

std::vector<Operator> group_norm_operators() { return {group_norm_entry()}; }

}  // namespace table
}  // namespace onepass
