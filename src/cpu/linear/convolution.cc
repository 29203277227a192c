// A task gathers the windows of some pixels, quantizes them as rows, and multiplies those strip by
// strip. It activates and transposes each strip while that is in the cache.

#include "schema/convolution.h"

#include <algorithm>
#include <cstring>

#include "base/range.h"
#include "cpu/linear/projection.h"
#include "cpu/rows/row_plan.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/line.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

/// Channels whose lines are read at a time.
constexpr std::int64_t kChannels = 64;
/// Taps of a window that are copied at once.
constexpr std::int64_t kCopied = 4;
/// The most places of a line that are read at a time.
constexpr std::int64_t kLongestSpan = 1024;

struct Axis {
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t pad = 0;

  std::int64_t place(std::int64_t pixel, std::int64_t tap) const {
    return pixel * stride + tap * dilation - pad;
  }
};

/// One axis counts as an image of one line.
ConstTensor as_images(const ConstTensor& tensor) {
  if (tensor.shape.rank() == 4) return tensor;
  return {tensor.data,
          tensor.dtype,
          {tensor.shape[0], tensor.shape[1], 1, tensor.shape[2]},
          {tensor.stride(0), tensor.stride(1), 0, tensor.stride(2)}};
}

Axis axis_of(const ConvolutionOptions& options, int from_end) {
  const int axis = options.kernel.rank() - from_end;
  if (axis < 0) return {};
  return {options.kernel[axis], options.strides[axis], options.dilations[axis], options.pads[axis]};
}

/// Neighbouring pixels of one line of the result.
struct Run {
  std::int64_t sample;
  std::int64_t line;
  Range pixels;
  std::int64_t row;  ///< the first one's, in its block
};

Line line_of(const ConstTensor& images, const std::array<std::int64_t, 4>& index) {
  std::int64_t offset = 0;
  for (int axis = 0; axis < 4; ++axis) offset += index.data()[axis] * images.stride(axis);
  return {images, offset * size_of(images.dtype)};
}

class Convolution {
 public:
  Convolution(const PackedLinear& layer, const ConstTensor& x, const Tensor& out,
              const ConvolutionOptions& options)
      : projection_(projection_of(layer, options.activation)),
        x_(as_images(x)),
        out_(as_images(out)),
        down_(axis_of(options, 2)),
        across_(axis_of(options, 1)),
        height_(std::min(block_rows().own, round_up(pixels(), 4))),
        window_stride_(odd_lines(4 * (depth_of(projection_) + kCopied)) / 4) {}

  std::int64_t pixels() const { return out_.shape[0] * out_.shape[2] * out_.shape[3]; }
  std::int64_t height() const { return height_; }

  std::int64_t scratch_bytes() const {
    Arena counter;
    allocate_space(counter);
    return counter.used();
  }

  /// For up to height() pixels, counted over the whole batch.
  void run(Range block, Range columns, std::byte* scratch) const {
    Arena arena(scratch);
    const Space space = allocate_space(arena);
    for_each_run(block, [&](const Run& run) { gather(run, space); });
    const std::int64_t stride = cpu::quantized_row_bytes(depth_of(projection_));
    for (std::int64_t row = 0; row < block.count; ++row) {
      quantize_for(*projection_.activated.layer,
                   cpu::float_rows(space.windows + row * window_stride_), space.row,
                   *reinterpret_cast<cpu::QuantizedRow*>(space.quantized + row * stride));
    }
    const cpu::Rows rows{space.quantized, stride, block.count, space.expanded};
    for (std::int64_t column = columns.first; column < columns.end(); column += kStripColumns) {
      const std::int64_t width = std::min(kStripColumns, columns.end() - column);
      cpu::GateOperands operands =
          multiply_strip(rows, projection_, column, width, space.strip, nullptr);
      operands.y = operands.gate;
      if (operands.activation != Activation::kNone) cpu::epilogue(operands, {block.count, width});
      cpu::transpose(space.strip, kProductStride, {block.count, width}, space.channels, height_);
      for_each_run(block, [&](const Run& run) {
        line_of(out_, {run.sample, column, run.line, run.pixels.first})
            .write({width, run.pixels.count}, out_.stride(1) * size_of(out_.dtype),
                   space.channels + run.row, height_);
      });
    }
  }

 private:
  struct Space {
    float* lines;    ///< [channel][place]
    float* windows;  ///< [pixel][channel][tap]
    float* row;
    std::byte* quantized;
    std::byte* expanded;
    float* strip;     ///< [pixel][output]
    float* channels;  ///< [output][pixel]
  };

  Space allocate_space(Arena& arena) const {
    const std::int64_t depth = depth_of(projection_);
    return {arena.take<float>(kChannels * kLongestSpan + kCopied),
            arena.take<float>(height_ * window_stride_),
            arena.take<float>(depth),
            arena.take<std::byte>(height_ * cpu::quantized_row_bytes(depth)),
            arena.take<std::byte>(expansion_bytes(projection_)),
            arena.take<float>(height_ * kProductStride),
            arena.take<float>(kStripColumns * height_)};
  }

  template <class Body>
  void for_each_run(Range block, const Body& body) const {
    const std::int64_t width = out_.shape[3];
    for (std::int64_t pixel = block.first; pixel < block.end();) {
      const Range pixels{pixel % width, std::min(width - pixel % width, block.end() - pixel)};
      body(Run{pixel / width / out_.shape[2], pixel / width % out_.shape[2], pixels,
               pixel - block.first});
      pixel += pixels.count;
    }
  }

  /// Some places of one line of x, which may lie in its padding, into rows of their number.
  void read_lines(std::int64_t sample, Range channels, std::int64_t line, Range places,
                  float* to) const {
    const bool is_inside = line >= 0 && line < x_.shape[2];
    const Range real = common_part(places, {0, is_inside ? x_.shape[3] : 0});
    if (real.count < places.count) std::fill_n(to, channels.count * places.count, 0.0F);
    if (real.count == 0) return;
    line_of(x_, {sample, channels.first, line, real.first})
        .read({channels.count, real.count}, x_.stride(1) * size_of(x_.dtype),
              to + (real.first - places.first), places.count);
  }

  /// Some taps of some pixels, all from one span of a line.
  void gather_span(const Run& run, Range channels, std::int64_t tap_down, Range taps,
                   const Space& space) const {
    const Axis across = across_;
    const std::int64_t first = across.place(run.pixels.first, taps.first);
    const std::int64_t span = across.place(run.pixels.end() - 1, taps.end() - 1) + 1 - first;
    read_lines(run.sample, channels, down_.place(run.line, tap_down), {first, span}, space.lines);
    const std::int64_t window = down_.kernel * across.kernel;
    // What a copy spills past a channel's taps is overwritten by the next channel's.
    const bool may_spill = across.dilation == 1 && window == taps.count && window <= kCopied;
    for (std::int64_t pixel = 0; pixel < run.pixels.count; ++pixel) {
      const float* from = space.lines + pixel * across.stride;
      float* to = space.windows + (run.row + pixel) * window_stride_ + channels.first * window +
                  tap_down * across.kernel + taps.first;
      if (may_spill) {
#pragma GCC unroll 4
        for (std::int64_t channel = 0; channel < channels.count; ++channel) {
          std::memcpy(to + channel * window, from + channel * span, kCopied * sizeof(float));
        }
        continue;
      }
      for (std::int64_t tap = 0; tap < taps.count; ++tap, from += across.dilation, ++to) {
#pragma GCC unroll 4
        for (std::int64_t channel = 0; channel < channels.count; ++channel) {
          to[channel * window] = from[channel * span];
        }
      }
    }
  }

  void gather(const Run& run, const Space& space) const {
    // As many taps, and then pixels, as fit a span.
    const std::int64_t taps =
        std::min(across_.kernel, (kLongestSpan / 2 - 1) / across_.dilation + 1);
    const std::int64_t pixels = kLongestSpan / 2 / across_.stride + 1;
    for (std::int64_t channel = 0; channel < x_.shape[1]; channel += kChannels) {
      const Range channels{channel, std::min(kChannels, x_.shape[1] - channel)};
      for (std::int64_t done = 0; done < run.pixels.count; done += pixels) {
        const Run part{run.sample,
                       run.line,
                       {run.pixels.first + done, std::min(pixels, run.pixels.count - done)},
                       run.row + done};
        for (std::int64_t tap_down = 0; tap_down < down_.kernel; ++tap_down) {
          for (std::int64_t tap = 0; tap < across_.kernel; tap += taps) {
            gather_span(part, channels, tap_down, {tap, std::min(taps, across_.kernel - tap)},
                        space);
          }
        }
      }
    }
  }

  Projection projection_;
  ConstTensor x_, out_;
  Axis down_, across_;
  std::int64_t height_;  ///< a multiple of 4, as transposing needs
  std::int64_t window_stride_;
};

}  // namespace

void convolve(const QuantizedLinear& layer, const ConstTensor& x, const Tensor& out,
              const ConvolutionOptions& options, const Context& context) {
  const PackedLinear& packed = *PackedLinear::of(layer);
  const Shape& weight = packed.shape();
  kConvolution.memory({{"x", x}}, {{"out", out, infer_convolution(weight, x, options), false}},
                      context);
  const FloatMode mode;
  const Convolution convolution(packed, x, out, options);
  const std::int64_t pixels = convolution.pixels();
  const std::int64_t blocks = pixels == 0 ? 0 : ceil_div(pixels, convolution.height());
  const int tasks =
      pixels == 0
          ? 1
          : task_count(context, product_time(static_cast<double>(pixels),
                                             static_cast<double>(weight.elements()), DType::kInt8));
  // Where blocks are few, several tasks gather the same one and share out its outputs.
  const std::int64_t width = round_up(
      ceil_div(weight[0], ceil_div(tasks, std::max<std::int64_t>(blocks, 1))), 4 * cpu::kPanel);
  const std::int64_t parts = ceil_div(weight[0], width);
  const std::int64_t task_bytes = convolution.scratch_bytes();
  const Plan plan{Strategy::kNormal, tasks, scratch_size(tasks * task_bytes)};
  launch(kConvolution, x, plan, context, [&](std::byte* scratch) {
    parallel_for(context, tasks, blocks * parts, [&](int task, std::int64_t piece) {
      const std::int64_t first = piece / parts * convolution.height();
      const std::int64_t column = piece % parts * width;
      convolution.run({first, std::min(convolution.height(), pixels - first)},
                      {column, std::min(width, weight[0] - column)}, scratch + task * task_bytes);
    });
  });
}

}  // namespace onepass
