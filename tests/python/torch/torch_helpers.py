import contextlib
import warnings
from unittest import mock

import torch

from onepass import _core

KERNELS = (
    "layer_norm",
    "rms_norm",
    "add_layer_norm",
    "group_norm",
    "gated_activation",
    "lstm",
    "gru",
    "add_rms_norm_dynamic_quant",
    "add_layer_norm_dynamic_quant",
    "quantized_linear",
    "quantized_linear_group",
    "quantized_mlp",
    "quantized_convolution",
    "dequantized_weight",
    "attention",
    "norm_backward",
    "gate_backward",
    "group_norm_backward",
    "recurrent_backward",
    "run_program",
    "run_programs",
    "look_up",
    "experts",
)


@contextlib.contextmanager
def kernel_calls():
    """Collects the names of the kernels that run."""
    calls = []

    def noting(name, function):
        def call(*arguments):
            result = function(*arguments)
            calls.append(name)
            return result

        return call

    with mock.patch.multiple(
        _core, **{name: noting(name, getattr(_core, name)) for name in KERNELS}
    ):
        yield calls


def quantized(module):
    """As torch.ao makes it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = torch.nn.Sequential(module)
        return torch.ao.quantization.quantize_dynamic(model, {type(module)})[0]


def randomized(module):
    """In eval mode, and with no weight left at 0 or 1."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module.eval()


def assert_results(cases):
    """A spawned process imports this file quickly."""
    with torch.no_grad():
        for call, arguments, expected in cases:
            torch.testing.assert_close(call(*arguments), expected, rtol=0, atol=0)
