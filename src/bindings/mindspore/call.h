#pragma once

#include <cstdint>
#include <string_view>

#include "base/checker.h"
#include "onepass/onepass.h"

namespace onepass::mindspore {

/// What MindSpore passes to a kernel: its dense inputs and then its outputs, in one list.
struct Parameters {
  int count;
  void* const* data;
  const int* ranks;
  const std::int64_t* const* shapes;
  const char* const* dtypes;
};

/// Reads one call's parameters in order: the inputs that are given, the options, and the outputs
/// that are on. The options are the only float64 tensor, so they also mark where the inputs end.
/// Their first value has a bit for each input that is given.
class Call {
 public:
  Call(std::string_view op, const Parameters& parameters);

  /// The next input, which is absent if its bit is not set.
  ConstTensor input(std::string_view name);

  bool has_number() const { return options_read_ < option_count_; }
  /// The next option.
  double number(std::string_view name);
  /// The next option, which must be a whole number from `least` to `most`.
  std::int64_t integer(std::string_view name, std::int64_t least, std::int64_t most);
  bool flag(std::string_view name) { return integer(name, 0, 1) != 0; }

  /// The next output, or none if `type` is absent. The operator checks that the two agree.
  Tensor output(std::string_view name, const TensorType& type);

  /// Refuses a call that has inputs, options or outputs left over.
  void finish() const;

  const Checker& check() const { return check_; }

 private:
  Tensor tensor(std::string_view name, int index) const;

  Checker check_;
  Parameters parameters_;
  int options_index_ = 0;
  std::int64_t option_count_ = 0;
  std::int64_t given_ = 0;
  int inputs_read_ = 0;
  int options_read_ = 0;
  int outputs_read_ = 0;
};

}  // namespace onepass::mindspore
