"""Which mixin might fit a module, judged by what it holds. Its operations then decide."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from onepass.torch._modules.mixin import UnfitError, stock_type
from onepass.torch._modules.probe import Stubs, bare, probing, shell
from onepass.torch._stored import mixin_named
from onepass.torch._tracing import proofs
from onepass.torch._tracing.trace import Forward

Shape = tuple[int, ...]
_IMAGES = ("conv_group_norm", "conv_activation", "resnet_block")
"""The kinds whose rows have channels and positions."""


class Recipe(NamedTuple):
    kind: str
    settings: Any
    """The module's `_onepass`."""
    calls: Sequence[Sequence[Shape]]
    """The shapes of the arguments to probe with."""
    stubs: Stubs | None = None
    """Small stand-ins for children."""
    stand_in: nn.Module | None = None
    """What to probe in place of the module, which may be large."""
    has_kernel: bool = True
    """Whether one runs with the stubs, so that random numbers can test it before the proof."""


def _shrunk(module: Any, small: nn.Module) -> Any:
    """A module of this one's class, with the sizes and weights of one of PyTorch's own."""
    copy = bare(module)
    for name in small._parameters:
        vars(copy).pop(name, None)  # Pruning leaves a plain tensor in a parameter's place.
    vars(copy).update(vars(small))
    return copy


def _stock_norm(module: Any) -> Recipe | None:
    shape: Shape
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        is_layer = isinstance(module, nn.LayerNorm)
        make: Any
        kind, make = ("layer_norm", nn.LayerNorm) if is_layer else ("rms_norm", nn.RMSNorm)
        small: Any = make(8, module.eps, module.elementwise_affine, device="meta")
        shape = (2, 8)
    elif isinstance(module, nn.GroupNorm):
        kind, small, shape = "group_norm", _small_groups(module)(device="meta"), (2, 8, 3, 5)
    elif isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
        if module.track_running_stats:
            raise UnfitError("it keeps running statistics")
        kind = "instance_norm"
        small = nn.InstanceNorm1d(8, module.eps, affine=module.affine, device="meta")
        shape = (2, 8, 7, 2, 2)[: module._get_no_batch_dim() + 1]
    else:
        return None
    return Recipe(kind, None, [[shape]], stand_in=_shrunk(module, small))


def _recurrent(module: Any) -> Recipe | None:
    # It is deprecated, so a later PyTorch may lack it.
    dynamic = sys.modules.get("torch.ao.nn.quantized.dynamic")
    for name, kind in (
        ("LSTM", "lstm"), ("GRU", "gru"), ("LSTMCell", "lstm_cell"), ("GRUCell", "gru_cell"),
    ):  # fmt: skip
        converted = isinstance(module, getattr(dynamic, name, ()))
        if (
            converted
            and getattr(module, "dtype", getattr(module, "weight_dtype", None)) != torch.qint8
        ):
            raise UnfitError("it is quantized to another type than int8")
        leading = (2, 3)[kind.endswith("cell") :]
        if converted:
            return Recipe(f"converted_{kind}", None, [[(*leading, module.input_size)]])
        if isinstance(module, getattr(nn, name)):
            names = ("bias", "batch_first", "bidirectional")
            options = {n: bool(getattr(module, n)) for n in names if hasattr(module, n)}
            small = getattr(nn, name)(4, 6, **options, device="meta")
            return Recipe(kind, None, [[(*leading, 4)]], stand_in=_shrunk(module, small))
    return None


def _custom_rms_norms(module: Any) -> Iterator[Recipe]:
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 1 or module._modules or module._buffers:
        return
    if isinstance(weight, nn.UninitializedParameter):
        return
    width = len(weight)
    calls: list[list[Shape]] = [[(3, width)], [(2, 3, width)], [(2, 2, 3, width)]]
    for name in ("variance_epsilon", "eps", "epsilon"):
        if isinstance(getattr(module, name, None), float):
            for rest in ((0.0, True), (1.0, True), (0.0,), (1.0,)):
                yield Recipe("custom_rms_norm", (name, *rest), calls)


def _activation(child: nn.Module) -> str:
    with probing() as random:
        try:
            return proofs.activation_of(shell(child, random))
        except UnfitError as reason:
            kind = type(child).__name__
            raise UnfitError(f"no kernel has its activation, {kind}: {reason}") from reason


def _gelu(module: Any, x: torch.Tensor) -> Any:
    return module.gelu(x)


@functools.cache
def _formula(kind: str) -> Forward:
    """A mixin's own code, which is plain PyTorch on tensors that the kernels cannot take."""
    return lambda module, *tensors: mixin_named(kind)._fused(module, module._modules, *tensors)


def prove(recipe: Recipe, stock: nn.Module) -> None:
    """Raises UnfitError unless a shell's operations are the mixin's. PyTorch's own are known."""
    if recipe.settings is None:
        return
    usual = recipe.calls[len(recipe.calls) // 2]
    # A trace takes sizes of 1 for constants, and others for sizes that are never 1.
    kept = slice(1, None) if recipe.kind in _IMAGES else slice(-1, None)
    single = [(1,) * (len(shape) - len(shape[kept])) + shape[kept] for shape in usual]
    for shapes in (usual, single):
        if recipe.kind == "custom_rms_norm":
            name, offset, *_ = recipe.settings
            proofs.check_rms_norm(stock, shapes, getattr(stock, name), offset)
        else:
            proofs.check_formula(stock, shapes, _formula(recipe.kind))
    if recipe.kind == "geglu" and proofs.activation_of(stock, _gelu) != "gelu":
        raise UnfitError("its gelu is another activation")


def _block(
    module: Any,
    kind: str,
    calls: Sequence[Sequence[Shape]],
    stubs: Stubs,
    activation: str | None = None,
    **replaced: type,
) -> Recipe:
    """`activation` and `replaced` name the children whose work the kernel does."""
    for name, child in module._modules.items():
        if name in replaced and stock_type(child) is not replaced[name]:
            raise UnfitError(f"its {name} is a {type(child).__name__}")
        if child is not None and name not in stubs and any(True for _ in child.parameters()):
            raise UnfitError(f"its {name} has weights, and no part in the fusion")
    idle = {
        n: stock_type(c) for n, c in module._modules.items() if c is not None and n not in stubs
    }
    name = _activation(module._modules[activation]) if activation else None
    if name == "sigmoid" and nn.GroupNorm in replaced.values():
        raise UnfitError("no kernel has a sigmoid after GroupNorm")
    return Recipe(kind, (name, idle | replaced), calls, stubs)


def _small_groups(norm: Any) -> Callable[..., nn.Module]:
    return partial(nn.GroupNorm, 2, 8, norm.eps, norm.affine)


def _resnet(module: Any) -> Recipe:
    if any(getattr(module, name, None) is not None for name in ("upsample", "downsample")):
        raise UnfitError("it resamples")
    conv = partial(nn.Conv2d, 8, 8, 3, padding=1)
    stubs = {name: conv for name in ("conv1", "conv2", "conv_shortcut") if name in module._modules}
    stubs_of_norms = {name: _small_groups(getattr(module, name)) for name in ("norm1", "norm2")}
    width = 16 if getattr(module, "time_embedding_norm", None) == "scale_shift" else 8
    is_timed = module._modules.get("time_emb_proj") is not None
    timing = {"time_emb_proj": partial(nn.Linear, 4, width)} if is_timed else {}
    calls = [[(2, 8, 3, 5), (2, 4) if is_timed else (2, width, 1, 1)]]
    everything = stubs | stubs_of_norms | timing
    norms = {"norm1": nn.GroupNorm, "norm2": nn.GroupNorm}
    return _block(module, "resnet_block", calls, everything, "nonlinearity", **norms)


def activated_convolution(module: nn.Module) -> tuple[str, str] | None:
    """The names of its two children, if one is an int8 convolution and the other has no weights."""
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return None  # Their slices are new objects of their own class.
    children = {name: child for name, child in module._modules.items() if child is not None}
    ours = [name for name, c in children.items() if getattr(c, "kind", None) == "int8_convolution"]
    bare = [name for name, child in children.items() if not [*child.parameters()]]
    return (ours[0], bare[0]) if (len(children), len(ours), len(bare)) == (2, 1, 1) else None


def _conv_activation(module: Any, name: str, activation: str) -> Recipe:
    """Its stub has the real sizes, on which the module's code may well depend."""
    conv = module._modules[name]
    sizes = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
    make = nn.Conv1d if isinstance(conv, nn.Conv1d) else nn.Conv2d
    stub = partial(make, *sizes, conv.dilation, bias=conv.bias is not None)
    axes = zip(conv.kernel_size, conv.dilation, conv.stride, (3, 5), strict=False)
    shape = 2, conv.in_channels, *(k * d + extra * s for k, d, s, extra in axes)
    recipe = _block(module, "conv_activation", [[shape]], {name: stub}, activation)
    return recipe._replace(has_kernel=False)


def _known_block(module: Any) -> Recipe | None:
    def holds(*names: str) -> bool:
        return all(module._modules.get(name) is not None for name in names)

    rows = [[(2, 3, 8)]]
    up, down = partial(nn.Linear, 8, 16), partial(nn.Linear, 16, 8)
    if holds("gate_proj", "up_proj", "down_proj", "act_fn"):
        stubs = {"gate_proj": up, "up_proj": up, "down_proj": down}
        return _block(module, "gated_mlp", rows, stubs, "act_fn")
    if holds("gate_up_proj", "down_proj", "activation_fn"):
        stubs = {"gate_up_proj": partial(nn.Linear, 8, 32), "down_proj": down}
        return _block(module, "joined_gated_mlp", rows, stubs, "activation_fn")
    if holds("wi_0", "wi_1", "wo", "act"):
        return _block(module, "t5_gated_mlp", rows, {"wi_0": up, "wi_1": up, "wo": down}, "act")
    if holds("proj") and callable(getattr(type(module), "gelu", None)):
        return _block(module, "geglu", rows, {"proj": up})
    if holds("dense", "dropout", "LayerNorm") and len(module._modules) == 3:
        norm = partial(nn.LayerNorm, 16, getattr(module.LayerNorm, "eps", 0.0))
        parts: Stubs = {"dense": up, "LayerNorm": norm}
        calls = [[(2, 3, 8), (2, 3, 16)]]
        return _block(module, "residual_layer_norm", calls, parts, LayerNorm=nn.LayerNorm)
    if holds("conv", "layer_norm", "activation") and isinstance(module.layer_norm, nn.GroupNorm):
        first: Stubs = {
            "conv": partial(nn.Conv1d, 2, 8, 3),
            "layer_norm": _small_groups(module.layer_norm),
        }
        kind = "conv_group_norm"
        return _block(module, kind, [[(2, 2, 11)]], first, "activation", layer_norm=nn.GroupNorm)
    if names := activated_convolution(module):
        return _conv_activation(module, *names)
    is_resnet = holds("norm1", "conv1", "norm2", "conv2", "nonlinearity")
    return _resnet(module) if is_resnet and isinstance(module.norm1, nn.GroupNorm) else None


def recipes(module: nn.Module) -> list[Recipe]:
    """Raises UnfitError for a module that is nearly one to fuse."""
    if recipe := _stock_norm(module) or _recurrent(module) or _known_block(module):
        return [recipe]
    return list(_custom_rms_norms(module))
