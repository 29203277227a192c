#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "bindings/onnxruntime/node.h"
#include "onepass/onepass.h"

namespace onepass::ort {

/// One use of a node: to infer its outputs' types, or to run it.
class Call {
 public:
  explicit Call(const Node& node) : node_(node) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  const Schema& schema() const { return node_.schema(); }
  const Checker& check() const { return node_.check(); }

  /// Absent if the node does not have it.
  ConstTensor input(std::string_view name) {
    const int index = node_.input(name);
    return index < 0 ? ConstTensor() : about(name, [&] { return input_at(index); });
  }

  bool wants(std::string_view name) const { return node_.is_on(name); }

  /// Memory for a result. If the output is off it is temporary, and the node gives an empty tensor.
  Tensor output(std::string_view name, const TensorType& type) {
    const int index = node_.output(name);
    const bool is_on = type && wants(name);
    if (!is_on && index >= 0) output_at(index, {DType::kFloat32, {0}});
    if (!type) return {};
    check().fits(name, type.shape);
    return output_at(is_on ? index : -1, type);
  }

  double number(std::string_view name) const { return node_.attribute<float>(name); }
  std::int64_t integer(std::string_view name) const { return node_.attribute<std::int64_t>(name); }
  bool flag(std::string_view name) const { return integer(name) != 0; }
  std::string_view text(std::string_view name) const { return node_.attribute<std::string>(name); }

  /// A string, looked up with one of the library's *_named functions.
  template <class Lookup>
  auto choice(std::string_view name, const Lookup& lookup) const {
    return about(name, [&] { return lookup(text(name)); });
  }

  /// The attribute "result_type", or "dtype" as older models call it: a type's name, or empty.
  DType dtype() const {
    const std::string_view key =
        text("result_type").empty() && node_.has("dtype") ? "dtype" : "result_type";
    const std::string_view name = text(key);
    if (!name.empty() && dtype_named(name) == DType::kNone) {
      check().bad_type(key, " must name a type, such as float32, got '", name, "'");
    }
    return name.empty() ? DType::kNone : dtype_named(name);
  }

  /// The attributes of these names, which may be empty.
  Activation activation() const {
    return text("activation").empty() ? Activation::kNone : choice("activation", activation_named);
  }
  std::optional<Gate> gate() const {
    return text("gate").empty() ? std::nullopt : std::optional(choice("gate", gate_named));
  }

  /// Calls `body`, unless this call only infers.
  virtual void run(FunctionRef<const Context&> body) = 0;

  /// What `make` returns. It is made at each call, unless the named inputs are constants: then the
  /// nodes that have the same ones and the same attributes share it.
  template <class Make>
  auto packed(const Names& weights, const Make& make) {
    using Layer = decltype(make());
    const auto fill = [&](Packed& to) { to = std::make_shared<const Layer>(make()); };
    return std::static_pointer_cast<const Layer>(keep(weights, fill));
  }

 protected:
  using Packed = std::shared_ptr<const void>;

  const Node& node() const { return node_; }

 private:
  template <class Function>
  auto about(std::string_view name, const Function& function) const -> decltype(function()) {
    try {
      return function();
    } catch (const Error& error) {
      fail(error.kind(), check().op(), ": ", name, " ", error.what());
    }
  }

  virtual ConstTensor input_at(int index) = 0;
  virtual Tensor output_at(int index, const TensorType& type) = 0;
  virtual Packed keep(const Names& weights, FunctionRef<Packed&> fill) = 0;

  const Node& node_;
};

}  // namespace onepass::ort
