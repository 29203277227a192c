#include "bindings/onnxruntime/inference.h"

#include <array>
#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "bindings/onnxruntime/call.h"

namespace onepass::ort {
namespace {

void read_attribute(const OrtShapeInferContext* context, const char* name,
                    std::optional<AttributeValue>& value) {
  const OrtOpAttr* attribute = nullptr;
  if (!succeeded(api->ShapeInferContext_GetAttribute(context, name, &attribute))) return;
  OrtOpAttrType type{};
  check(api->OpAttr_GetType(attribute, &type));
  std::size_t size = 0;
  const auto read = [&](auto number) {
    check(api->ReadOpAttr(attribute, type, &number, sizeof(number), &size));
    value = number;
  };
  if (type == ORT_OP_ATTR_INT) read(std::int64_t{});
  if (type == ORT_OP_ATTR_FLOAT) read(float{});
  if (type == ORT_OP_ATTR_STRING) {
    succeeded(api->ReadOpAttr(attribute, type, nullptr, 0, &size));
    std::string text(size + 1, '\0');
    check(api->ReadOpAttr(attribute, type, text.data(), text.size(), &size));
    value = std::string(text.c_str());  // NOLINT(readability-redundant-string-cstr): drops the 0s
  }
}

/// ONNX Runtime lets tensors with equal symbols share a buffer, so a size that may differ gets its
/// own.
std::string new_symbol() {
  static std::atomic<std::int64_t> count = 0;
  return join("onepass_size_", count++);
}

class Inference final : public Call {
 public:
  Inference(const Node& node, OrtShapeInferContext* context) : Call(node), context_(context) {}

  void run(FunctionRef<const Context&> /*body*/) override {}

 private:
  const OrtTensorTypeAndShapeInfo* info_at(int index) const {
    OrtTensorTypeAndShapeInfo* info = nullptr;
    ort::check(
        api->ShapeInferContext_GetInputTypeShape(context_, static_cast<std::size_t>(index), &info));
    return info;
  }

  /// The symbol that all the rows have on a leading axis, or else a new one. With theirs, ONNX
  /// Runtime goes on simplifying the computations of shapes, and reusing buffers.
  std::string symbol_of(std::size_t axis) const {
    std::set<std::string> found;
    for (const char* name : {"x", "x1", "x2", "up", "y"}) {
      if (node().input(name) < 0 || node().schema().moves_axes) continue;
      const OrtTensorTypeAndShapeInfo* info = info_at(node().input(name));
      const Shape shape = type_of(info).shape;
      const auto rank = static_cast<std::size_t>(shape.rank());
      if (axis + 1 >= rank) return new_symbol();
      std::array<const char*, kMaxRank> names{};
      ort::check(api->GetSymbolicDimensions(info, names.data(), rank));
      if (shape[static_cast<int>(axis)] != 1) found.emplace(names[axis] ? names[axis] : "");
    }
    return found.size() == 1 && !found.contains("") ? *found.begin() : new_symbol();
  }

  ConstTensor input_at(int index) override {
    TensorType type = type_of(info_at(index));
    // An unknown rank looks like a scalar here.
    if (type.shape.rank() == 0) type.shape = Shape::unranked();
    return type;
  }

  Tensor output_at(int index, const TensorType& type) override {
    if (index < 0 || !type.shape.has_rank()) return type;
    const auto rank = static_cast<std::size_t>(type.shape.rank());
    std::array<std::string, kMaxRank> symbols;
    std::array<const char*, kMaxRank> names{};
    for (std::size_t axis = 0; axis < rank; ++axis) {
      if (type.shape[static_cast<int>(axis)] == kUnknown) symbols[axis] = symbol_of(axis);
      names[axis] = symbols[axis].c_str();
    }
    OrtTensorTypeAndShapeInfo* info = nullptr;
    ort::check(api->CreateTensorTypeAndShapeInfo(&info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)>
        owner(info, api->ReleaseTensorTypeAndShapeInfo);
    ort::check(api->SetTensorElementType(info, element_type_of(type.dtype)));
    ort::check(api->SetDimensions(info, type.shape.begin(), rank));
    ort::check(api->SetSymbolicDimensions(info, names.data(), rank));
    ort::check(
        api->ShapeInferContext_SetOutputTypeShape(context_, static_cast<std::size_t>(index), info));
    return type;
  }

  Packed keep(const Names& /*weights*/, FunctionRef<Packed&> /*fill*/) override { return nullptr; }

  OrtShapeInferContext* context_;
};

}  // namespace

void infer_outputs(const Schema& schema, OrtShapeInferContext* context) {
  std::size_t inputs = 0;
  check(api->ShapeInferContext_GetInputCount(context, &inputs));
  const auto read = [&](const char* name, std::optional<AttributeValue>& value) {
    read_attribute(context, name, value);
  };
  const Node node(schema, read, inputs);
  Inference inference(node, context);
  schema.function(inference);
}

}  // namespace onepass::ort
