#include "bindings/onnxruntime/kernel.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <string>

#include "bindings/onnxruntime/call.h"
#include "runtime/buffer.h"

namespace onepass::ort {
namespace {

void read_attribute(const OrtKernelInfo* info, const char* name,
                    std::optional<AttributeValue>& value) {
  std::int64_t integer = 0;
  float number = 0;
  std::size_t size = 0;
  if (succeeded(api->KernelInfoGetAttribute_int64(info, name, &integer))) {
    value = integer;
  } else if (succeeded(api->KernelInfoGetAttribute_float(info, name, &number))) {
    value = number;
  } else if (succeeded(api->KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
    std::string text(size, '\0');
    check(api->KernelInfoGetAttribute_string(info, name, text.data(), &size));
    text.pop_back();
    value = text;
  }
}

Node node_of(const Schema& schema, const OrtKernelInfo* info) {
  std::size_t inputs = 0;
  std::size_t outputs = 0;
  check(api->KernelInfo_GetInputCount(info, &inputs));
  check(api->KernelInfo_GetOutputCount(info, &outputs));
  const auto read = [&](const char* name, std::optional<AttributeValue>& value) {
    read_attribute(info, name, value);
  };
  if (outputs != schema.outputs.size()) {
    Checker(schema.name)
        .bad_value("the node must have ", schema.outputs.size(), " outputs, got ", outputs);
  }
  return {schema, read, inputs};
}

/// What some node has packed under this key and still holds, or else what `fill` makes.
std::shared_ptr<const void> shared(const std::string& key,
                                   FunctionRef<std::shared_ptr<const void>&> fill) {
  struct Registry {
    std::mutex mutex;
    std::map<std::string, std::weak_ptr<const void>> entries;
    std::size_t sweep_at = 0;
  };
  static auto* const registry = new Registry();  // Sessions may outlive static objects.
  std::unique_lock lock(registry->mutex);
  std::shared_ptr<const void> packed = registry->entries[key].lock();
  if (packed) return packed;
  lock.unlock();
  fill(packed);
  lock.lock();
  registry->entries[key] = packed;
  if (registry->entries.size() > registry->sweep_at) {
    std::erase_if(registry->entries, [](const auto& entry) { return entry.second.expired(); });
    registry->sweep_at = 2 * registry->entries.size();
  }
  return packed;
}

}  // namespace

class Kernel::Run final : public Call {
 public:
  Run(Kernel& kernel, OrtKernelContext* context)
      : Call(kernel.node_), kernel_(kernel), context_(context) {}

  void run(FunctionRef<const Context&> body) override {
    const SessionPool pool(context_, kernel_.pool_size_);
    body({.executor = &pool});
  }

 private:
  ConstTensor input_at(int index) override {
    const OrtValue* value = nullptr;
    ort::check(api->KernelContext_GetInput(context_, static_cast<std::size_t>(index), &value));
    if (value == nullptr) fail(Error::Kind::kType, "is named, but left out");
    return view_of(value);
  }

  Tensor output_at(int index, const TensorType& type) override {
    OrtValue* value = nullptr;
    if (index >= 0) {
      ort::check(api->KernelContext_GetOutput(context_, static_cast<std::size_t>(index),
                                              type.shape.begin(),
                                              static_cast<std::size_t>(type.shape.rank()), &value));
    }
    if (value == nullptr) {
      const std::int64_t bytes = type.shape.elements() * size_of(type.dtype);
      return {temporaries_.emplace_back(allocate(check().op(), bytes + 1)).get(), type};
    }
    // The graph decides the type of the memory, and may have declared another.
    const ConstTensor given = view_of(value);
    if (given.dtype != type.dtype) {
      check().bad_type("output ", index, " must be ", type.dtype, ", but the graph has ",
                       given.dtype);
    }
    return {const_cast<void*>(given.data), type};
  }

  Packed keep(const Names& weights, FunctionRef<Packed&> fill) override {
    const bool is_fixed = std::ranges::all_of(weights, [&](std::string_view name) {
      const int index = node().input(name);
      return index < 0 || kernel_.is_constant_[static_cast<std::size_t>(index)];
    });
    if (!is_fixed && integer("constant_weights") == 0) {
      Packed once;
      fill(once);
      return once;
    }
    const std::scoped_lock lock(kernel_.packing_);
    if (!kernel_.packed_) kernel_.packed_ = shared(identity(weights), fill);
    return kernel_.packed_;
  }

  /// All that the packed weights depend on. The hash tells apart what later gets the same address.
  std::string identity(const Names& weights) {
    std::ostringstream text;
    text << std::hexfloat << node().schema().name;
    for (const Attribute& attribute : node().attributes()) {
      std::visit([&](const auto& value) { text << ';' << value; }, attribute.value);
    }
    for (const std::string_view name : weights) {
      const ConstTensor tensor = input(name);
      if (!tensor) continue;
      const auto size = static_cast<std::size_t>(tensor.shape.elements() * size_of(tensor.dtype));
      const std::string_view bytes(static_cast<const char*>(tensor.data), size);
      text << join(";", name, tensor.dtype, tensor.shape) << tensor.data << ' '
           << std::hash<std::string_view>()(bytes);
    }
    return text.str();
  }

  Kernel& kernel_;
  OrtKernelContext* context_;
  std::vector<Buffer> temporaries_;
};

Kernel::Kernel(const Schema& schema, const OrtKernelInfo* info) : node_(node_of(schema, info)) {
  std::size_t inputs = 0;
  check(api->KernelInfo_GetInputCount(info, &inputs));
  for (std::size_t index = 0; index < inputs; ++index) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    check(api->KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value));
    is_constant_.push_back(is_constant != 0);
  }
}

void Kernel::compute(OrtKernelContext* context) {
  Run run(*this, context);
  node_.schema().function(run);
}

}  // namespace onepass::ort
