// The driver of group_norm's backward pass. It takes one part at a time through both passes: a
// group, or with the channels last a whole sample.

#include <algorithm>
#include <cmath>

#include "cpu/group_norm/group_gradient_kernels.h"
#include "cpu/simd/line.h"
#include "runtime/buffer.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"
#include "schema/gradients.h"

namespace onepass {
namespace {

constexpr Checker kGroupNormBackward("group_norm_backward");
/// Positions that are summed in float32, in each layout, before their sums are added in float64.
constexpr std::int64_t kFirstBlock = 4096;
constexpr std::int64_t kLastBlock = 128;
/// Nanoseconds on one core.
constexpr double kPerGroupElement = 1;

/// One element of a [C] or [N, C] tensor.
float channel_value(const ConstTensor& tensor, std::int64_t sample, std::int64_t channel,
                    float otherwise) {
  if (!tensor) return otherwise;
  const bool per_sample = tensor.shape.rank() == 2 && tensor.shape[0] > 1;
  const std::int64_t index =
      (per_sample ? sample * tensor.stride(0) : 0) + channel * tensor.stride(-1);
  return load_float(bytes_of(tensor) + index * size_of(tensor.dtype), tensor.dtype);
}

class GroupGradient {
 public:
  GroupGradient(const GroupGradientInputs& in, const NormGradients& out,
                const GroupNormOptions& options, bool channels_last)
      : in_(in), out_(out), options_(options), last_(channels_last) {}

  void run(const Context& context) {
    const FloatMode mode;
    const std::int64_t parts = samples_ * channels_ / width_;
    const int tasks =
        task_count(context, kPerGroupElement * static_cast<double>(x_.shape.elements()));
    // Either each task has parts of its own, or all share the blocks of one part at a time.
    const int owners = parts % tasks == 0 || parts >= 4 * std::int64_t{tasks} ? tasks : 1;
    Arena counter;
    allocate_space(counter);
    const std::int64_t part_bytes = counter.used();
    const std::int64_t cells = samples_ * channels_;
    const Plan plan{Strategy::kNormal, tasks,
                    scratch_size(owners * part_bytes + 12 * cells + 4 * channels_)};
    launch(kGroupNormBackward, x_, plan, context, [&](std::byte* scratch) {
      totals_ = reinterpret_cast<float*>(scratch + owners * part_bytes);
      parallel_for(context, owners, parts, [&](int owner, std::int64_t part) {
        Arena arena(scratch + owner * part_bytes);
        run_part(allocate_space(arena), part * width_ / channels_, part * width_ % channels_,
                 tasks / owners, context);
      });
      write_totals(out_.dgamma, totals_);
      write_totals(out_.dbeta, totals_ + cells);
      write_totals(out_.dbias, totals_ + 2 * cells);
    });
  }

 private:
  struct Space {
    float *shift, *inverse, *gamma, *beta, *along, *level;
    float* partials;  ///< three tables for each block
    double* sums;     ///< three for each channel
  };

  Space allocate_space(Arena& arena) const {
    const auto table = [&] { return arena.take<float>(stride_); };
    return {table(),
            table(),
            table(),
            table(),
            table(),
            table(),
            arena.take<float>(3 * blocks_ * stride_),
            arena.take<double>(3 * width_)};
  }

  void fill_terms(const Space& space, std::int64_t sample, std::int64_t first) const {
    std::fill(space.shift, space.partials, 0.0F);
    const GroupNormInputs& given = in_.forward;
    for (std::int64_t start = 0; start < width_; start += group_) {
      const std::int64_t group = (first + start) / group_;
      const float mean = channel_value(in_.mean, sample, group, 0);
      const double variance = channel_value(in_.variance, sample, group, 0);
      const auto inverse = static_cast<float>(1 / std::sqrt(variance + options_.epsilon));
      for (std::int64_t c = start; c < start + group_; ++c) {
        space.shift[c] = channel_value(given.bias, sample, first + c, 0) - mean;
        space.inverse[c] = inverse;
        space.gamma[c] = channel_value(given.gamma, sample, first + c, 1) +
                         static_cast<float>(options_.gamma_offset);
        space.beta[c] = channel_value(given.beta, sample, first + c, 0);
      }
    }
  }

  /// From the blocks' sums to the second pass's terms, and to the parameters' gradients.
  void merge(const Space& space, std::int64_t cell) const {
    std::fill_n(space.sums, 3 * width_, 0.0);
    for (std::int64_t table = 0; table < 3 * blocks_; ++table) {
      if (table % 3 == 2 && !out_.dbias) continue;
      double* const sums = space.sums + table % 3 * width_;
      const float* const partial = space.partials + table * stride_;
      for (std::int64_t c = 0; c < width_; ++c) sums[c] += partial[c];
    }
    const double* const dt = space.sums;
    const double* const dt_n = dt + width_;
    const double* const n = dt_n + width_;
    const std::int64_t cells = samples_ * channels_;
    const auto positions = static_cast<double>(positions_);
    for (std::int64_t start = 0; start < width_; start += group_) {
      double level = 0;
      double along = 0;
      for (std::int64_t c = start; c < start + group_; ++c) {
        level += space.gamma[c] * dt[c];
        along += space.gamma[c] * dt_n[c];
      }
      const double factor =
          -space.inverse[start] / std::max(positions * static_cast<double>(group_), 1.0);
      for (std::int64_t c = start; c < start + group_; ++c) {
        space.level[c] = static_cast<float>(level * factor);
        space.along[c] = static_cast<float>(along * factor);
        totals_[cell + c] = static_cast<float>(dt_n[c]);
        totals_[cells + cell + c] = static_cast<float>(dt[c]);
        totals_[2 * cells + cell + c] =
            static_cast<float>(dt[c] * space.gamma[c] * space.inverse[c] +
                               (n[c] * along + positions * level) * factor);
      }
    }
  }

  void run_part(const Space& space, std::int64_t sample, std::int64_t first, int tasks,
                const Context& context) const {
    fill_terms(space, sample, first);
    // In float32, dx holds dt between the passes, so the activation is differentiated once.
    const bool keeps_dt = options_.activation != Activation::kNone && x_.dtype == DType::kFloat32;
    const auto for_each_block = [&](const auto& body) {
      parallel_for(context, tasks, blocks_, [&](int /*task*/, std::int64_t block) {
        const auto operand = [&](const ConstTensor& tensor) {
          const std::int64_t size = size_of(tensor.dtype);
          const std::int64_t offset = sample * tensor.stride(0) + first * tensor.stride(1) +
                                      block * block_ * tensor.stride(2);
          return cpu::Operand{bytes_of(tensor) + offset * size, tensor.stride(last_ ? 2 : 1) * size,
                              0, tensor.dtype, false};
        };
        const std::int64_t count = std::min(block_, positions_ - block * block_);
        body(block,
             cpu::GroupGradientOperands{operand(in_.dy), operand(x_), operand(out_.dx), last_,
                                        options_.activation, space.shift, space.inverse,
                                        space.gamma, space.beta},
             last_ ? cpu::Extent{count, width_} : cpu::Extent{width_, count});
      });
    };
    for_each_block([&](std::int64_t block, const auto& operands, cpu::Extent extent) {
      float* const sums = space.partials + 3 * block * stride_;
      std::fill_n(sums, 3 * stride_, 0.0F);
      cpu::sum_group_gradient(operands, extent,
                              {sums, sums + stride_, out_.dbias ? sums + 2 * stride_ : nullptr},
                              keeps_dt);
    });
    merge(space, sample * channels_ + first);
    for_each_block([&](std::int64_t /*block*/, auto operands, cpu::Extent extent) {
      if (keeps_dt) {
        operands.dy = operands.dx;
        operands.activation = Activation::kNone;
      }
      cpu::write_group_gradient(operands, extent, space.along, space.level);
    });
  }

  /// A parameter that the samples share gets the sum over them.
  void write_totals(const Tensor& to, const float* totals) const {
    if (!to) return;
    if (to.shape.rank() == 2 && to.shape[0] == samples_) {
      return Line(to, 0).write({samples_, channels_}, to.stride(0) * size_of(to.dtype), totals,
                               channels_);
    }
    float* const sums = totals_ + 3 * samples_ * channels_;
    for (std::int64_t c = 0; c < channels_; ++c) {
      double sum = 0;
      for (std::int64_t sample = 0; sample < samples_; ++sample)
        sum += totals[sample * channels_ + c];
      sums[c] = static_cast<float>(sum);
    }
    Line(to, 0).write(channels_, sums);
  }

  const GroupGradientInputs& in_;
  const NormGradients& out_;
  const GroupNormOptions& options_;
  bool last_;
  const ConstTensor& x_ = in_.forward.x;
  std::int64_t samples_ = x_.shape[0];
  std::int64_t channels_ = x_.shape[1];
  std::int64_t positions_ = x_.shape[2];
  std::int64_t group_ = channels_ / options_.num_groups;
  std::int64_t width_ = last_ ? channels_ : group_;  ///< channels in a part
  std::int64_t stride_ = round_up(width_, cpu::kLongestChunk);
  std::int64_t block_ = last_ ? kLastBlock : kFirstBlock;
  std::int64_t blocks_ = ceil_div(positions_, block_);
  float* totals_ = nullptr;  ///< [3][N][C]: the gradients of gamma, beta and bias; then a row
};

}  // namespace

void group_norm_backward(const GroupGradientInputs& in, const NormGradients& out,
                         const GroupNormOptions& options, const Context& context) {
  const ConstTensor& x = in.forward.x;
  infer_group_norm(in.forward, options);
  infer_group_norm({x, out.dgamma, out.dbeta, out.dbias}, options);
  const Shape shape = kGroupNormBackward.matches({"x", x}, {kUnknown, kUnknown, kUnknown});
  if (shape[1] == 0) return;
  for (const Argument& each : {Argument{"mean", in.mean}, Argument{"variance", in.variance}}) {
    kGroupNormBackward.required(each);
    kGroupNormBackward.floats(each, {shape[0], options.num_groups});
  }
  kGroupNormBackward.required({"dy", in.dy});
  kGroupNormBackward.floats({"dy", in.dy}, shape);
  kGroupNormBackward.memory({{"dy", in.dy}}, {{"dx", out.dx, x}}, context);
  const auto adjacent = [&](int axis) {
    return shape[axis] <= 1 ||
           (x.stride(axis) == 1 && in.dy.stride(axis) == 1 && out.dx.stride(axis) == 1);
  };
  if (!adjacent(1) && !adjacent(2)) {
    kGroupNormBackward.bad_value(
        "dy, x and dx must all have their channels, or their positions, adjacent");
  }
  GroupGradient(in, out, options, adjacent(1) && (shape[2] == 1 || !adjacent(2))).run(context);
}

}  // namespace onepass
