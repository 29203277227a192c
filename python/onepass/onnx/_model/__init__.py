"""Reading, understanding and editing an ONNX model. Nothing here knows our operators."""
