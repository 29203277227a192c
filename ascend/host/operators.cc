// Each operator infers its results as the CPU back end does, refuses what its kernel lacks, plans
// and launches.

#include "host/operators.h"

#include <algorithm>

#include "base/checker.h"
#include "host/call.h"
#include "host/local_group_norm.h"
#include "host/planner.h"
#include "host/storage.h"
#include "schema/quantize.h"

namespace onepass::ascend {
namespace {

constexpr Checker kQuant("ascend::add_rms_norm_dynamic_quant");
constexpr Checker kLayerNorm("ascend::layer_norm");
constexpr Checker kGroupNorm("ascend::group_norm");
constexpr Checker kGate("ascend::bias_gate_gelu");

using kernel::kFloatBytes;

/// The UB that each element of a tile takes in a double-buffered queue.
int queued(const TensorType& type) { return 2 * size_of(type.dtype); }

Footprint with_vectors(Footprint footprint, std::initializer_list<DType> vectors) {
  for (const DType dtype : vectors) {
    footprint.vectors += dtype != DType::kNone ? 1 : 0;
    footprint.vector_bytes = std::max(footprint.vector_bytes, size_of(dtype));
  }
  return footprint;
}

kernel::Nonlinearity nonlinearity_of(Activation activation) {
  switch (activation) {
    case Activation::kNone:
      return kernel::kIdentity;
    case Activation::kGeluTanh:
      return kernel::kGeluTanh;
    case Activation::kSilu:
      return kernel::kSilu;
    case Activation::kRelu:
      return kernel::kRelu;
    default:
      kGroupNorm.bad_value("activation must be none, silu, gelu_tanh or relu, got ",
                           name_of(activation));
  }
}

std::int64_t elements_before(const Shape& shape, int axis) {
  return shape.slice(0, axis).elements();
}

/// Of the shapes that broadcast to x's, the kernel takes those with one value for each column.
void require_vector(const Argument& argument, const Shape& columns) {
  const Shape& shape = argument.tensor.shape;
  if (!argument.tensor) return;
  const int extra = std::max(shape.rank() - columns.rank(), 0);
  if (elements_before(shape, extra) != 1 || shape.elements() != columns.elements()) {
    kLayerNorm.bad_value(argument.name, " must have the normalized shape ", columns, ", got ",
                         shape);
  }
}

}  // namespace

void add_rms_norm_dynamic_quant(const AddRmsNormDynamicQuantInputs& in,
                                const AddRmsNormDynamicQuantResults<Tensor>& out,
                                const AddRmsNormDynamicQuantOptions& options,
                                const Device& device) {
  const auto types = infer_add_rms_norm_dynamic_quant(in, options);
  const Chip& chip = *device.chip;
  if (!chip.writes(options.dst_type)) {
    kQuant.bad_value("dst_type must be int8", chip.is_kirin ? "" : " or int4", " on the ",
                     chip.name, ", got ", name_of(options.dst_type));
  }
  if (chip.is_kirin && (in.beta || options.output_mask)) {
    kQuant.bad_value(in.beta ? "beta" : "output_mask", " must be left out on the ", chip.name);
  }
  if (options.rotate) kQuant.bad_value("rotate must be off, as the kernel has no rotation");
  Call call(kQuant, device, 2,
            {{"x1", in.x1},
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
             {"scale2", out.scale2, types.scale2, false}});
  const int output_bytes = types.y3 ? kFloatBytes : size_of(in.x1.dtype);
  // A spilled sum needs a queue of its own, and leaves through the output queue as float32.
  const Footprint footprint =
      with_vectors({.per_element = queued(in.x1) + queued(in.x2) + 2 * kFloatBytes,
                    .per_spilled = 2 * kFloatBytes + 2 * (kFloatBytes - output_bytes),
                    .output_bytes = output_bytes,
                    .shared_input_bytes = std::max(size_of(in.x1.dtype), size_of(in.x2.dtype))},
                   {in.gamma.dtype, in.smooth_scale1.dtype, in.smooth_scale2.dtype, in.beta.dtype});
  const Shape& shape = in.x1.shape;
  auto [grid, cores] = call.planner(footprint).rows(
      elements_before(shape, shape.rank() - in.gamma.shape.rank()), in.gamma.shape.elements());
  const bool spills = grid.key == kernel::kSliceD;
  if (spills) grid.output_bytes = kFloatBytes;
  const double largest = format_of(kQuant, "dst_type", options.dst_type).largest;
  call.launch(kernel::QuantTiling{.grid = grid,
                                  .epsilon = epsilon_of(options.epsilon),
                                  .gamma_offset = static_cast<float>(options.gamma_offset),
                                  .largest_quantized = static_cast<float>(largest),
                                  .min_absmax = static_cast<float>(options.min_scale * largest),
                                  .x1 = storage_of(in.x1),
                                  .x2 = storage_of(in.x2),
                                  .gamma = storage_of(in.gamma),
                                  .smooth1 = storage_of(in.smooth_scale1),
                                  .smooth2 = storage_of(in.smooth_scale2),
                                  .beta = storage_of(in.beta),
                                  .y1 = types.y1 ? storage_of(options.dst_type) : kernel::kAbsent,
                                  .y2 = types.y2 ? storage_of(options.dst_type) : kernel::kAbsent,
                                  .y3 = storage_of(types.y3),
                                  .y4 = storage_of(types.y4)},
              cores, spills ? sizeof(float) * cores * grid.padded_width : 0);
}

void layer_norm(const LayerNormInputs& in, const NormResults<Tensor>& out,
                const LayerNormOptions& options, const Device& device) {
  const NormResults<TensorType> types = infer_layer_norm(in, options);
  Call call(kLayerNorm, device, 1, {{"x", in.x}, {"gamma", in.gamma}, {"beta", in.beta}},
            {{"y", out.y, types.y},
             {"mean", out.mean, types.mean, false},
             {"variance", out.variance, types.variance, false}});
  const Shape& shape = in.x.shape;
  const int axis = options.axis < 0 ? options.axis + shape.rank() : options.axis;
  const Shape columns = shape.slice(axis, shape.rank());
  require_vector({"gamma", in.gamma}, columns);
  require_vector({"beta", in.beta}, columns);
  const Footprint footprint = with_vectors({.per_element = queued(in.x),
                                            .per_column = kFloatBytes,
                                            .output_bytes = size_of(types.y.dtype)},
                                           {in.gamma.dtype, in.beta.dtype});
  const auto [grid, cores] =
      call.planner(footprint).rows(elements_before(shape, axis), columns.elements());
  call.launch(kernel::LayerNormTiling{.grid = grid,
                                      .epsilon = epsilon_of(options.epsilon),
                                      .gamma_offset = static_cast<float>(options.gamma_offset),
                                      .x = storage_of(in.x),
                                      .gamma = storage_of(in.gamma),
                                      .beta = storage_of(in.beta),
                                      .y = storage_of(types.y),
                                      .stats = storage_of(types.mean)},
              cores);
}

void group_norm(const GroupNormInputs& in, const NormResults<Tensor>& out,
                const GroupNormOptions& options, const Device& device) {
  const NormResults<TensorType> types = infer_group_norm(in, options);
  Call call(kGroupNorm, device, 1,
            {{"x", in.x}, {"gamma", in.gamma}, {"beta", in.beta}, {"bias", in.bias}},
            {{"y", out.y, types.y},
             {"mean", out.mean, types.mean, false},
             {"variance", out.variance, types.variance, false}});
  const Shape& shape = in.x.shape;
  const Footprint footprint{.per_element = queued(in.x),
                            .per_column = kFloatBytes,
                            .per_channel = 2 * kFloatBytes,
                            .output_bytes = size_of(in.x.dtype)};
  const auto [grid, cores] =
      call.planner(footprint).groups(shape[0] * options.num_groups, shape[1] / options.num_groups,
                                     shape.slice(2, shape.rank()).elements());
  kernel::LocalGroupNormTiling local{};
  if (grid.key == kernel::kSingleRow) {
    local =
        local_group_norm_tiling({.shape = {1, grid.band_rows, grid.width},
                                 .reuse_source = true,
                                 .epsilon = options.epsilon,
                                 .pitch = grid.padded_width},
                                std::int64_t{kFloatBytes} * (kernel::kReducerFloats + grid.pitch));
  }
  call.launch(kernel::GroupNormTiling{.grid = grid,
                                      .epsilon = epsilon_of(options.epsilon),
                                      .gamma_offset = static_cast<float>(options.gamma_offset),
                                      .activation = nonlinearity_of(options.activation),
                                      .gamma_size = in.gamma.shape.elements(),
                                      .beta_size = in.beta.shape.elements(),
                                      .bias_size = in.bias.shape.elements(),
                                      .x = storage_of(in.x),
                                      .gamma = storage_of(in.gamma),
                                      .beta = storage_of(in.beta),
                                      .bias = storage_of(in.bias),
                                      .stats = storage_of(types.mean),
                                      .local = local},
              cores);
}

void bias_gate_gelu(const BiasGateGeluInputs& in, const Tensor& y, const Device& device) {
  const TensorType type = infer_bias_gate_gelu(in);
  Call call(kGate, device, 1, {{"x", in.x}, {"bias", in.bias}}, {{"y", y, type}});
  const Footprint footprint{
      .per_element = 2 * queued(in.x) + kFloatBytes,
      .per_column = kFloatBytes + (in.bias ? queued(in.bias) + 2 * kFloatBytes : 0),
      .output_bytes = size_of(type.dtype)};
  const Shape& shape = type.shape;
  const auto [grid, cores] =
      call.planner(footprint).elements(elements_before(shape, shape.rank() - 1), shape[-1]);
  call.launch(kernel::GateTiling{grid, storage_of(in.x), storage_of(in.bias)}, cores);
}

}  // namespace onepass::ascend
