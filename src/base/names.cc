// The spellings of the public enumerations, which every front end shares.

#include "base/names.h"

#include <array>
#include <string>
#include <utility>

#include "base/message.h"

namespace onepass {
namespace {

template <class Enum>
using Name = std::pair<Enum, std::string_view>;

constexpr auto kDTypes = std::to_array<Name<DType>>({
    {DType::kFloat32, "float32"},
    {DType::kFloat16, "float16"},
    {DType::kBFloat16, "bfloat16"},
    {DType::kFloat8E4M3FN, "float8_e4m3fn"},
    {DType::kFloat8E5M2, "float8_e5m2"},
    {DType::kInt8, "int8"},
    {DType::kUInt8, "uint8"},
    {DType::kInt16, "int16"},
    {DType::kUInt16, "uint16"},
    {DType::kInt32, "int32"},
    {DType::kUInt32, "uint32"},
    {DType::kInt64, "int64"},
    {DType::kBool, "bool"},
});

constexpr auto kQuantTypes = std::to_array<Name<QuantType>>({
    {QuantType::kInt8, "int8"},
    {QuantType::kInt4, "int4"},
    {QuantType::kFloat8E4M3FN, "float8_e4m3fn"},
    {QuantType::kFloat8E5M2, "float8_e5m2"},
    {QuantType::kHiFloat8, "hifloat8"},
});

constexpr auto kActivations = std::to_array<Name<Activation>>({
    {Activation::kGeluTanh, "gelu_tanh"},
    {Activation::kGelu, "gelu"},
    {Activation::kSilu, "silu"},
    {Activation::kRelu, "relu"},
    {Activation::kSigmoid, "sigmoid"},
    {Activation::kQuickGelu, "quick_gelu"},
});

constexpr auto kGates =
    std::to_array<Name<Gate>>({{Gate::kFirst, "first"}, {Gate::kSecond, "second"}});

constexpr auto kWeightFormats = std::to_array<Name<WeightFormat>>(
    {{WeightFormat::kInt8, "int8"}, {WeightFormat::kInt4, "int4"}});

constexpr auto kLayouts = std::to_array<Name<BlockedLayout>>(
    {{BlockedLayout::kNC1HWC0, "NC1HWC0"}, {BlockedLayout::kFractalNZ, "FRACTAL_NZ"}});

constexpr auto kStrategies = std::to_array<Name<Strategy>>({
    {Strategy::kNormal, "normal"},
    {Strategy::kSingleRow, "single_row"},
    {Strategy::kSliceD, "slice_d"},
    {Strategy::kSequences, "sequences"},
    {Strategy::kSliceH, "slice_h"},
});

constexpr auto kDirections = std::to_array<Name<Direction>>({
    {Direction::kForward, "forward"},
    {Direction::kReverse, "reverse"},
    {Direction::kBidirectional, "bidirectional"},
});

template <class Enum>
std::string_view name_in(const auto& names, Enum value) {
  for (const auto& [candidate, name] : names) {
    if (candidate == value) return name;
  }
  return "none";
}

auto value_in(const auto& names, std::string_view name) {
  for (const auto& [value, candidate] : names) {
    if (candidate == name) return value;
  }
  std::string choices;
  for (const auto& entry : names) choices += join(choices.empty() ? "" : ", ", entry.second);
  fail(Error::Kind::kValue, "must be one of ", choices, ", got '", name, "'");
}

}  // namespace

std::string_view name_of(DType dtype) { return name_in(kDTypes, dtype); }
std::string_view name_of(QuantType type) { return name_in(kQuantTypes, type); }
std::string_view name_of(Activation activation) { return name_in(kActivations, activation); }
std::string_view name_of(BlockedLayout layout) { return name_in(kLayouts, layout); }
std::string_view name_of(Direction direction) { return name_in(kDirections, direction); }
std::string_view name_of(Gate gate) { return name_in(kGates, gate); }
std::string_view name_of(Strategy strategy) { return name_in(kStrategies, strategy); }

DType dtype_named(std::string_view name) {
  for (const auto& [dtype, candidate] : kDTypes) {
    if (candidate == name) return dtype;
  }
  return DType::kNone;
}

QuantType quant_type_named(std::string_view name) {
  for (const auto& [type, candidate] : kQuantTypes) {
    if (name == candidate || name == std::to_string(static_cast<int>(type))) return type;
  }
  return value_in(kQuantTypes, name);
}

Activation activation_named(std::string_view name) { return value_in(kActivations, name); }
BlockedLayout layout_named(std::string_view name) { return value_in(kLayouts, name); }

Direction direction_named(std::string_view name) {
  if (name == "UNIDIRECTIONAL") return Direction::kForward;
  return name == "REDIRECTIONAL" ? Direction::kReverse : value_in(kDirections, name);
}

WeightFormat weight_format_named(std::string_view name) { return value_in(kWeightFormats, name); }

Gate gate_named(std::string_view name) { return value_in(kGates, name); }

}  // namespace onepass
