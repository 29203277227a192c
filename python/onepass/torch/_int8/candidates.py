"""Which modules can become int8 layers, and why the others cannot."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from onepass import _convolutions
from onepass.torch._int8 import convolutions, experts
from onepass.torch._int8.module import FLOATS
from onepass.torch._modules import probe
from onepass.torch._modules.mixin import Fused, UnfitError, stock_type
from onepass.torch._tracing import proofs
from onepass.torch._tracing.trace import Forward

_MOST_INPUTS = 1 << 17
"""Beyond this the int32 sums could overflow."""
_RECURRENT = {
    nn.LSTM: "int8_lstm",
    nn.GRU: "int8_gru",
    nn.LSTMCell: "int8_lstm_cell",
    nn.GRUCell: "int8_gru_cell",
}


def _plus_bias(module: Any, y: Tensor) -> Any:
    return y if module.bias is None else y + module.bias


_PRODUCTS: tuple[Forward, ...] = (
    lambda module, x: functional.linear(x, module.weight, module.bias),
    lambda module, x: _plus_bias(module, x @ module.weight.t()),
    lambda module, x: _plus_bias(module, functional.linear(x, module.weight)),
)
_TRANSPOSED_PRODUCTS: tuple[Forward, ...] = (
    lambda m, x: torch.addmm(m.bias, x.view(-1, x.shape[-1]), m.weight).view(*x.shape[:-1], m.nf),
    lambda module, x: _plus_bias(module, x @ module.weight),
)


def _check_is_a_product(module: Any, *, is_transposed: bool) -> None:
    """For a class with its own `forward`. A probe of a small copy shows its types."""
    small = probe.bare(module)
    shapes = {"weight": (4, 6) if is_transposed else (6, 4), "bias": (6,)}
    sizes = {"nx": 4, "nf": 6} if is_transposed else {"in_features": 4, "out_features": 6}
    with probe.probing() as random:
        given = module._parameters.items()
        parameters = {name: None if p is None else random(shapes[name]) for name, p in given}
        vars(small).update(sizes, _parameters=parameters)
        small = probe.shell(small, random)
        weight, bias = small.weight.t() if is_transposed else small.weight, small.bias
        try:
            for scale in (1e-4, 1.0, 300.0):
                x = random((2, 3, 4)) * scale
                found = small.forward(x.clone())
                torch.testing.assert_close(found, functional.linear(x, weight, bias))
            dtype = small.bfloat16().forward(x.bfloat16()).dtype
        except Exception as error:
            raise UnfitError("its own forward is not a plain product") from error
    if dtype != torch.bfloat16:
        raise UnfitError("its own forward changes the type")
    try:
        for shape in ((2, 3, 4), (1, 1, 4)):
            formulas = _TRANSPOSED_PRODUCTS if is_transposed else _PRODUCTS
            proofs.check_formula(small.float(), [shape], *formulas)
    except UnfitError as reason:
        raise UnfitError(f"its own forward is not a plain product: {reason}") from reason


def _check_weights(module: Any, is_recurrent: bool, prefix: str = "") -> None:
    if "forward" in vars(module):
        raise UnfitError("its forward was replaced")
    if nn.utils.parametrize.is_parametrized(module):
        raise UnfitError("its weights are parametrized")
    names = {name for name, value in module._parameters.items() if value is not None}
    if any(name.endswith(("_orig", "_g", "_v")) for name in names):
        raise UnfitError("its weight is computed by a hook, as pruning and weight_norm do")
    weight, bias = f"{prefix}weight", f"{prefix}bias"
    is_odd = not is_recurrent and not {weight} <= names <= {weight, bias}
    if is_odd or (module._modules and not prefix) or module._buffers:
        raise UnfitError("it holds more than its weights and biases")
    for parameter in module.parameters(recurse=False):
        if isinstance(parameter, nn.UninitializedParameter):
            raise UnfitError("its weights are not initialized yet")
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise UnfitError(f"its weights are of the class {type(parameter).__name__}, or sparse")
        if parameter.dtype not in FLOATS or parameter.device.type not in ("cpu", "meta"):
            raise UnfitError(f"its weights are {parameter.dtype} on {parameter.device}")
        if parameter.numel() == 0:
            raise UnfitError("it has no weights")
        if not parameter.is_meta and parameter.untyped_storage().nbytes() == 0:
            raise UnfitError("its weights are offloaded")


def _check_attention(module: nn.MultiheadAttention) -> None:
    if getattr(stock_type(module), "forward", None) is not nn.MultiheadAttention.forward:
        raise UnfitError("it is a subclass with its own forward")
    if not module._qkv_same_embed_dim:
        raise UnfitError("its Q, K and V weights have different widths")
    if module.bias_k is not None:
        raise UnfitError("it adds a key and a value of its own")
    _check_weights(module, False, "in_proj_")


def _check_has_no_matrix(module: nn.Module) -> None:
    """Routers and others multiply by parameters of their own, which the report should show."""
    if not type(module).__module__.startswith(("torch.", "onepass.")):
        for name, value in module.named_parameters(recurse=False):
            if type(value) is nn.Parameter and value.dim() > 1 and min(value.shape) > 1:
                raise UnfitError(f"its {name} is a parameter of its own, and no linear layer")


def _check_table(module: nn.Embedding) -> None:
    if module.max_norm is not None:
        raise UnfitError("its max_norm changes its rows as they are read")
    if module._buffers.keys() - module._non_persistent_buffers_set:
        raise UnfitError("it holds more than its table")
    bare = probe.bare(module)
    vars(bare)["_buffers"] = {}
    _check_weights(bare, False)
    if module._parameters.get("bias") is not None or module.weight.dim() != 2:
        raise UnfitError("it holds more than its table")
    if module.weight.shape[1] > _MOST_INPUTS:
        raise UnfitError(f"it has more than {_MOST_INPUTS:,} columns")


def _check_experts(module: Any) -> None:
    shapes = {name: p.shape for name, p in module.named_parameters()}
    if not experts.is_usual(module) or shapes.keys() != {*experts.NAMES}:
        raise UnfitError("its experts are not plain gated MLPs without biases")
    bare = probe.bare(module)
    vars(bare)["_modules"] = {}
    _check_weights(bare, True)
    *outer, hidden = shapes[experts.DOWN]
    if len(outer) != 2 or shapes[experts.UP] != (outer[0], 2 * hidden, outer[1]):
        raise UnfitError("its two tensors do not fit each other")
    if max(outer[1], hidden) > _MOST_INPUTS:
        raise UnfitError(f"it has more than {_MOST_INPUTS:,} inputs")
    experts.activation_of(module)


def _check_convolution(module: Any) -> None:
    stock: Any = stock_type(module)
    base = nn.Conv1d if isinstance(module, nn.Conv1d) else nn.Conv2d
    if (stock.forward, stock._conv_forward) != (base.forward, base._conv_forward):
        raise UnfitError("it is a subclass with its own forward")
    _check_weights(module, False)
    if module.padding_mode != "zeros":
        raise UnfitError(f"its padding_mode is {module.padding_mode!r}")
    shape = module.weight.shape
    if len(shape) != len(module.kernel_size) + 2:
        raise UnfitError("its weight does not have the shape that it declares")
    if shape[1:].numel() > _MOST_INPUTS:
        raise UnfitError(f"it has more than {_MOST_INPUTS:,} inputs")
    if reason := _convolutions.obstacle(shape, convolutions.geometry_of(module), module.groups):
        raise UnfitError(reason)


def kind_of(module: Any) -> str | None:
    """The int8 mixin for a module, if any. Raises UnfitError if it must stay in float."""
    weight: Any = module._parameters.get("weight") if isinstance(module._parameters, dict) else None
    is_conv1d = type(weight) is nn.Parameter and weight.shape[1:] == (getattr(module, "nf", None),)
    recurrent = next((kind for base, kind in _RECURRENT.items() if isinstance(module, base)), None)
    if isinstance(module, nn.MultiheadAttention):
        _check_attention(module)
        return "int8_multihead_attention"
    if isinstance(module, nn.Embedding):
        _check_table(module)
        return "int8_table"
    if isinstance(module, convolutions.KINDS):
        _check_convolution(module)
        return "int8_convolution"
    if isinstance(module, nn.modules.conv._ConvNd):
        raise UnfitError("there is no kernel for a transposed convolution, or one over volumes")
    if experts.has_interface(module):
        _check_experts(module)
        return "int8_experts"
    if isinstance(module, nn.RNN | nn.RNNCell):
        raise UnfitError("there is no kernel for a plain RNN")
    if getattr(module, "original_name", None) in ("Linear", "LSTM", "GRU"):
        raise UnfitError("it is TorchScript, whose code is fixed")
    if not (recurrent or is_conv1d or isinstance(module, nn.Linear)):
        _check_has_no_matrix(module)
        return None
    _check_weights(module, recurrent is not None)
    stock: Any = stock_type(module)
    if isinstance(module, Fused) and type(module).__name__ != stock.__name__:
        raise UnfitError("it is a subclass of a onepass module")
    if recurrent:
        if not stock.forward.__module__.startswith("torch.nn."):
            raise UnfitError("it is a subclass with its own forward")
    elif stock.forward is not nn.Linear.forward:
        _check_is_a_product(module, is_transposed=is_conv1d)
    matrices = [p for p in module.parameters() if p.dim() == 2]
    if any(matrix.shape[0 if is_conv1d else 1] > _MOST_INPUTS for matrix in matrices):
        raise UnfitError(f"it has more than {_MOST_INPUTS:,} inputs")
    if (
        not recurrent
        and not is_conv1d
        and weight.shape != (module.out_features, module.in_features)
    ):
        raise UnfitError("its weight does not have the shape that it declares")
    return recurrent or ("int8_conv1d" if is_conv1d else "int8_linear")
