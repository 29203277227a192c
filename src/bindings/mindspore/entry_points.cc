// The kernels that MindSpore's ops.Custom(func_type="aot") loads by name. docs/mindspore.md lists
// their parameters, which are in the table's order.

#include <cstdio>
#include <exception>
#include <limits>
#include <span>

#include "bindings/mindspore/call.h"
#include "schema/table.h"

namespace onepass::mindspore {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();

/// Converts the next numbers to an option of each type.
struct OptionReader {
  Call& call;
  const table::Operator& op;
  std::string_view name;
  DType*& result_type;

  void operator()(bool& to) const { to = call.flag(name); }
  void operator()(int& to) const { to = static_cast<int>(call.integer(name, -kLargest, kLargest)); }
  void operator()(std::int64_t& to) const { to = call.integer(name, -kLargest, kLargest); }
  void operator()(double& to) const { to = call.number(name); }
  /// It has no number: the first output tells it.
  void operator()(DType& to) const { result_type = &to; }

  void operator()(Activation& to) const {
    to = static_cast<Activation>(call.integer(name, 0, static_cast<int>(Activation::kQuickGelu)));
  }

  void operator()(QuantType& to) const {
    const std::int64_t code = call.integer(name, 0, kLargest);
    try {
      to = quant_type_named(to_text(code));
    } catch (const Error& error) {
      call.check().bad_value(name, " ", error.what());
    }
  }

  /// Each flag has the name of its output.
  void operator()(std::optional<table::OutputMask>& to) const {
    table::OutputMask& mask = to.emplace();
    for (std::size_t index = 0; index < mask.size(); ++index) {
      mask[index] = call.flag(op.outputs[index].name);
    }
  }

  template <class T>
  void operator()(T& /*to*/) const {
    call.check().bad_type(name, " cannot be given as a number");
  }
};

/// A call gives the operator's first `count` parameters, which are those that the entry point was
/// released with. Later options keep their defaults where its numbers have run out.
class TableCall final : public table::FrontEnd {
 public:
  TableCall(const table::Operator& op, std::size_t count, const Parameters& parameters)
      : op_(op), count_(count), call_(op.name, parameters) {}

  void read(void* inputs, void* options) override {
    for (const table::Parameter& parameter : std::span(op_.parameters).first(count_)) {
      if (parameter.is_input()) parameter.input_in(inputs) = call_.input(parameter.name);
    }
    for (std::size_t index = 0; index < op_.parameters.size(); ++index) {
      const table::Parameter& parameter = op_.parameters[index];
      if (parameter.is_input() || (index >= count_ && !call_.has_number())) continue;
      parameter.visit(options, OptionReader{call_, op_, parameter.name, result_type_});
    }
  }

  void provide(table::Each<const TensorType> types, table::Each<Tensor> outputs) override {
    for (std::size_t index = 0; index < op_.outputs.size(); ++index) {
      outputs[index] = call_.output(op_.outputs[index].name, types[index]);
    }
    if (result_type_ != nullptr) *result_type_ = outputs[0].dtype;
  }

  void run(FunctionRef<const Context&> body) override {
    call_.finish();
    body({});
  }

 private:
  const table::Operator& op_;
  std::size_t count_;
  Call call_;
  DType* result_type_ = nullptr;
};

/// MindSpore takes only a code from a kernel, so the reason for a failure goes to stderr.
int enter(std::string_view name, std::size_t count, const Parameters& parameters) noexcept {
  try {
    const table::Operator& op = table::operator_named(name);
    TableCall call(op, count, parameters);
    op.functions.call(call);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "onepass: %s\n", error.what());
    return 1;
  }
}

}  // namespace

#define ONEPASS_ENTRY_POINT(symbol, op, taken)                                           \
  extern "C" [[gnu::visibility("default")]] int symbol(                                  \
      int count, void* const* data, const int* ranks, const std::int64_t* const* shapes, \
      const char* const* dtypes, void* /*stream*/, void* /*extra*/) noexcept {           \
    return enter(op, taken, {count, data, ranks, shapes, dtypes});                       \
  }

// Each has its symbol, its operator, and how many of its parameters a call must give.
ONEPASS_ENTRY_POINT(OnepassLayerNorm, "layer_norm", 8)
ONEPASS_ENTRY_POINT(OnepassGroupNorm, "group_norm", 9)
ONEPASS_ENTRY_POINT(OnepassBiasGateGelu, "bias_gate_gelu", 2)
ONEPASS_ENTRY_POINT(OnepassAddRmsNormDynamicQuantV2, "add_rms_norm_dynamic_quant", 11)

}  // namespace onepass::mindspore
