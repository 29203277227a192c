#include "bindings/onnxruntime/api.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>

#include "base/message.h"

namespace onepass::ort {
namespace {

using Pair = std::pair<DType, ONNXTensorElementDataType>;
constexpr std::array kTypes{
    Pair{DType::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    Pair{DType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16},
    Pair{DType::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16},
    Pair{DType::kFloat8E4M3FN, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN},
    Pair{DType::kFloat8E5M2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2},
    Pair{DType::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8},
    Pair{DType::kUInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    Pair{DType::kInt16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16},
    Pair{DType::kUInt16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16},
    Pair{DType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
    Pair{DType::kUInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32},
    Pair{DType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},
    Pair{DType::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL},
};

}  // namespace

const OrtApi* api = nullptr;

void check(OrtStatus* status) {
  if (status == nullptr) return;
  const std::unique_ptr<OrtStatus, decltype(api->ReleaseStatus)> owner(status, api->ReleaseStatus);
  fail(Error::Kind::kValue, api->GetErrorMessage(status));
}

bool succeeded(OrtStatus* status) {
  if (status != nullptr) api->ReleaseStatus(status);
  return status == nullptr;
}

DType dtype_of(ONNXTensorElementDataType type) {
  const auto* found = std::ranges::find(kTypes, type, &Pair::second);
  return found == kTypes.end() ? DType::kNone : found->first;
}

ONNXTensorElementDataType element_type_of(DType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &Pair::first);
  return found == kTypes.end() ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED : found->second;
}

TensorType type_of(const OrtTensorTypeAndShapeInfo* info) {
  ONNXTensorElementDataType element{};
  std::size_t rank = 0;
  check(api->GetTensorElementType(info, &element));
  check(api->GetDimensionsCount(info, &rank));
  if (dtype_of(element) == DType::kNone) {
    fail(Error::Kind::kType, "must have a supported type, got ONNX type ",
         static_cast<int>(element));
  }
  if (rank > kMaxRank) fail(Error::Kind::kValue, "must have at most 8 axes, got ", rank);
  std::array<std::int64_t, kMaxRank> sizes{};
  check(api->GetDimensions(info, sizes.data(), rank));
  for (std::int64_t& size : sizes) size = std::max(size, kUnknown);
  return {dtype_of(element), Shape(std::span(sizes.data(), rank))};
}

ConstTensor view_of(const OrtValue* value) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api->GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)>
      owner(info, api->ReleaseTensorTypeAndShapeInfo);
  const TensorType type = type_of(info);
  const void* data = nullptr;
  check(api->GetTensorData(value, &data));
  return {data, type};
}

}  // namespace onepass::ort
