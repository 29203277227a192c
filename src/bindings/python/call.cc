#include "bindings/python/call.h"

#include <algorithm>
#include <limits>
#include <string>

#include "runtime/parallel.h"

namespace onepass::python {
namespace {

/// Up to here a call ends sooner than the GIL or a second thread would pay.
constexpr std::int64_t kSmallCall = 8192;

thread_local std::int64_t calls = 0;

std::string shown(nb::handle object) {
  constexpr std::size_t kLongest = 60;
  const std::string text = nb::repr(object).c_str();
  return text.size() <= kLongest ? text : nb::inst_name(object).c_str();
}

bool is_sequence(nb::handle object) {
  return PyTuple_Check(object.ptr()) != 0 || PyList_Check(object.ptr()) != 0;
}

/// The type that a name, a NumPy type or a PyTorch type stands for, or kNone.
DType any_dtype(nb::handle object) {
  const std::string text = text_of(object);
  std::string_view name = text;
  if (name.starts_with("torch.")) name.remove_prefix(std::string_view("torch.").size());
  const DType named = dtype_named(name);
  return named != DType::kNone ? named : numpy::dtype_of(object);
}

}  // namespace

std::int64_t calls_so_far() { return calls; }

bool truth(nb::handle object) {
  const int answer = PyObject_IsTrue(object.ptr());
  if (answer < 0) throw nb::python_error();
  return answer != 0;
}

void Call::redispatch(Error::Kind kind, std::string_view reason) const {
  const std::string message = join(check_.op(), ": ", reason);
  if (out_.is_none() && kind_ == Kind::kTorch) throw Redispatch(kind, message);
  throw Error(kind, message);
}

template <class View>
View Call::view(std::string_view name, nb::handle object, Access access) {
  const auto decide = [&](Kind kind) {
    if (kind_ == Kind::kUndecided) kind_ = kind;
  };
  Array array = about(name, [&]() -> Array {
    if (numpy::is_array(object)) {
      decide(Kind::kNumPy);
      return numpy::view(object, access);
    }
    if (torch::is_tensor(object)) {
      decide(Kind::kTorch);
      return torch::view(object, access);
    }
    if (nb::isinstance<Placeholder>(object)) {
      const auto& placeholder = nb::cast<const Placeholder&>(object);
      decide(placeholder.wants_plan ? Kind::kPlan : Kind::kInfer);
      return {nb::object(), placeholder.type};
    }
    if (const nb::object scalar = numpy::array_of_scalar(object);
        scalar.is_valid() && access == Access::kRead) {
      decide(Kind::kNumPy);
      return numpy::view(scalar, access);
    }
    if (!nb::hasattr(object, "__dlpack__")) {
      fail(Error::Kind::kType, "must be a NumPy array, a PyTorch tensor or a DLPack producer, got ",
           nb::inst_name(object).c_str());
    }
    decide(Kind::kNumPy);
    return dlpack::view(object, access);
  });
  check_.fits(name, array.view.shape);
  elements_ = std::max(elements_, array.view.shape.elements());
  borrowed_.append() = std::move(array.owner);
  return array.view;
}

ConstTensor Call::input(std::string_view name, nb::handle object) {
  return object.is_none() ? ConstTensor() : view<ConstTensor>(name, object, Access::kRead);
}

ConstTensor Call::integers(std::string_view name, nb::handle object) {
  if (!is_sequence(object)) return input(name, object);
  const nb::tuple entries(object);
  Array array = numpy::empty({DType::kInt64, {static_cast<std::int64_t>(entries.size())}}, {1});
  const std::string each = join("each entry of ", name);
  std::transform(entries.begin(), entries.end(), static_cast<std::int64_t*>(array.view.data),
                 [&](nb::handle entry) { return size(each, entry); });
  return input(name, array.owner);
}

void Call::weigh(const Shape& rows, std::int64_t elements) {
  elements_ = std::max(
      elements_, std::min(rows.elements(), kSmallCall + 1) * std::min(elements, kSmallCall + 1));
}

double Call::number(std::string_view name, nb::handle object) const {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    check_.bad_type(name, " must be a number, got ", shown(object));
  }
  return value;
}

std::int64_t Call::size(std::string_view name, nb::handle object) const {
  if (PyIndex_Check(object.ptr()) == 0)
    check_.bad_type(name, " must be an integer, got ", shown(object));
  const Py_ssize_t value = PyNumber_AsSsize_t(object.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

Shape Call::shape(std::string_view name, nb::handle object) const {
  if (PySequence_Check(object.ptr()) == 0)
    check_.bad_type(name, " must be a sequence of sizes, got ", shown(object));
  about(name, [&] { check_rank(static_cast<int>(nb::len(object))); });
  Shape shape;
  for (const nb::handle entry : object) {
    const std::int64_t value = size(join("each size in ", name), entry);
    if (value < 0) check_.bad_value(name, " must not hold a negative size, got ", shown(object));
    shape.push_back(value);
  }
  return shape;
}

int Call::integer(std::string_view name, nb::handle object) const {
  const std::int64_t value = size(name, object);
  if (value < std::numeric_limits<int>::min() || value > std::numeric_limits<int>::max()) {
    check_.bad_value(name, " must fit 32 bits, got ", shown(object));
  }
  return static_cast<int>(value);
}

std::string_view Call::text(std::string_view name, nb::handle object) const {
  if (PyUnicode_Check(object.ptr()) == 0)
    check_.bad_type(name, " must be a string, got ", shown(object));
  Py_ssize_t size = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
  if (characters == nullptr) throw nb::python_error();
  return {characters, static_cast<std::size_t>(size)};
}

DType Call::dtype(std::string_view name, nb::handle object) const {
  if (object.is_none()) return DType::kNone;
  const DType dtype = any_dtype(object);
  if (dtype == DType::kNone) {
    check_.bad_type(name, " must be a supported element type, such as float32, got ",
                    shown(object));
  }
  return dtype;
}

QuantType Call::quant_type(std::string_view name, nb::handle object) const {
  if (PyUnicode_Check(object.ptr()) != 0) return choice(name, object, quant_type_named);
  const std::string spelled = PyIndex_Check(object.ptr()) != 0    ? to_text(integer(name, object))
                              : any_dtype(object) != DType::kNone ? to_text(any_dtype(object))
                                                                  : shown(object);
  return about(name, [&] { return quant_type_named(spelled); });
}

nb::handle Call::given_output(std::size_t index) const {
  if (!is_sequence(out_)) return index == 0 ? out_ : nb::handle(Py_None);
  const auto position = static_cast<Py_ssize_t>(index);
  if (position >= Py_SIZE(out_.ptr())) return Py_None;
  return (PyTuple_Check(out_.ptr()) != 0 ? PyTuple_GetItem : PyList_GetItem)(out_.ptr(), position);
}

Tensor Call::output(std::string_view name, const TensorType& type, const Strides& strides) {
  const nb::handle given = given_output(results_.size());
  nb::object& result = results_.append();
  if (!given.is_none()) {
    result = nb::borrow(given);
    return view<Tensor>(join("output ", name), given, Access::kWrite);
  }
  if (!type) {
    result = nb::none();
    return {};
  }
  if (kind_ == Kind::kInfer || kind_ == Kind::kPlan) {
    result = nb::cast(Placeholder{type, false});
    return {nullptr, type.dtype, type.shape, strides};
  }
  check_.fits(name, type.shape);
  elements_ = std::max(elements_, type.shape.elements());
  Array array = about(name, [&] {
    return kind_ == Kind::kTorch ? torch::empty(type, strides) : numpy::empty(type, strides);
  });
  result = std::move(array.owner);
  return array.view;
}

nb::object Call::run(FunctionRef<const Context&> op) {
  if (is_sequence(out_) && nb::len(out_) != results_.size()) {
    check_.bad_value("out must have one entry for each of the ", results_.size(), " results, got ",
                     nb::len(out_));
  }
  if (kind_ == Kind::kInfer) return results();
  if (kind_ == Kind::kTorch && torch::is_recording()) {
    redispatch(Error::Kind::kValue,
               "a tracer or a dispatch mode would take this call's results for constants");
  }

  const bool small = elements_ <= kSmallCall;
  const bool follows_torch = kind_ == Kind::kTorch && !num_threads_is_set();
  const OpenMpExecutor executor(small           ? 1
                                : follows_torch ? torch::num_threads()
                                                : get_num_threads());
  Context context{.executor = &executor};
  if (kind_ == Kind::kPlan) {
    Plan plan;
    context.plan_only = &plan;
    op(context);
    return nb::make_tuple(to_text(name_of(plan.strategy)).c_str(), plan.tasks, plan.scratch_bytes,
                          to_text(plan.target).c_str());
  }
  {
    std::optional<WithoutGil> released;
    if (!small) released.emplace();
    op(context);
  }
  ++calls;
  for (std::size_t index = 0; !out_.is_none() && index < results_.size(); ++index) {
    if (torch::is_tensor(given_output(index))) torch::mark_written(given_output(index));
  }
  return results();
}

nb::object Call::results() {
  if (results_.size() == 1) return std::move(results_[0]);
  nb::tuple_builder tuple(results_.size());
  for (std::size_t index = 0; index < results_.size(); ++index)
    tuple.put(std::move(results_[index]));
  return tuple.commit();
}

}  // namespace onepass::python
