"""`onepass.torch.fuse`: which module gets which mixin."""
