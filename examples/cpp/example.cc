// Adds, normalizes and quantizes a row, and puts it through an int8 linear layer.

#include <onepass/onepass.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>

int main() {
  using enum onepass::DType;
  const onepass::TensorType row{kFloat32, {1, 2}};
  std::array<float, 2> stream{1, 1};
  const std::array<float, 2> update{2, 3};
  const std::array<float, 2> gamma{1, 1};
  const std::array<float, 2> weight{1, 1};
  std::array<std::int8_t, 2> quantized{};
  float scale = 0;
  float result = 0;
  try {
    const onepass::Tensor y(quantized.data(), kInt8, {1, 2});
    const onepass::Tensor y_scale(&scale, kFloat32, {1});
    onepass::add_rms_norm_dynamic_quant({.x1 = {stream.data(), row},
                                         .x2 = {update.data(), row},
                                         .gamma = {gamma.data(), kFloat32, {2}}},
                                        {.y1 = y, .x = {stream.data(), row}, .scale1 = y_scale},
                                        {.output_mask = {{true, false, false, false}}});
    const onepass::QuantizedLinear linear({.weight = {weight.data(), row}});
    linear({y, y_scale}, {&result, kFloat32, {1, 1}});
  } catch (const onepass::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  const double exact = (3 + 4) / std::sqrt(12.5);
  std::printf("quantized %d %d, result %.3f, exactly %.3f\n", quantized[0], quantized[1], result,
              exact);
  return std::abs(result - exact) < scale ? 0 : 1;
}
