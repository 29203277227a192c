#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/checker.h"
#include "base/function_ref.h"
#include "bindings/python/entry.h"
#include "bindings/python/frameworks.h"
#include "onepass/onepass.h"

namespace onepass::python {

/// Stands in for an array that has no data. As a call's first argument it makes the call return its
/// plan, or else the types of its results.
struct Placeholder {
  TensorType type;
  bool wants_plan;
};

/// One call from Python: converts the arguments, provides the outputs, and returns the results.
/// Use it in that order: input() for each array, output() for each result, then run().
class Call {
 public:
  explicit Call(std::string_view op, nb::handle out = nb::none()) : check_(op), out_(out) {}

  /// None gives an absent tensor. The first input decides what kind of arrays the results are.
  ConstTensor input(std::string_view name, nb::handle object);

  /// Like input, but a list or a tuple of integers will do too.
  ConstTensor integers(std::string_view name, nb::handle object);

  std::string_view text(std::string_view name, nb::handle object) const;
  double number(std::string_view name, nb::handle object) const;
  int integer(std::string_view name, nb::handle object) const;
  std::int64_t size(std::string_view name, nb::handle object) const;
  /// A sequence of sizes.
  Shape shape(std::string_view name, nb::handle object) const;
  /// A name, or a type of NumPy or PyTorch. None gives kNone.
  DType dtype(std::string_view name, nb::handle object) const;
  QuantType quant_type(std::string_view name, nb::handle object) const;
  /// A string, looked up with one of the library's *_named functions.
  template <class Lookup>
  auto choice(std::string_view name, nb::handle object, const Lookup& lookup) const {
    const std::string_view spelled = text(name, object);
    return about(name, [&] { return lookup(spelled); });
  }

  /// Like choice, but None gives nothing.
  template <class Lookup>
  auto optional_choice(std::string_view name, nb::handle object, const Lookup& lookup) const {
    return object.is_none() ? std::nullopt : std::optional(choice(name, object, lookup));
  }

  /// The next result: taken from `out`, or allocated. An absent type gives None.
  Tensor output(std::string_view name, const TensorType& type) {
    return output(name, type, dense_strides(type.shape));
  }
  Tensor output(std::string_view name, const TensorType& type, const Strides& strides);
  /// Like output, but an absent type takes no place among the results.
  Tensor optional_output(std::string_view name, const TensorType& type) {
    return type ? output(name, type) : Tensor();
  }

  /// Tells that each of `rows` is as much work as so many elements of a norm.
  void weigh(const Shape& rows, std::int64_t elements);

  /// Runs the operator, without the GIL if the call is large. Returns the one result, or a tuple.
  nb::object run(FunctionRef<const Context&> op);

  const Checker& check() const { return check_; }

 private:
  enum class Kind : std::uint8_t { kUndecided, kNumPy, kTorch, kInfer, kPlan };

  /// A list that allocates only when it is longer than any operator needs.
  template <std::size_t kInline>
  class Objects {
   public:
    std::size_t size() const { return size_; }
    nb::object& operator[](std::size_t index) {
      return index < kInline ? first_[index] : rest_[index - kInline];
    }
    nb::object& append() {
      if (size_ >= kInline) rest_.emplace_back();
      return (*this)[size_++];
    }

   private:
    std::array<nb::object, kInline> first_;
    std::vector<nb::object> rest_;
    std::size_t size_ = 0;
  };

  /// Runs `function`, and puts the operator and the argument before the message of any Error.
  template <class Function>
  auto about(std::string_view name, const Function& function) const {
    try {
      return function();
    } catch (const Redispatch& error) {
      redispatch(error.kind(), join(name, " ", error.what()));
    } catch (const Error& error) {
      fail(error.kind(), check_.op(), ": ", name, " ", error.what());
    }
  }

  /// Registered operators have no `out`: with one, this is a plain Error.
  [[noreturn]] void redispatch(Error::Kind kind, std::string_view reason) const;
  template <class View>
  View view(std::string_view name, nb::handle object, Access access);
  nb::handle given_output(std::size_t index) const;
  nb::object results();

  Checker check_;
  nb::handle out_;
  Kind kind_ = Kind::kUndecided;
  std::int64_t elements_ = 0;  ///< in the largest array
  Objects<18> borrowed_;
  Objects<9> results_;
};

/// How many operators this thread has run.
std::int64_t calls_so_far();

/// Python's own truth test.
bool truth(nb::handle object);

// Each of these adds one file's functions to the module.
void bind_table(nb::module_& module);
void bind_smoothing(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_matrix(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_program(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_roofline(nb::module_& module);

}  // namespace onepass::python
