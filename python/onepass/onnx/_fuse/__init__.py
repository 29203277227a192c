"""`onepass.onnx.fuse`: what is rewritten, and as which nodes."""
