#pragma once

#include <initializer_list>
#include <string_view>

#include "base/message.h"
#include "onepass/context.h"
#include "onepass/tensor.h"

namespace onepass {

/// A tensor with the name that messages give it.
struct Argument {
  std::string_view name;
  const ConstTensor& tensor;
};

/// An output with the type that inference expects of it.
struct Result {
  std::string_view name;
  ConstTensor tensor;
  const TensorType& expected;
  /// Whether it may be exactly an input. The kernel must then read each input element before it
  /// writes the output element of the same index.
  bool in_place = true;
};

/// The argument checks of one operator. Absent tensors pass every check but `required`, and
/// unknown sizes pass wherever some value would.
class Checker {
 public:
  explicit constexpr Checker(std::string_view op) : op_(op) {}

  std::string_view op() const { return op_; }

  template <class... Parts>
  [[noreturn]] void bad_value(const Parts&... parts) const {
    fail(Error::Kind::kValue, op_, ": ", parts...);
  }
  template <class... Parts>
  [[noreturn]] void bad_type(const Parts&... parts) const {
    fail(Error::Kind::kType, op_, ": ", parts...);
  }

  void required(Argument argument) const;
  /// float32, float16 or bfloat16.
  void floating(std::string_view name, DType dtype) const;
  void floating(Argument argument) const { floating(argument.name, argument.tensor.dtype); }
  void integers(Argument argument) const;
  /// A required floating tensor with at least one axis.
  void rows(Argument argument) const;
  /// Optional rows whose shape agrees with `shape`. Returns what the two together tell.
  Shape more_rows(Argument argument, const Shape& shape) const;
  /// A shape that agrees with `shape`. Returns what the two together tell.
  Shape matches(Argument argument, const Shape& shape) const;
  /// A floating tensor whose shape agrees with `shape`. Returns what the two together tell.
  Shape floats(Argument argument, const Shape& shape) const;
  /// A floating tensor that broadcasts to `shape`.
  void broadcasts(Argument argument, const Shape& shape) const;
  /// A size small enough for any byte offset to fit 64 bits.
  void fits(std::string_view name, const Shape& shape) const;

  void epsilon(double value) const;
  /// A number that is finite as a float32.
  void finite(std::string_view name, double value) const;
  /// The type of the results: `requested`, or by default `input`.
  DType result_dtype(DType requested, DType input) const;

  /// Everything that running needs beyond inference: known sizes, data, the outputs' types, and
  /// that no output overlaps anything.
  void memory(std::initializer_list<Argument> inputs, std::initializer_list<Result> outputs,
              const Context& context) const;

 private:
  void addressable(Argument argument, const Context& context) const;
  void as_expected(const Result& output) const;

  std::string_view op_;
};

}  // namespace onepass
