#pragma once

// The table of operators. It says once what every front end needs to know of an operator: its
// inputs, its options with their types and defaults, its outputs, and how to infer and run it.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/function_ref.h"
#include "onepass/onepass.h"

namespace onepass::table {

using OutputMask = std::array<bool, 4>;

/// Points to a parameter's value. These are the types that every front end can convert.
using Field = std::variant<ConstTensor*, bool*, int*, std::int64_t*, double*,
                           std::optional<double>*, std::string_view*, Shape*, DType*, Activation*,
                           BlockedLayout*, Direction*, Gate*, std::optional<Gate>*, QuantType*,
                           std::optional<QuantType>*, std::optional<OutputMask>*>;

enum class Need : std::uint8_t { kOptional, kRequired };

/// How an input lines up with the operator's first.
enum class Role : std::uint8_t {
  kBroadcast,   ///< from the last axis back, as gamma does
  kSameShape,   ///< element for element, as x2 does
  kPerRow,      ///< one value for each row
  kPerChannel,  ///< [C] or [N, C]
  kLengths,     ///< integers, one for each sequence or token
  kWeights,     ///< every row is multiplied by all of it
  kKeys,        ///< every row is multiplied by its sequence's rows of it
};

/// The default values of a structure of inputs or of options. The address identifies its type.
template <class Owner>
inline Owner defaults{};

/// The options of an operator that has none.
struct NoOptions {};

/// An input or an option: a member of the structure that the operator's functions take.
struct Parameter {
  template <class Owner, class T>
  Parameter(std::string_view spelled, T Owner::* member, Need needed = Need::kOptional,
            Role lined_up = Role::kBroadcast)
      : name(spelled),
        required(needed == Need::kRequired),
        role(lined_up),
        owner(&defaults<Owner>),
        default_value(&(defaults<Owner>.*member)) {}

  template <class Owner>
  Parameter(std::string_view spelled, ConstTensor Owner::* member, Role lined_up)
      : Parameter(spelled, member, Need::kOptional, lined_up) {}

  bool is_input() const { return std::holds_alternative<ConstTensor*>(default_value); }

  /// This member of `structure`, given `default_value`'s own pointer.
  template <class T>
  T& in(void* structure, const T* member) const {
    const std::ptrdiff_t offset =
        reinterpret_cast<const std::byte*>(member) - static_cast<const std::byte*>(owner);
    return *reinterpret_cast<T*>(static_cast<std::byte*>(structure) + offset);
  }
  ConstTensor& input_in(void* inputs) const {
    return in(inputs, std::get<ConstTensor*>(default_value));
  }
  /// Calls `visitor` with this member of `structure`, as a reference of its own type.
  template <class Visitor>
  void visit(void* structure, const Visitor& visitor) const {
    std::visit([&](const auto* member) { visitor(in(structure, member)); }, default_value);
  }

  std::string_view name;
  bool required;
  Role role;
  const void* owner;
  Field default_value;
};

struct Output {
  std::string_view name;
  /// The option that turns it on: a flag, or a mask. Without one it is always on.
  std::string_view switched_by{};
  std::size_t mask_index = 0;
  /// Without a mask, it is on unless this names an input that is absent.
  std::string_view follows{};
};

/// A structure of results, which holds one T for each output, in order.
template <class T>
class Each {
 public:
  template <class Results>
  explicit Each(Results& results) : bytes_(reinterpret_cast<Bytes>(&results)) {}

  T& operator[](std::size_t index) const {
    return *reinterpret_cast<T*>(bytes_ + index * sizeof(T));
  }

 private:
  using Bytes = std::conditional_t<std::is_const_v<T>, const std::byte*, std::byte*>;
  Bytes bytes_;
};

/// One call of an operator, as a front end sees it. These three are called in order.
class FrontEnd {
 public:
  FrontEnd() = default;
  FrontEnd(const FrontEnd&) = delete;
  FrontEnd& operator=(const FrontEnd&) = delete;
  virtual ~FrontEnd() = default;

  /// Fills in the operator's two structures, which start with their defaults.
  virtual void read(void* inputs, void* options) = 0;
  /// Finds memory for the results that inference announces.
  virtual void provide(Each<const TensorType> types, Each<Tensor> outputs) = 0;
  /// Calls `body`, unless the front end only infers.
  virtual void run(FunctionRef<const Context&> body) = 0;
};

/// An operator's two functions, behind one signature. `functions_of` makes it.
struct Functions {
  void (*call)(FrontEnd&);
  // What the table is checked against.
  const void* inputs;
  const void* options;
  std::size_t outputs;
};

template <class Inputs, class Results, class Options>
Inputs inputs_of(void (*run)(const Inputs&, const Results&, const Options&, const Context&));
template <class Inputs, class Results, class Options>
Results results_of(void (*run)(const Inputs&, const Results&, const Options&, const Context&));
template <class Inputs, class Results, class Options>
Options options_of(void (*run)(const Inputs&, const Results&, const Options&, const Context&));

/// std::memcpy, out of the compiler's sight.
void copy_bytes(void* to, const void* from, std::size_t size);

/// A structure of tensors that are all absent. GCC would clear each tensor with a string
/// instruction, whose start costs as much as copying them all.
template <class Tensors>
union Absent {
  static_assert(std::is_trivially_copyable_v<Tensors>);
  Absent() { copy_bytes(&tensors, &defaults<Tensors>, sizeof(Tensors)); }
  Tensors tensors;
};

/// The members of a structure of results, which may be a single T itself.
template <class Results, class T>
inline constexpr std::size_t kCount = sizeof(Results) / sizeof(T);  // NOLINT(bugprone-sizeof-*)

/// For `kInfer(inputs, options)` and `kRun(inputs, results, options, context)`.
template <auto kInfer, auto kRun>
Functions functions_of() {
  using Inputs = decltype(inputs_of(kRun));
  using Results = decltype(results_of(kRun));
  using Options = decltype(options_of(kRun));
  const auto call = [](FrontEnd& front_end) {
    Absent<Inputs> in;
    Options options;
    front_end.read(&in.tensors, &options);
    const auto types = kInfer(in.tensors, options);
    Absent<Results> out;
    static_assert(kCount<decltype(types), TensorType> == kCount<Results, Tensor>);
    front_end.provide(Each<const TensorType>(types), Each<Tensor>(out.tensors));
    front_end.run([&](const Context& context) { kRun(in.tensors, out.tensors, options, context); });
  };
  return {call, &defaults<Inputs>, &defaults<Options>, kCount<Results, Tensor>};
}

/// What an operator computes separately, so that each part can be on another device.
enum class Independent : std::uint8_t {
  kNothing,  ///< its outputs need not even have the first input's leading axes
  kSamples,  ///< along the first axis
  kRows,     ///< along each axis before the option "axis", or else before gamma's or the last
};

struct Operator {
  std::string_view name;
  /// In the order of Python's arguments. torch.ops schemas follow it, so add at the end.
  std::vector<Parameter> parameters;
  std::vector<Output> outputs;
  Functions functions;
  Independent independent = Independent::kRows;
  /// The first input's last so many sizes enter the arithmetic of the outputs' sizes. The others
  /// are only copied, so a compiler may leave them symbolic.
  int resized_axes = 0;
  /// Whether the Python function takes `out`.
  bool takes_out = true;
  /// Whether Python leaves the outputs that are off out of its results. Otherwise they are None.
  bool omits_outputs = false;
  /// The best strides of the first output, from the first input. Without it they are row-major.
  Strides (*strides)(const ConstTensor&) = nullptr;
};

/// Every operator without packed weights.
const std::vector<Operator>& operators();

/// Throws std::logic_error if there is none.
const Operator& operator_named(std::string_view name);

/// An operator with packed weights. It is an object, which each front end makes and keeps in its
/// own way, so only its outputs are listed.
struct Layer {
  std::string_view name;
  std::vector<std::string_view> outputs;
};

const std::vector<Layer>& layers();

/// Throws std::logic_error if there is none.
const Layer& layer_named(std::string_view name);

}  // namespace onepass::table
