#include "onepass/linear.h"

#include <algorithm>

#include "core/float_mode.h"
#include "core/launch.h"
#include "core/parallel.h"
#include "core/scalar.h"
#include "ops/line.h"
#include "ops/packed_matrix.h"

namespace onepass {
namespace {

constexpr Checker kLinear("QuantizedLinear");

/// A piece of work: enough rows to repay streaming the weights, and columns to repay staging rows.
constexpr std::int64_t kPieceRows = 64;
constexpr std::int64_t kPieceColumns = 128;
constexpr std::int64_t kProductStride = odd_lines(4 * kPieceColumns) / 4;

/// Returns [N, K].
Shape check_weights(const QuantizedLinearWeights& weights) {
  kLinear.required({"weight", weights.weight});
  const Shape shape = kLinear.floats({"weight", weights.weight}, {kUnknown, kUnknown});
  if (shape[0] == 0 || shape[1] == 0) kLinear.bad_value("weight must not be empty, got ", shape);
  check_int8_depth(kLinear, "weight", shape[1]);
  return shape.with(0, kLinear.floats({"bias", weights.bias}, {shape[0]})[0]);
}

TensorType infer_product(const Shape& weight, const QuantizedLinearInputs& in,
                         const QuantizedLinearOptions& options) {
  kLinear.required({"y", in.y});
  kLinear.required({"scale", in.scale});
  if (in.y.dtype != DType::kInt8) kLinear.bad_type("y must be int8, got ", in.y.dtype);
  if (in.scale.dtype != DType::kFloat32) {
    kLinear.bad_type("scale must be float32, got ", in.scale.dtype);
  }
  if (in.y.shape.rank() == 0) kLinear.bad_value("y must have at least one axis, got a scalar");
  kLinear.matches({"y", in.y}, in.y.shape.with(-1, weight[1]));
  Shape shape = kLinear.matches({"scale", in.scale}, in.y.shape.slice(0, in.y.shape.rank() - 1));
  shape.push_back(weight[0]);
  return {kLinear.result_dtype(options.dtype, DType::kFloat32), shape};
}

/// The byte offsets of a tensor's rows, which its first `rank` axes count.
Axes rows_of(const ConstTensor& tensor, int rank) {
  Axes axes;
  axes.append(tensor, tensor.shape, 0, rank);
  return axes;
}

class LinearCall {
 public:
  LinearCall(const cpu::Panels& panels, const QuantizedLinearInputs& in, const Tensor& out)
      : panels_(panels),
        in_(in),
        out_(out),
        y_rows_(rows_of(in.y, in.scale.shape.rank())),
        scale_rows_(rows_of(in.scale, in.scale.shape.rank())),
        out_rows_(rows_of(out, in.scale.shape.rank())),
        rows_(in.scale.shape.elements()),
        columns_(out.shape[-1]),
        blocks_(ceil_div(rows_, kPieceRows)),
        height_(blocks_ == 0 ? 0 : ceil_div(rows_, blocks_)),
        strips_(ceil_div(columns_, kPieceColumns)),
        code_stride_(cpu::code_row_bytes(panels.depth)) {}

  void run(const Context& context) const {
    const double work = static_cast<double>(blocks_) *
                        product_time(static_cast<double>(height_),
                                     static_cast<double>(columns_ * panels_.depth), DType::kInt8);
    const auto tasks = static_cast<int>(std::min<std::int64_t>(
        task_count(context, work), std::max<std::int64_t>(blocks_ * strips_, 1)));
    Carver counter;
    carve(counter);
    const std::int64_t task_bytes = counter.used();
    const Plan plan{Strategy::kNormal, tasks, scratch_size(tasks * task_bytes)};
    launch(kLinear, in_.y, plan, context, [&](std::byte* scratch) {
      const auto space_of = [&](int task) {
        Carver carver(scratch + task * task_bytes);
        return carve(carver);
      };
      for (int task = 0; task < tasks; ++task) *space_of(task).staged = -1;
      parallel_for(context, tasks, blocks_ * strips_, [&](int task, std::int64_t piece) {
        run_piece(space_of(task), piece / strips_, piece % strips_ * kPieceColumns);
      });
    });
  }

 private:
  struct Space {
    std::int64_t* staged;  ///< the block of rows that `codes` holds
    std::byte* codes;
    float* product;
  };

  Space carve(Carver& carver) const {
    return {carver.take<std::int64_t>(1), carver.take<std::byte>(height_ * code_stride_),
            carver.take<float>(height_ * kProductStride)};
  }

  void run_piece(const Space& space, std::int64_t block, std::int64_t column) const {
    const std::int64_t first = block * height_;
    const std::int64_t rows = std::min(height_, rows_ - first);
    if (rows <= 0) return;
    for (std::int64_t row = 0; *space.staged != block && row < rows; ++row) {
      auto& staged = *reinterpret_cast<cpu::CodeRow*>(space.codes + row * code_stride_);
      staged.scale = load_unaligned<float>(bytes_of(in_.scale) + scale_rows_.offset(first + row));
      copy_plane({bytes_of(in_.y) + y_rows_.offset(first + row), 0, in_.y.stride(-1)},
                 {staged.codes(), 0, 1}, 1, panels_.depth, 1);
      cpu::prepare_codes(staged, panels_.depth);
    }
    *space.staged = block;
    const std::int64_t width = std::min(kPieceColumns, columns_ - column);
    cpu::multiply({space.codes, code_stride_, rows}, panels_,
                  {column, column + round_up(width, cpu::kPanel), space.product, kProductStride});
    for (std::int64_t row = 0; row < rows; ++row) {
      Line(out_, out_rows_.offset(first + row) + column * out_.stride(-1) * size_of(out_.dtype))
          .write(width, space.product + row * kProductStride);
    }
  }

  const cpu::Panels& panels_;
  const QuantizedLinearInputs& in_;
  const Tensor& out_;
  Axes y_rows_, scale_rows_, out_rows_;
  std::int64_t rows_, columns_;
  std::int64_t blocks_, height_, strips_;
  std::int64_t code_stride_;
};

}  // namespace

QuantizedLinear::QuantizedLinear(const QuantizedLinearWeights& weights)
    : shape_(check_weights(weights)) {
  kLinear.memory({{"weight", weights.weight}, {"bias", weights.bias}}, {}, {});
  const FloatMode mode;
  packed_ = share<PackedMatrix>(kLinear.op(), kLinear.op(), weights.weight, weights.bias,
                                ColumnOrder{shape_[0]}, true);
}

std::int64_t QuantizedLinear::packed_bytes() const { return packed_->bytes(); }

TensorType QuantizedLinear::infer(const QuantizedLinearInputs& in,
                                  const QuantizedLinearOptions& options) const {
  return infer_product(shape_, in, options);
}

void QuantizedLinear::operator()(const QuantizedLinearInputs& in, const Tensor& out,
                                 const QuantizedLinearOptions& options,
                                 const Context& context) const {
  const TensorType type = infer(in, options);
  kLinear.memory({{"y", in.y}, {"scale", in.scale}}, {{"out", out, type, false}}, context);
  const FloatMode mode;
  LinearCall(packed_->panels(), in, out).run(context);
}

TensorType infer_quantized_linear(const QuantizedLinearWeights& weights,
                                  const QuantizedLinearInputs& in,
                                  const QuantizedLinearOptions& options) {
  return infer_product(check_weights(weights), in, options);
}

}  // namespace onepass
