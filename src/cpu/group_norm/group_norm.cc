// group_norm: the choice of a layout, and the driver of channels-first, where a group is a row.

#include "cpu/group_norm/group_norm.h"

#include "cpu/rows/row_operator.h"
#include "runtime/float_mode.h"
#include "schema/group_norm.h"

namespace onepass {
namespace {

cpu::ChannelValues channel_values(const ConstTensor& tensor, float otherwise) {
  if (!tensor) return {nullptr, 0, 0, DType::kNone, otherwise};
  const int size = size_of(tensor.dtype);
  return {bytes_of(tensor), tensor.shape.rank() == 2 ? tensor.stride(0) * size : 0,
          tensor.stride(-1) * size, tensor.dtype, otherwise};
}

/// [N, C, *] as [N, G, C / G, *].
ConstTensor by_groups(const ConstTensor& tensor, std::int64_t groups) {
  const std::int64_t members = tensor.shape[1] / groups;
  ConstTensor view(tensor.data, tensor.dtype, {tensor.shape[0], groups},
                   {tensor.stride(0), tensor.stride(1) * members, tensor.stride(1)});
  view.shape.push_back(members);
  for (int axis = 2; axis < tensor.shape.rank(); ++axis) {
    view.shape.push_back(tensor.shape[axis]);
    view.strides[static_cast<std::size_t>(axis) + 1] = tensor.stride(axis);
  }
  return view;
}

class ChannelsFirst final : public RowOperator {
 public:
  ChannelsFirst(const GroupNormCall& call, const ConstTensor& grouped)
      : RowOperator(grouped.shape, 2, {.per_element = call.cost(), .reduces = true}),
        call_(call),
        x_(grid().input(grouped)),
        y_(grid().output(by_groups(call.out.y, call.parameters.groups))),
        mean_(grid().scalars(call.out.mean)),
        variance_(grid().scalars(call.out.variance)) {}

  bool finalize(const Tile& tile, cpu::RowStates states) const override {
    if (call_.parameters.bias.present()) return RowOperator::finalize(tile, states);
    cpu::finalize_norms({tile[x_], {}, {}, {}}, true, call_.epsilon, tile.extent, states);
    return true;
  }

  void measure(int /*pass*/, const Tile& tile, cpu::RowStates /*states*/,
               cpu::RowPartial* partials) const override {
    if (call_.parameters.bias.present()) {
      for (std::int64_t row = 0; row < tile.extent.rows; ++row) {
        partials[row].moments = biased_moments(tile, row);
      }
    } else {
      cpu::measure_moments({tile[x_], {}, {}, {}}, true, tile.extent, partials);
    }
  }

  void finish(int /*pass*/, const cpu::RowPartial& total, cpu::RowState& state) const override {
    state = cpu::norm_state(total.moments, call_.epsilon);
  }

  void apply(const Tile& tile, cpu::RowStates states) const override {
    if (x_ != kAbsent) cpu::normalize_groups(call_.parameters, operands(tile), states);
    write_scalars(tile, mean_, states, 0);
    write_scalars(tile, variance_, states, 1);
  }

 private:
  /// Measures each channel that a row of the tile passes through as a row with a bias of its own.
  cpu::Moments biased_moments(const Tile& tile, std::int64_t row) const {
    const cpu::GroupParameters& parameters = call_.parameters;
    const std::int64_t pixels = parameters.pixels;
    const std::int64_t sample = (tile.row + row) / parameters.groups;
    const std::int64_t first = (tile.row + row) % parameters.groups * parameters.group_channels;
    cpu::Operand x = tile[x_].row(row);
    x.stride = pixels * size_of(x.dtype);
    cpu::Moments total{};
    for (std::int64_t done = 0; done < tile.extent.columns;) {
      const std::int64_t column = tile.column + done;
      const std::int64_t left = tile.extent.columns - done;
      const std::int64_t length = std::min(left, pixels - column % pixels);
      const std::int64_t count = length < pixels ? 1 : std::min(left / pixels, cpu::kMaxTileRows);
      std::array<float, cpu::kMaxTileRows> biases;
      std::array<cpu::RowPartial, cpu::kMaxTileRows> channels;
      for (std::int64_t i = 0; i < count; ++i) {
        biases.data()[i] = parameters.bias.at(sample, first + column / pixels + i);
      }
      cpu::measure_moments({x, {}, {}, {}, biases.data()}, true, {count, length}, channels.data());
      for (const cpu::RowPartial& channel :
           std::span(channels.data(), static_cast<std::size_t>(count))) {
        total.merge(channel.moments);
      }
      done += count * length;
      x.data += count * length * size_of(x.dtype);
    }
    return total;
  }

  cpu::GroupTile operands(const Tile& tile) const {
    return {tile[x_], tile[y_], tile.row, tile.column, tile.extent};
  }

  const GroupNormCall& call_;
  Slot x_, y_, mean_, variance_;
};

}  // namespace

void group_norm(const GroupNormInputs& in, const NormResults<Tensor>& out,
                const GroupNormOptions& options, const Context& context) {
  const NormResults<TensorType> types = infer_group_norm(in, options);
  kGroupNorm.memory({{"x", in.x}, {"gamma", in.gamma}, {"beta", in.beta}, {"bias", in.bias}},
                    {{"y", out.y, types.y},
                     {"mean", out.mean, types.mean, false},
                     {"variance", out.variance, types.variance, false}},
                    context);
  const Shape& shape = in.x.shape;
  const FloatMode mode;
  const GroupNormCall call{kGroupNorm,
                           in.x,
                           out,
                           {.groups = options.num_groups,
                            .group_channels = shape[1] / options.num_groups,
                            .pixels = pixels_of(shape),
                            .bias = channel_values(in.bias, 0),
                            .gamma = channel_values(in.gamma, 1),
                            .beta = channel_values(in.beta, 0),
                            .gamma_offset = static_cast<float>(options.gamma_offset),
                            .activation = options.activation},
                           options.epsilon};
  // With one pixel a channel, the two layouts are the same, and vectors must run along channels.
  if (shape.elements() > 0 && (is_channels_last(in.x) || call.parameters.pixels == 1)) {
    run_channels_last(call, context);
  } else {
    ChannelsFirst(call, by_groups(in.x, options.num_groups)).run(kGroupNorm, in.x, context);
  }
}

}  // namespace onepass
