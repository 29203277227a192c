#pragma once

// ONNX Runtime's C API in the library's terms. Its errors are thrown as Error.

#include <onnxruntime_c_api.h>

#include <cstdint>
#include <exception>

#include "onepass/tensor.h"

namespace onepass::ort {

/// The oldest release that the library runs in, whichever headers built it.
inline constexpr std::uint32_t kApiVersion = 23;

/// Set once, when the library is registered.
extern const OrtApi* api;

void check(OrtStatus* status);
/// Releases the status.
bool succeeded(OrtStatus* status);

/// Runs `body`, and turns an exception into a status.
template <class Body>
OrtStatus* guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }
}

/// kNone for a type that no operator takes.
DType dtype_of(ONNXTensorElementDataType type);
ONNXTensorElementDataType element_type_of(DType dtype);

TensorType type_of(const OrtTensorTypeAndShapeInfo* info);
ConstTensor view_of(const OrtValue* value);

}  // namespace onepass::ort
