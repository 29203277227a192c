"""Gives PyTorch the host model as its "npu" device, in the place of torch_npu."""

import types

import torch

import onepass.torch  # noqa: F401  # It defines the operators' schemas.


def load(library):
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", types.ModuleType("npu"))
    torch.utils.generate_methods_for_privateuse1_backend()
    torch.ops.load_library(library)
