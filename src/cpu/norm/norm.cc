// layer_norm, rms_norm, add_layer_norm and add_rms_norm: four faces of one operator.

#include "onepass/norm.h"

#include "cpu/norm/norm_kernels.h"
#include "cpu/rows/row_operator.h"
#include "schema/norm.h"

namespace onepass {
namespace {

const ConstTensor kNoInput;
const Tensor kNoOutput;
const TensorType kNoType;

/// The arguments of any of the four.
struct Norm {
  const Checker& check;
  bool centered;
  bool adds;
  const ConstTensor& x1;
  const ConstTensor& x2;
  const ConstTensor& bias;
  const ConstTensor& gamma;
  const ConstTensor& beta;
  double epsilon;
  double gamma_offset;
  int axis = -1;

  std::string_view x1_name() const { return adds ? "x1" : "x"; }
  int first_axis(const Shape& shape) const { return axis < 0 ? axis + shape.rank() : axis; }
};

struct NormTypes {
  const TensorType& y;
  const TensorType& sum = kNoType;
  const TensorType& stats = kNoType;
};

struct NormOutputs {
  const Tensor& y;
  const Tensor& sum = kNoOutput;
  const Tensor& mean = kNoOutput;
  const Tensor& variance = kNoOutput;
};

/// Whether normalize_plainly serves.
bool is_plain(const Norm& norm, const NormOutputs& out) {
  const Shape& shape = norm.x1.shape;
  const DType beta = norm.centered ? DType::kFloat32 : DType::kNone;
  return !norm.adds && !out.mean && norm.gamma_offset == 0 && norm.x1.dtype == DType::kFloat32 &&
         out.y.dtype == DType::kFloat32 && norm.gamma.dtype == DType::kFloat32 &&
         norm.beta.dtype == beta &&
         shape.slice(norm.first_axis(shape), shape.rank()).elements() <= cpu::kSliceColumns;
}

class NormOperator final : public RowOperator {
 public:
  NormOperator(const Norm& norm, const NormOutputs& out, bool plain)
      : RowOperator(norm.x1.shape, norm.first_axis(norm.x1.shape),
                    {.per_element = norm.adds ? 0.25 : 0.16, .reduces = true, .overlaps = plain}),
        norm_(norm),
        plain_(plain),
        x1_(grid().input(norm.x1)),
        x2_(grid().input(norm.x2)),
        bias_(grid().input(norm.bias)),
        gamma_(grid().parameter(norm.gamma)),
        beta_(grid().parameter(norm.beta)),
        y_(grid().output(out.y)),
        sum_(grid().output(out.sum)),
        mean_(grid().scalars(out.mean)),
        variance_(grid().scalars(out.variance)) {}

  bool finalize(const Tile& tile, cpu::RowStates states) const override {
    if (!plain_)
      cpu::finalize_norms(source(tile), norm_.centered, norm_.epsilon, tile.extent, states);
    return true;
  }

  void measure(int /*pass*/, const Tile& tile, cpu::RowStates /*states*/,
               cpu::RowPartial* partials) const override {
    cpu::measure_moments(source(tile), norm_.centered, tile.extent, partials);
  }

  void finish(int /*pass*/, const cpu::RowPartial& total, cpu::RowState& state) const override {
    state = cpu::norm_state(total.moments, norm_.epsilon);
  }

  void apply(const Tile& tile, cpu::RowStates states) const override {
    const cpu::NormOperands operands{
        source(tile),
        {tile[gamma_], tile[beta_], static_cast<float>(norm_.gamma_offset)},
        tile[y_]};
    if (plain_) return cpu::normalize_plainly(operands, norm_.epsilon, tile.extent);
    cpu::normalize(operands, tile.extent, states);
    write_scalars(tile, mean_, states, 0);
    write_scalars(tile, variance_, states, 1);
  }

 private:
  cpu::SumOperands source(const Tile& tile) const {
    return {tile[x1_], tile[x2_], tile[bias_], tile[sum_]};
  }

  const Norm& norm_;
  bool plain_;
  Slot x1_, x2_, bias_, gamma_, beta_, y_, sum_, mean_, variance_;
};

void run(const Norm& norm, const NormTypes& types, const NormOutputs& out, const Context& context) {
  norm.check.memory({{norm.x1_name(), norm.x1},
                     {"x2", norm.x2},
                     {"bias", norm.bias},
                     {"gamma", norm.gamma},
                     {"beta", norm.beta}},
                    {{"y", out.y, types.y},
                     {"x", out.sum, types.sum},
                     {"mean", out.mean, types.stats, false},
                     {"variance", out.variance, types.stats, false}},
                    context);
  NormOperator(norm, out, is_plain(norm, out)).run(norm.check, norm.x1, context);
}

Norm describe(const LayerNormInputs& in, const LayerNormOptions& options) {
  return {.check = kLayerNorm,
          .centered = true,
          .adds = false,
          .x1 = in.x,
          .x2 = kNoInput,
          .bias = kNoInput,
          .gamma = in.gamma,
          .beta = in.beta,
          .epsilon = options.epsilon,
          .gamma_offset = options.gamma_offset,
          .axis = options.axis};
}

Norm describe(const RmsNormInputs& in, const RmsNormOptions& options) {
  return {.check = kRmsNorm,
          .centered = false,
          .adds = false,
          .x1 = in.x,
          .x2 = kNoInput,
          .bias = kNoInput,
          .gamma = in.gamma,
          .beta = kNoInput,
          .epsilon = options.epsilon,
          .gamma_offset = options.gamma_offset,
          .axis = options.axis};
}

Norm describe(const AddLayerNormInputs& in, const AddLayerNormOptions& options) {
  return {.check = kAddLayerNorm,
          .centered = true,
          .adds = true,
          .x1 = in.x1,
          .x2 = in.x2,
          .bias = in.bias,
          .gamma = in.gamma,
          .beta = in.beta,
          .epsilon = options.epsilon,
          .gamma_offset = options.gamma_offset};
}

Norm describe(const AddRmsNormInputs& in, const AddRmsNormOptions& options) {
  return {.check = kAddRmsNorm,
          .centered = false,
          .adds = true,
          .x1 = in.x1,
          .x2 = in.x2,
          .bias = in.bias,
          .gamma = in.gamma,
          .beta = kNoInput,
          .epsilon = options.epsilon,
          .gamma_offset = options.gamma_offset};
}

}  // namespace

void layer_norm(const LayerNormInputs& in, const NormResults<Tensor>& out,
                const LayerNormOptions& options, const Context& context) {
  const auto types = infer_layer_norm(in, options);
  run(describe(in, options), {.y = types.y, .stats = types.mean},
      {.y = out.y, .mean = out.mean, .variance = out.variance}, context);
}

void rms_norm(const RmsNormInputs& in, const Tensor& y, const RmsNormOptions& options,
              const Context& context) {
  run(describe(in, options), {.y = infer_rms_norm(in, options)}, {.y = y}, context);
}

void add_layer_norm(const AddLayerNormInputs& in, const AddNormResults<Tensor>& out,
                    const AddLayerNormOptions& options, const Context& context) {
  const auto types = infer_add_layer_norm(in, options);
  run(describe(in, options), {.y = types.y, .sum = types.x}, {.y = out.y, .sum = out.x}, context);
}

void add_rms_norm(const AddRmsNormInputs& in, const AddNormResults<Tensor>& out,
                  const AddRmsNormOptions& options, const Context& context) {
  const auto types = infer_add_rms_norm(in, options);
  run(describe(in, options), {.y = types.y, .sum = types.x}, {.y = out.y, .sum = out.x}, context);
}

}  // namespace onepass
