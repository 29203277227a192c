"""`onepass.onnx.quantize`: linear and recurrent layers in int8."""
