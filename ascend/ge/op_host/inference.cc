// Registers the prototypes, and their inference of shapes and types.

#include "ge/op_graph/onepass_proto.h"
#include "ge/op_host/contexts.h"

namespace onepass::ascend::graph {
namespace {

ge::graphStatus infer_shapes(gert::InferShapeContext* context) {
  const auto sizes = [&](std::size_t index) {
    return sizes_of(*context->GetOptionalInputShape(index));
  };
  return with_node(*context, sizes, [&](const Node& node) {
    std::size_t index = 0;
    for (const Description& output : infer(node)) {
      gert::Shape& shape = *context->GetOutputShape(index++);
      shape.SetScalar();
      for (const std::int64_t size : output.sizes) shape.AppendDim(size);
    }
  });
}

ge::graphStatus infer_types(gert::InferDataTypeContext* context) {
  return with_node(
      *context, [](std::size_t /*index*/) { return Sizes(); },
      [&](const Node& node) {
        std::size_t index = 0;
        for (const int type : output_types(node))
          context->SetOutputDataType(index++, static_cast<ge::DataType>(type));
      });
}

#define ONEPASS_INFERS(type) \
  IMPL_OP_INFERSHAPE(type).InferShape(infer_shapes).InferDataType(infer_types)

ONEPASS_INFERS(OnepassAddRmsNormDynamicQuant);
ONEPASS_INFERS(OnepassLayerNorm);
ONEPASS_INFERS(OnepassGroupNorm);
ONEPASS_INFERS(OnepassBiasGateGelu);
ONEPASS_INFERS(OnepassDynamicRnn);

}  // namespace
}  // namespace onepass::ascend::graph
