// Registers the domain ai.onepass with a session's options.

#include <algorithm>
#include <deque>
#include <utility>

#include "bindings/onnxruntime/inference.h"
#include "bindings/onnxruntime/kernel.h"
#include "bindings/onnxruntime/table_nodes.h"

namespace onepass::ort {
namespace {

/// To ONNX Runtime, every operator's inputs are one list of any types, and so are its outputs.
struct Operator : OrtCustomOp {
  explicit Operator(Schema own) : OrtCustomOp{}, schema(std::move(own)) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
    GetInputTypeCount = GetOutputTypeCount = [](const OrtCustomOp*) { return std::size_t{1}; };
    GetInputType = GetOutputType = [](const OrtCustomOp*, std::size_t) {
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputCharacteristic = GetOutputCharacteristic = [](const OrtCustomOp*, std::size_t) {
      return INPUT_OUTPUT_VARIADIC;
    };
    GetInputMemoryType = [](const OrtCustomOp*, std::size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = [](const OrtCustomOp*) { return 1; };
    GetVariadicOutputMinArity = [](const OrtCustomOp* op) {
      return static_cast<int>(of(op).outputs.size());
    };
    GetVariadicInputHomogeneity =
        GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                        void** kernel) {
      return guarded([&] { *kernel = new Kernel(of(op), info); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return guarded([&] { static_cast<Kernel*>(kernel)->compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    InferOutputShapeFn = [](const OrtCustomOp* op, OrtShapeInferContext* context) {
      return guarded([&] { infer_outputs(of(op), context); });
    };
  }

  static const Schema& of(const OrtCustomOp* op) {
    return static_cast<const Operator*>(op)->schema;
  }

  Schema schema;
};

/// Sessions refer to it, so it lives as long as the process.
OrtCustomOpDomain* make_domain() {
  static auto* const operators = new std::deque<Operator>();
  OrtCustomOpDomain* domain = nullptr;
  check(api->CreateCustomOpDomain("ai.onepass", &domain));
  std::vector<Schema> schemas = layer_schemas();
  std::ranges::copy(linear_schemas(), std::back_inserter(schemas));
  for (const table::Operator& op : table::operators()) {
    if (std::ranges::count(schemas, &op, &Schema::op) == 0) schemas.push_back(schema_of(op));
  }
  for (const Schema& schema : schemas) {
    check(api->CustomOpDomain_Add(domain, &operators->emplace_back(schema)));
  }
  return domain;
}

}  // namespace
}  // namespace onepass::ort

// NOLINTNEXTLINE(readability-identifier-naming): the name that ONNX Runtime looks for
extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  using namespace onepass::ort;
  static const OrtApi* const found = api = base->GetApi(kApiVersion);
  if (found == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "onepass needs ONNX Runtime 1.23 or later");
  }
  return guarded([&] {
    static OrtCustomOpDomain* const domain = make_domain();
    check(api->AddCustomOpDomain(options, domain));
  });
}
