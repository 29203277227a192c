"""`torch.ops.onepass.*`: the registered operators, their gradients and their packed weights."""
