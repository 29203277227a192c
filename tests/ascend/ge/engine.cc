#include "engine.h"

#include <deque>
#include <stdexcept>

#include "base/context_builder/op_tiling_context_builder.h"
#include "base/registry/op_impl_space_registry_v2.h"
#include "ge/op_graph/attributes.h"
#include "graph/operator_factory.h"
#include "graph/operator_reg.h"
#include "platform/platform_info.h"

// CANN's own operators are in its closed packages. These have their ports and attributes.
// clang-format off
namespace ge {
REG_OP(Data).INPUT(x, TensorType::ALL()).OUTPUT(y, TensorType::ALL()).ATTR(index, Int, 0)
    .OP_END_FACTORY_REG(Data)
REG_OP(Other).INPUT(x, TensorType::ALL()).OUTPUT(y, TensorType::ALL()).OP_END_FACTORY_REG(Other)
REG_OP(Cast).INPUT(x, TensorType::ALL()).OUTPUT(y, TensorType::ALL()).REQUIRED_ATTR(dst_type, Int)
    .OP_END_FACTORY_REG(Cast)
REG_OP(AddRmsNorm)
    .INPUT(x1, TensorType::ALL()).INPUT(x2, TensorType::ALL()).INPUT(gamma, TensorType::ALL())
    .OUTPUT(y, TensorType::ALL()).OUTPUT(rstd, TensorType::ALL()).OUTPUT(x, TensorType::ALL())
    .ATTR(epsilon, Float, 1e-6F)
    .OP_END_FACTORY_REG(AddRmsNorm)
REG_OP(DynamicQuant)
    .INPUT(x, TensorType::ALL())
    .OPTIONAL_INPUT(smooth_scales, TensorType::ALL()).OPTIONAL_INPUT(group_index, TensorType::ALL())
    .OUTPUT(y, TensorType::ALL()).OUTPUT(scale, TensorType::ALL())
    .ATTR(dst_type, Int, DT_INT8).ATTR(is_symmetrical, Bool, true).ATTR(quant_mode, String, "pertoken")
    .OP_END_FACTORY_REG(DynamicQuant)
}  // namespace ge
// clang-format on

namespace onepass::testing {
namespace {

namespace graph = ascend::graph;

void check(std::uint32_t status, const char* what) {
  if (status != 0) throw std::runtime_error(std::string("GE failed to ") + what);
}

const gert::OpImplSpaceRegistryV2& registry() {
  static const auto loaded = [] {
    auto space = std::make_shared<gert::OpImplSpaceRegistryV2>();
    check(space->AddSoToRegistry(gert::OppSoDesc({"/proc/self/exe"}, "main_exe")), "load");
    check(gert::DefaultOpImplSpaceRegistryV2::GetInstance().SetSpaceRegistry(space), "register");
    return space;
  }();
  return *loaded;
}

gert::Tensor runtime_tensor(const graph::Description& description) {
  gert::StorageShape shape;
  for (const std::int64_t size : description.sizes) {
    shape.MutableOriginShape().AppendDim(size);
    shape.MutableStorageShape().AppendDim(size);
  }
  return {shape, {ge::FORMAT_ND, ge::FORMAT_ND, {}}, static_cast<ge::DataType>(description.type)};
}

}  // namespace

void select_model(const char* model) {
  registry();
  auto& manager = fe::PlatformInfoManager::Instance();
  check(manager.InitializePlatformInfo(), "find its platform files");
  fe::OptionalInfo info;
  info.soc_version = model;
  manager.SetOptionalCompilationInfo(info);
  fe::OptionalInfos infos;
  infos.Init();
  infos.SetSocVersion(model);
  manager.SetOptionalCompilationInfo(infos);
}

ge::TensorDesc tensor_of(const graph::Description& description) {
  ge::TensorDesc tensor(ge::Shape(description.sizes), ge::FORMAT_ND,
                        static_cast<ge::DataType>(description.type));
  tensor.SetOriginShape(ge::Shape(description.sizes));
  return tensor;
}

graph::Description description_of(const ge::TensorDesc& tensor) {
  return {tensor.GetDataType(), tensor.GetShape().GetDims()};
}

ge::Operator create(const graph::Node& node) {
  const graph::Signature& signature = *node.signature;
  ge::Operator op =
      ge::OperatorFactory::CreateOperator("node", std::string(signature.type).c_str());
  for (std::size_t port = 0; port < node.inputs.size(); ++port) {
    if (const auto& input = node.inputs[port]) {
      check(op.UpdateInputDesc(signature.inputs[port].name, tensor_of(*input)), "take an input");
    }
  }
  for (std::size_t index = 0; index < node.attributes.size(); ++index) {
    graph::set_attribute(op, signature.attributes[index].name, node.attributes[index]);
  }
  return op;
}

std::optional<std::vector<graph::Description>> infer_on_ge(ge::Operator op) {
  if (op.InferShapeAndType() != ge::GRAPH_SUCCESS) return {};
  std::vector<graph::Description> outputs;
  outputs.reserve(op.GetOutputsSize());
  for (std::uint32_t port = 0; port < op.GetOutputsSize(); ++port) {
    outputs.push_back(description_of(op.GetOutputDesc(port)));
  }
  return outputs;
}

std::optional<graph::Tiling> tile_on_ge(const graph::Node& node) {
  const graph::Signature& signature = *node.signature;
  const auto inferred = infer_on_ge(create(node));
  if (!inferred) return {};
  std::deque<gert::Tensor> tensors;
  std::vector<gert::Tensor*> inputs, outputs;
  std::vector<std::uint32_t> given(signature.inputs.size());
  for (std::size_t port = 0; port < node.inputs.size(); ++port) {
    const auto& input = node.inputs[port];
    given[port] = input ? 1 : 0;
    if (input) inputs.push_back(&tensors.emplace_back(runtime_tensor(*input)));
  }
  for (const auto& output : *inferred)
    outputs.push_back(&tensors.emplace_back(runtime_tensor(output)));

  fe::PlatFormInfos platform;
  fe::OptionalInfos options;
  check(fe::PlatformInfoManager::Instance().GetPlatformInfoWithOutSocVersion(platform, options),
        "describe the chip");
  const auto* const functions = registry().GetOpImpl(std::string(signature.type).c_str());
  const auto workspace = gert::ContinuousVector::Create<std::size_t>(1);
  gert::OpTilingContextBuilder builder;
  builder.OpType({signature.type.data(), signature.type.size()}).OpName("node");
  builder.IOInstanceNum(given, std::vector<std::uint32_t>(outputs.size(), 1));
  for (std::size_t index = 0; index < signature.attributes.size(); ++index) {
    std::visit(
        [&]<class T>(const T& value) {
          if constexpr (std::is_same_v<T, std::string>) {
            builder.AppendAttr(ge::AscendString(value.c_str()));
          } else {
            builder.AppendAttr(value);
          }
        },
        index < node.attributes.size() ? node.attributes[index]
                                       : signature.attributes[index].usual);
  }
  builder.InputTensors(inputs).OutputTensors(outputs).PlatformInfo(&platform).CompileInfo(&options);
  builder.TilingDataSize(functions->max_tiling_data_size);
  auto holder =
      builder.Workspace(reinterpret_cast<gert::ContinuousVector*>(workspace.get())).Build();
  gert::TilingContext& context = *holder.GetContext();
  if (functions->tiling(&context) != ge::GRAPH_SUCCESS) return {};
  const auto* const data = static_cast<const std::byte*>(context.GetRawTilingData()->GetData());
  return graph::Tiling{static_cast<int>(context.GetTilingKey()),
                       static_cast<int>(context.GetBlockDim()),
                       *context.GetWorkspaceSizes(1),
                       {data, data + context.GetRawTilingData()->GetDataSize()}};
}

}  // namespace onepass::testing
