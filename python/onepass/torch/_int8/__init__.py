"""`onepass.torch.quantize`: int8 layers, and the blocks that run them together."""
