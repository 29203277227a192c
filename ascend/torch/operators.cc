// The kernels as PyTorch operators on the PrivateUse1 device. onepass.torch defines the schemas of
// torch.ops.onepass, with their fake kernels and gradients, and this adds the device to them.

#include "host/operators.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/checker.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"
#include "torch_npu/csrc/core/npu/NPUStream.h"

namespace onepass::ascend {
namespace {

using Optional = std::optional<at::Tensor>;
using Text = std::string_view;

constexpr auto kTypes = std::to_array<std::pair<at::ScalarType, DType>>({
    {at::kFloat, DType::kFloat32},
    {at::kHalf, DType::kFloat16},
    {at::kBFloat16, DType::kBFloat16},
    {at::kChar, DType::kInt8},
    {at::kByte, DType::kUInt8},
    {at::kInt, DType::kInt32},
    {at::kLong, DType::kInt64},
    {at::kFloat8_e4m3fn, DType::kFloat8E4M3FN},
    {at::kFloat8_e5m2, DType::kFloat8E5M2},
});

/// ACL's NCHW, NHWC, ND and NCDHW, in which memory is as the strides say.
constexpr std::array<std::int64_t, 4> kPlainFormats{0, 1, 2, 30};

/// One call's tensors, which are all on the device of its first.
class Tensors {
 public:
  Tensors(Text op, const at::Tensor& first) : check_(op), device_(first.device()) {
    if (!device_.is_privateuseone()) {
      check_.bad_value("the first input must be on an NPU, got ", device_.str());
    }
    guard_.reset_device(device_);
  }

  DType dtype(Text name, at::ScalarType type) const {
    const auto* found = std::ranges::find(kTypes, type, &decltype(kTypes)::value_type::first);
    if (found == kTypes.end())
      check_.bad_type(name, " has the unsupported type ", c10::toString(type));
    return found->second;
  }

  Tensor operator()(Text name, const Optional& given) const {
    if (!given || !given->defined()) return {};
    if (given->device() != device_) {
      check_.bad_value(name, " must be on ", device_.str(), ", got ", given->device().str());
    }
    if (given->dim() > kMaxRank || !given->is_contiguous() || given->is_neg() ||
        std::ranges::count(kPlainFormats, at_npu::native::get_npu_format(*given)) == 0) {
      check_.bad_value(name, " must be dense and row-major, with at most ", kMaxRank, " axes");
    }
    Shape shape;
    for (const std::int64_t size : given->sizes()) shape.push_back(size);
    return {given->data_ptr(), dtype(name, given->scalar_type()), shape};
  }

  /// Calls op(views, device) on the current stream, with new results of these types. An absent
  /// result is an empty tensor, as on the CPU.
  template <class Op, class... Types>
  auto run(const Op& op, const Types&... types) const {
    const std::array results{empty(types)...};
    std::array<Tensor, sizeof...(Types)> views{types...};
    for (std::size_t i = 0; i < views.size(); ++i)
      views[i].data = views[i] ? results[i].data_ptr() : nullptr;
    Plan plan;
    op(views, Device{.plan_only = &plan});
    // The allocator gives the workspace only to later work on the same stream.
    const at::Tensor workspace =
        empty({DType::kUInt8, {static_cast<std::int64_t>(plan.scratch_bytes)}});
    op(views,
       Device{.stream = stream(),
              .workspace = {static_cast<std::byte*>(workspace.data_ptr()), plan.scratch_bytes}});
    return std::tuple_cat(results);
  }

  /// torch_npu first sends on what it has queued for the stream.
  static void* stream() { return c10_npu::getCurrentNPUStream().stream(); }

  const Checker& check() const { return check_; }

 private:
  at::Tensor empty(const TensorType& type) const {
    if (!type) return at::empty({0}, at::device(device_));
    const auto* found =
        std::ranges::find(kTypes, type.dtype, &decltype(kTypes)::value_type::second);
    return at::empty(at::IntArrayRef(type.shape.begin(), type.shape.end()),
                     at::device(device_).dtype(found->first));
  }

  Checker check_;
  at::Device device_;
  c10::OptionalDeviceGuard guard_;
};

auto quant_on_npu(const at::Tensor& x1, const Optional& x2, const at::Tensor& gamma,
                  const Optional& smooth1, const Optional& smooth2, const Optional& beta,
                  double epsilon, double gamma_offset, const std::optional<c10::List<bool>>& mask,
                  Text dst_type, double min_scale, bool rotate) {
  const Tensors of("ascend::add_rms_norm_dynamic_quant", x1);
  const AddRmsNormDynamicQuantInputs in{of("x1", x1),
                                        of("x2", x2),
                                        of("gamma", gamma),
                                        of("smooth_scale1", smooth1),
                                        of("smooth_scale2", smooth2),
                                        of("beta", beta)};
  AddRmsNormDynamicQuantOptions options{epsilon,   gamma_offset, {}, quant_type_named(dst_type),
                                        min_scale, rotate};
  if (mask) {
    if (mask->size() != 4)
      of.check().bad_value("output_mask must have 4 flags, got ", mask->size());
    options.output_mask = {mask->get(0), mask->get(1), mask->get(2), mask->get(3)};
  }
  const auto [y1, y2, y3, y4, x, scale1, scale2] = infer_add_rms_norm_dynamic_quant(in, options);
  const auto op = [&](const auto& out, const Device& device) {
    add_rms_norm_dynamic_quant(in, {out[0], out[1], out[2], out[3], out[4], out[5], out[6]},
                               options, device);
  };
  return of.run(op, y1, y2, y3, y4, x, scale1, scale2);
}

/// y alone, or with its mean and variance.
template <bool kStats, class Op>
auto run_norm(const Tensors& of, const NormResults<TensorType>& types, const Op& op) {
  auto results =
      of.run([&](const auto& out, const Device& device) { op({out[0], out[1], out[2]}, device); },
             types.y, types.mean, types.variance);
  if constexpr (kStats) {
    return results;
  } else {
    return std::get<0>(results);
  }
}

template <bool kStats>
auto layer_norm_on_npu(const at::Tensor& x, const Optional& gamma, const Optional& beta,
                       double epsilon, std::int64_t axis, double gamma_offset,
                       std::optional<at::ScalarType> dtype) {
  const Tensors of("ascend::layer_norm", x);
  const LayerNormInputs in{of("x", x), of("gamma", gamma), of("beta", beta)};
  if (!std::in_range<int>(axis)) of.check().bad_value("axis is out of range, got ", axis);
  const LayerNormOptions options{epsilon, static_cast<int>(axis), kStats, gamma_offset,
                                 dtype ? of.dtype("dtype", *dtype) : DType::kNone};
  return run_norm<kStats>(of, infer_layer_norm(in, options),
                          [&](const NormResults<Tensor>& out, const Device& device) {
                            layer_norm(in, out, options, device);
                          });
}

template <bool kStats>
auto group_norm_on_npu(const at::Tensor& x, std::int64_t num_groups, const Optional& gamma,
                       const Optional& beta, const Optional& bias, double epsilon,
                       double gamma_offset, std::optional<Text> activation) {
  const Tensors of("ascend::group_norm", x);
  const GroupNormInputs in{of("x", x), of("gamma", gamma), of("beta", beta), of("bias", bias)};
  const GroupNormOptions options{num_groups, epsilon, gamma_offset,
                                 activation ? activation_named(*activation) : Activation::kNone,
                                 kStats};
  return run_norm<kStats>(of, infer_group_norm(in, options),
                          [&](const NormResults<Tensor>& out, const Device& device) {
                            group_norm(in, out, options, device);
                          });
}

at::Tensor gate_on_npu(const at::Tensor& x, const Optional& bias) {
  const Tensors of("ascend::bias_gate_gelu", x);
  const BiasGateGeluInputs in{of("x", x), of("bias", bias)};
  const auto op = [&](const auto& out, const Device& device) {
    bias_gate_gelu(in, out[0], device);
  };
  return std::get<0>(of.run(op, infer_bias_gate_gelu(in)));
}

auto rnn_on_npu(const at::Tensor& x, const at::Tensor& weight_input,
                const at::Tensor& weight_hidden, const Optional& b, const Optional& seq_length,
                const Optional& init_h, const Optional& init_c, Text gate_order, double forget_bias,
                Text direction, std::optional<Text> quantize, bool return_gates) {
  const Tensors of("ascend::dynamic_rnn_v2", x);
  const DynamicRnnV2Inputs in{
      of("x", x),          of("weight_input", weight_input), of("weight_hidden", weight_hidden),
      of("b", b),          of("seq_length", seq_length),     of("init_h", init_h),
      of("init_c", init_c)};
  const DynamicRnnV2Options options{
      gate_order, forget_bias, direction_named(direction),
      quantize ? std::optional(quant_type_named(*quantize)) : std::nullopt, return_gates};
  const auto [y, h, c, i, j, f, o, tanhc] = infer_dynamic_rnn_v2(in, options);
  const auto op = [&](const auto& out, const Device& device) {
    dynamic_rnn_v2(in, {out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7]}, options,
                   device);
  };
  return of.run(op, y, h, c, i, j, f, o, tanhc);
}

/// The kernel as it is launched: the caller gives the cores, the result's memory and the sizes.
void launch_gate(std::int64_t block_dim, const at::Tensor& x, const at::Tensor& bias,
                 const at::Tensor& out, std::int64_t rows, std::int64_t width) {
  const Tensors of("ascend_ops::bias_gate_gelu", x);
  const BiasGateGeluInputs in{of("x", x), of("bias", bias)};
  if (block_dim < 1 || block_dim > 65535) {
    of.check().bad_value("block_dim must be from 1 to 65535, got ", block_dim);
  }
  if (in.x.shape != Shape{rows, width}) {
    of.check().bad_value("x must be [rows, width] = [", rows, ", ", width, "], got ", in.x.shape);
  }
  const Tensor y = of("out", out);
  const TensorType type = infer_bias_gate_gelu(in);
  if (y.dtype != type.dtype) of.check().bad_type("out must be ", type.dtype, ", got ", y.dtype);
  if (y.shape != type.shape) {
    of.check().bad_value("out must be [rows, width / 2] = ", type.shape, ", got ", y.shape);
  }
  bias_gate_gelu(in, y, {.stream = Tensors::stream(), .cores = static_cast<int>(block_dim)});
  out.unsafeGetTensorImpl()->bump_version();
}

/// Gives an Error the Python class that it has on the CPU.
template <auto kFunction>
struct Translated;

template <class Result, class... Arguments, Result (*kFunction)(Arguments...)>
struct Translated<kFunction> {
  static Result call(Arguments... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const Error& error) {
      TORCH_CHECK_TYPE(error.kind() != Error::Kind::kType, error.what());
      TORCH_CHECK_VALUE(false, error.what());
    }
  }
};

TORCH_LIBRARY(ascend_ops, library) {
  library.def(
      "bias_gate_gelu(int block_dim, Tensor x, Tensor bias, Tensor(a!) out, int rows, int width) "
      "-> ()");
  // On every device, so that the wrong one is refused by name.
  library.impl("bias_gate_gelu", c10::DispatchKey::CompositeExplicitAutograd,
               &Translated<launch_gate>::call);
}

TORCH_LIBRARY_IMPL(onepass, PrivateUse1, library) {
  library.impl("add_rms_norm_dynamic_quant", &Translated<quant_on_npu>::call);
  library.impl("layer_norm", &Translated<layer_norm_on_npu<false>>::call);
  library.impl("layer_norm_with_stats", &Translated<layer_norm_on_npu<true>>::call);
  library.impl("group_norm", &Translated<group_norm_on_npu<false>>::call);
  library.impl("group_norm_with_stats", &Translated<group_norm_on_npu<true>>::call);
  library.impl("bias_gate_gelu", &Translated<gate_on_npu>::call);
  library.impl("dynamic_rnn_v2", &Translated<rnn_on_npu>::call);
}

}  // namespace
}  // namespace onepass::ascend
