#pragma once

#include "bindings/onnxruntime/api.h"
#include "bindings/onnxruntime/schema.h"

namespace onepass::ort {

/// Sets the type and shape of each output whose rank can be told.
void infer_outputs(const Schema& schema, OrtShapeInferContext* context);

}  // namespace onepass::ort
