#pragma once

// The operators as a graph sees them. CANN compiles their definitions on their own, so nothing here
// needs the library. The names of ports and attributes are those of the table in src/schema.

#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "host/chips.h"

namespace onepass::ascend::graph {

/// ge::DataType's numbers. Those of the quantized types are QuantType's.
enum Type : std::uint8_t { kFloat32 = 0, kFloat16 = 1, kInt32 = 3, kInt64 = 9, kBFloat16 = 27 };

/// What decides a port's type.
enum class Kind : std::uint8_t { kData, kFloat, kLengths, kQuantized };

struct Port {
  const char* name;
  Kind kind = Kind::kData;
  bool is_optional = false;
};

using Value = std::variant<bool, std::int64_t, float, std::string, std::vector<bool>>;

struct Attribute {
  const char* name;
  Value usual;
  bool is_required = false;
};

struct Signature {
  std::string_view type;
  std::string_view entry;  ///< in the table
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Attribute> attributes;
  bool needs_cube = false;
};

inline const std::vector<Signature>& signatures() {
  using enum Kind;
  const auto optional = [](const char* name, Kind kind = kData) { return Port{name, kind, true}; };
  static const std::vector<Signature> all{
      {"OnepassAddRmsNormDynamicQuant",
       "add_rms_norm_dynamic_quant",
       {{"x1"},
        {"x2"},
        {"gamma"},
        optional("smooth_scale1"),
        optional("smooth_scale2"),
        optional("beta")},
       {{"y1", kQuantized},
        {"y2", kQuantized},
        {"y3", kFloat},
        {"y4"},
        {"x"},
        {"scale1", kFloat},
        {"scale2", kFloat}},
       {{"epsilon", 1e-6F}, {"output_mask", std::vector<bool>()}, {"dst_type", std::int64_t{2}}}},
      {"OnepassLayerNorm",
       "layer_norm",
       {{"x"}, optional("gamma"), optional("beta")},
       {{"y"}, {"mean", kFloat}, {"variance", kFloat}},
       {{"epsilon", 1e-5F}, {"axis", std::int64_t{-1}}, {"return_stats", false}}},
      {"OnepassGroupNorm",
       "group_norm",
       {{"x"}, optional("gamma"), optional("beta"), optional("bias")},
       {{"y"}, {"mean", kFloat}, {"variance", kFloat}},
       {{"num_groups", std::int64_t{0}, true},
        {"epsilon", 1e-5F},
        {"activation", std::string()},
        {"return_stats", false}}},
      {"OnepassBiasGateGelu", "bias_gate_gelu", {{"x"}, optional("bias")}, {{"y"}}, {}},
      {"OnepassDynamicRnn",
       "dynamic_rnn_v2",
       {{"x"},
        {"weight_input"},
        {"weight_hidden"},
        optional("b"),
        optional("seq_length", kLengths),
        optional("init_h", kFloat),
        optional("init_c", kFloat)},
       {{"y"}, {"output_h", kFloat}, {"output_c", kFloat}, {"i"}, {"j"}, {"f"}, {"o"}, {"tanhc"}},
       {{"gate_order", std::string("ijfo")},
        {"forget_bias", 0.0F},
        {"direction", std::string("forward")},
        {"quantize", std::string()},
        {"return_gates", false}},
       true}};
  return all;
}

/// Null if it is not one of ours.
inline const Signature* signature_of(std::string_view type) {
  const auto found = std::ranges::find(signatures(), type, &Signature::type);
  return found == signatures().end() ? nullptr : &*found;
}

/// One way to type all the ports of a node.
struct Typing {
  int data;
  int quantized = 2;

  int of(const Port& port) const {
    const std::array<int, 4> by_kind{data, kFloat32, kInt32, quantized};
    return by_kind.at(static_cast<std::size_t>(port.kind));
  }
};

inline constexpr std::array<std::pair<Type, DType>, 5> kTypes{{{kFloat16, DType::kFloat16},
                                                               {kBFloat16, DType::kBFloat16},
                                                               {kFloat32, DType::kFloat32},
                                                               {kInt32, DType::kInt32},
                                                               {kInt64, DType::kInt64}}};

/// Those that a chip has. There are none if it lacks the operator.
inline std::vector<Typing> typings(const Signature& signature, const Chip& chip) {
  using enum QuantType;
  std::vector<Typing> found;
  if (signature.needs_cube && chip.l1_bytes == 0) return found;
  for (const auto& [data, dtype] : std::span(kTypes).first(3)) {
    for (const QuantType type : {kInt8, kInt4, kHiFloat8, kFloat8E5M2, kFloat8E4M3FN}) {
      const bool is_wanted = type == kInt8 || signature.outputs[0].kind == Kind::kQuantized;
      if (is_wanted && chip.reads(dtype) && chip.writes(type)) {
        found.push_back({data, static_cast<int>(type)});
      }
    }
  }
  return found;
}

}  // namespace onepass::ascend::graph
