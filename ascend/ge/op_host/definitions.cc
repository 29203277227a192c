// The definitions, from which CANN learns each chip's types and compiles the kernels.

#include "host/signatures.h"
#include "register/op_def_registry.h"

namespace onepass::ascend::graph {
namespace {

static_assert(int{kFloat32} == ge::DT_FLOAT && int{kFloat16} == ge::DT_FLOAT16 &&
              int{kBFloat16} == ge::DT_BF16 && int{kInt32} == ge::DT_INT32 &&
              int{kInt64} == ge::DT_INT64);

/// `to` is a definition, or its configuration for one chip.
template <class Ports>
void declare_ports(Ports& to, const Signature& signature, const std::vector<Typing>& all) {
  const auto declare = [&](ops::OpParamDef& parameter, const Port& port) {
    std::vector<ge::DataType> types(all.size());
    std::ranges::transform(all, types.begin(), [&](Typing typing) {
      return static_cast<ge::DataType>(typing.of(port));
    });
    const std::vector formats(types.size(), ge::FORMAT_ND);
    parameter.ParamType(port.is_optional ? ops::OPTIONAL : ops::REQUIRED)
        .DataType(types)
        .Format(formats)
        .UnknownShapeFormat(formats)
        .AutoContiguous();
  };
  for (const Port& port : signature.inputs) declare(to.Input(port.name), port);
  for (const Port& port : signature.outputs) declare(to.Output(port.name), port);
}

struct AttributeDeclarer {
  ops::OpAttrDef& to;

  void operator()(bool usual) const { to.Bool(usual); }
  void operator()(std::int64_t usual) const { to.Int(usual); }
  void operator()(float usual) const { to.Float(usual); }
  void operator()(const std::string& usual) const { to.String(usual.c_str()); }
  void operator()(const std::vector<bool>& usual) const { to.ListBool(usual); }
};

class Definition : public ops::OpDef {
 public:
  explicit Definition(const char* type) : OpDef(type) {
    const Signature& signature = *signature_of(type);
    declare_ports(*this, signature, typings(signature, kAscend950));
    for (const Attribute& attribute : signature.attributes) {
      ops::OpAttrDef& declared =
          Attr(attribute.name).AttrType(attribute.is_required ? ops::REQUIRED : ops::OPTIONAL);
      std::visit(AttributeDeclarer{declared}, attribute.usual);
    }
    for (const Chip* chip : kChips) {
      const std::vector<Typing> own = typings(signature, *chip);
      if (own.empty()) continue;
      ops::OpAICoreConfig config;
      config.DynamicCompileStaticFlag(true)
          .DynamicRankSupportFlag(true)
          .DynamicShapeSupportFlag(true)
          .NeedCheckSupportFlag(false);
      declare_ports(config, signature, own);
      AICore().AddConfig(std::string(chip->name).c_str(), config);
    }
  }
};

using OnepassAddRmsNormDynamicQuant = Definition;
using OnepassLayerNorm = Definition;
using OnepassGroupNorm = Definition;
using OnepassBiasGateGelu = Definition;
using OnepassDynamicRnn = Definition;

OP_ADD(OnepassAddRmsNormDynamicQuant);
OP_ADD(OnepassLayerNorm);
OP_ADD(OnepassGroupNorm);
OP_ADD(OnepassBiasGateGelu);
OP_ADD(OnepassDynamicRnn);

}  // namespace
}  // namespace onepass::ascend::graph
