// smoothing_scale: the random signs of QuaRot's rotation, and the factors of SmoothQuant.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "base/checker.h"
#include "base/scalar.h"
#include "base/strided.h"
#include "onepass/quant.h"

namespace onepass {
namespace {

constexpr Checker kSmoothing("smoothing_scale");

/// The absolute maxima of the channels, relative to their mean.
class Maxima {
 public:
  explicit Maxima(Argument argument) : tensor_(argument.tensor) {
    for (std::int64_t index = 0; tensor_ && index < tensor_.shape[0]; ++index) {
      const double value = given(index);
      if (!(value >= 0 && std::isfinite(value))) {
        kSmoothing.bad_value(argument.name, " must be finite and not negative, got ", value,
                             " at index ", index);
      }
      mean_ += value / static_cast<double>(tensor_.shape[0]);
    }
  }

  double operator[](std::int64_t index) const {
    // A channel that was silent in calibration may not be in use, so it is not amplified much.
    constexpr double kLeast = 1.0 / 32;
    return mean_ > 0 ? std::max(given(index) / mean_, kLeast) : 1;
  }

 private:
  double given(std::int64_t index) const {
    return load_float(bytes_of(tensor_) + index * tensor_.stride(0) * size_of(tensor_.dtype),
                      tensor_.dtype);
  }

  const ConstTensor& tensor_;
  double mean_ = 0;
};

}  // namespace

void smoothing_scale(const SmoothingScaleInputs& in, const Tensor& scale) {
  const ConstTensor out = scale;
  kSmoothing.required({"scale", out});
  const Shape shape = kSmoothing.matches({"scale", out}, {kUnknown});
  if (static_cast<bool>(in.input_max) != static_cast<bool>(in.weight_max)) {
    kSmoothing.bad_value("input_max and weight_max must both be given, or neither");
  }
  kSmoothing.floats({"input_max", in.input_max}, shape);
  kSmoothing.floats({"weight_max", in.weight_max}, shape);
  kSmoothing.memory({{"input_max", in.input_max}, {"weight_max", in.weight_max}},
                    {{"scale", out, {DType::kFloat32, shape}, false}}, {});
  const Maxima inputs({"input_max", in.input_max});
  const Maxima weights({"weight_max", in.weight_max});
  // The standard fixes this generator's sequence.
  std::mt19937 signs;  // NOLINT(bugprone-random-generator-seed)
  for (std::int64_t index = 0; index < shape[0]; ++index) {
    const auto factor = static_cast<float>(std::sqrt(weights[index] / inputs[index]));
    const float value = signs() % 2 == 0 ? factor : -factor;
    std::memcpy(bytes_of(out) + index * out.stride(0) * 4, &value, sizeof(value));
  }
}

}  // namespace onepass
