#pragma once

// A convolution over one or two axes, as an int8 layer's product with each window of its input.

#include "base/checker.h"
#include "onepass/linear.h"

namespace onepass {

inline constexpr Checker kConvolution("QuantizedConv");

/// Each shape has a size for each of the axes after the channels.
struct ConvolutionOptions {
  Shape kernel;
  Shape strides;
  Shape dilations;
  Shape pads;  ///< the zeros before each axis, and then those after each
  Activation activation = Activation::kNone;
};

/// `weight` is the layer's [N, K]: the convolution's [N, C, kernel...], flattened.
TensorType infer_convolution(const Shape& weight, const ConstTensor& x,
                             const ConvolutionOptions& options);

/// x is [B, C, ...] and `out` is [B, N, ...]. Each window is quantized as one of the layer's rows.
void convolve(const QuantizedLinear& layer, const ConstTensor& x, const Tensor& out,
              const ConvolutionOptions& options, const Context& context);

}  // namespace onepass
