// Runs every kernel and tiling on device 0 through the ACL runtime, and compares the results with
// the CPU back end's. It exits with 1 if any differ, and with 2 if something could not run.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <string>

#include "calls.h"

namespace onepass::testing {
namespace {

/// The two back ends may err in opposite directions. For the values here, the bounds of
/// docs/numerics.md come to less than half of this, times 1 + |value|, and one unit in the last
/// place.
constexpr double kTolerance = 1e-4;

/// In an int8 LSTM, a quantized value that moves by one changes every later step.
constexpr double kInt8RecurrentTolerance = 1e-2;

/// Quantized values may differ by one, and only where a value is within 1e-5 Q of their boundary: a
/// share of 0.3% for int8. A wrong rounding would move far more.
constexpr double kMovedQuantized = 0.01;

Values quantized_of(const Array& array) {
  if (array.dtype() == DType::kInt8) return array.values();
  Values quantized;
  for (const std::byte pair : array.bytes()) {
    for (const int shift : {0, 4})
      quantized.push_back(((static_cast<int>(pair) >> shift & 15) ^ 8) - 8);
  }
  return quantized;
}

/// The largest difference, as a share of what is allowed. Infinite for a NaN.
double difference(const Array& actual, const Array& expected, double tolerance) {
  const bool quantized = actual.dtype() == DType::kInt8 || actual.dtype() == DType::kUInt8;
  const Values a = quantized ? quantized_of(actual) : actual.values();
  const Values b = quantized ? quantized_of(expected) : expected.values();
  double worst = 0;
  double moved = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double gap = std::abs(a[i] - b[i]);
    if (std::isnan(gap) || (quantized && gap > 1)) return INFINITY;
    if (quantized) {
      moved += gap;
      worst = moved / (kMovedQuantized * static_cast<double>(a.size()));
    } else {
      const double allowed = 2 * ulp(actual.dtype(), b[i]) + tolerance * (1 + std::abs(b[i]));
      worst = std::max(worst, gap / allowed);
    }
  }
  return worst;
}

class Comparison {
 public:
  explicit Comparison(const ascend::Device& device) : device_(device) {}

  int failures() const { return failures_; }

  void run(DType dtype) {
    const auto noise = [&](const Shape& shape) { return random_.normal(dtype, shape); };
    const auto weights = [&](std::int64_t size) { return random_.normal(dtype, {size}, 1, 0.2); };
    for (const Shape& shape : {Shape{131, 250}, {3, 9002}, {2, 45002}}) {
      const std::int64_t width = shape[-1];
      for (const QuantType type : {QuantType::kInt8, QuantType::kInt4}) {
        compare("add_rms_norm_dynamic_quant to " + std::string(name_of(type)),
                quant_call({noise(shape), noise(shape), weights(width), weights(width),
                            weights(width), noise({width})},
                           {.dst_type = type}));
      }
      compare("layer_norm",
              layer_norm_call({random_.normal(dtype, shape, 30), weights(width), noise({width})},
                              {.return_stats = true}));
      compare("bias_gate_gelu", gate_call({noise(shape), noise({width})}));
    }
    for (const Shape& shape : {Shape{3, 20, 7, 7}, {1, 4, 151, 151}}) {
      compare("group_norm",
              group_norm_call(
                  {noise(shape), weights(shape[1]), noise({shape[1]}), noise(shape.slice(0, 2))},
                  {.num_groups = 2, .activation = Activation::kSilu, .return_stats = true}));
    }
    // The weights of the first stay in L1, and those of the second pass through it.
    for (const std::int64_t units : {37, 290}) {
      const std::int64_t steps = units < 100 ? 9 : 2;
      const auto matrix = [&](std::int64_t rows) {
        return random_.normal(dtype, {rows, 4 * units}, 0, 0.1);
      };
      const Array lengths(DType::kInt32, {3}, {static_cast<double>(steps), 0, 1});
      const std::vector<Array> inputs{noise({steps, 3, 45}), matrix(45), matrix(units),
                                      noise({4 * units}),    lengths,    noise({1, 3, units}),
                                      noise({1, 3, units})};
      compare("dynamic_rnn_v2", rnn_call(inputs, {.return_gates = true}));
      compare("dynamic_rnn_v2 in int8",
              rnn_call(inputs, {.direction = Direction::kReverse, .quantize = QuantType::kInt8}),
              kInt8RecurrentTolerance);
    }
  }

 private:
  void compare(const std::string& name, const Call& call, double tolerance = kTolerance) {
    const std::vector<Array> actual = Staged(call, device_).run();
    const std::vector<Array> expected = run_on_cpu(call);
    double worst = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (actual[i]) worst = std::max(worst, difference(actual[i], expected[i], tolerance));
    }
    failures_ += worst > 1 ? 1 : 0;
    const Array& x = call.inputs[0];
    std::printf("%-35s %-9s %-17s %-11s %5.2f %s\n", name.c_str(),
                std::string(name_of(x.dtype())).c_str(), to_string(x.shape()).c_str(),
                std::string(name_of(plan_on(call, device_).strategy)).c_str(), worst,
                worst > 1 ? "DIFFERS" : "ok");
  }

  ascend::Device device_;
  Random random_{1};
  int failures_ = 0;
};

int compare_all() {
  ascend::Device device;
  std::int64_t cores = 0;
  check_acl(aclInit(nullptr), "aclInit");
  check_acl(aclrtSetDevice(0), "aclrtSetDevice");
  check_acl(aclrtGetDeviceInfo(0, ACL_DEV_ATTR_VECTOR_CORE_NUM, &cores), "aclrtGetDeviceInfo");
  check_acl(aclrtCreateStream(&device.stream), "aclrtCreateStream");
  device.cores = static_cast<int>(cores);
  const char* chip = aclrtGetSocName();
  std::printf("On %s, with %d vector cores. A difference of 1 is the limit.\n",
              chip != nullptr ? chip : "an unknown chip", device.cores);
  Comparison comparison(device);
  for (const DType dtype : kFloatTypes) comparison.run(dtype);
  check_acl(aclrtDestroyStream(device.stream), "aclrtDestroyStream");
  check_acl(aclrtResetDevice(0), "aclrtResetDevice");
  check_acl(aclFinalize(), "aclFinalize");
  std::printf("%d calls differ from the CPU back end.\n", comparison.failures());
  return comparison.failures() > 0 ? 1 : 0;
}

}  // namespace
}  // namespace onepass::testing

int main() {
  try {
    return onepass::testing::compare_all();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
