"""`onepass demo`: one model in int8, and the five operators, beside ONNX Runtime."""
