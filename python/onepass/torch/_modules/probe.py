"""Compares a module's own code with a mixin's, on a copy with random weights and no hooks.

Nothing here touches what the process shares: its random numbers, default type or warnings.
"""

import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from onepass import _core
from onepass.torch._modules.mixin import IN_PROBE, UnfitError, stock_type

Random = Callable[[Sequence[int]], Tensor]
"""Gives normal float32 numbers of a shape, on the CPU."""
Stubs = Mapping[str, Callable[..., nn.Module]]
"""Makes small stand-ins for children. Each takes `device`."""

_SCALES = (1e-4, 1.0, 300.0)
"""Small inputs show where epsilon goes, and large ones show a clamp."""
_MOST_ELEMENTS = 1 << 23


@contextlib.contextmanager
def probing() -> Iterator[Random]:
    """Sets aside this thread's modes, and gives random tensors from a generator of its own."""
    _core.active_instruction_set()  # A mistake in the environment is the caller's, and no module's.
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        generator = torch.Generator().manual_seed(0)

        def random(shape: Sequence[int]) -> Tensor:
            if math.prod(shape) > _MOST_ELEMENTS:
                raise UnfitError(f"its probe would need a tensor of shape {list(shape)}")
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        yield random


@contextlib.contextmanager
def running_a_kernel() -> Iterator[None]:
    """Raises UnfitError unless this thread runs a kernel inside it."""
    before = _core.calls_so_far()
    yield
    if _core.calls_so_far() == before:
        raise UnfitError("no kernel ran in its probe")


def bare(module: Any, kind: type | None = None) -> Any:
    """A module with the same attributes, of the same class or of `kind`."""
    copy: Any = object.__new__(kind or type(module))
    vars(copy).update(vars(module))
    return copy


def without_cycles(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each module of a model, or a copy that lacks the children that are its own ancestors."""
    copies: dict[nn.Module, nn.Module] = {}
    ancestors: set[nn.Module] = set()

    def visit(module: Any) -> Any:
        if module is not None and module not in copies:
            ancestors.add(module)
            given = dict(module._modules.items())
            children = {name: visit(c) for name, c in given.items() if c not in ancestors}
            ancestors.remove(module)
            copies[module] = module if children == given else bare(module)
            if children != given:
                vars(copies[module])["_modules"] = children
        return copies.get(module)

    visit(model)
    return copies


def _unhooked(module: Any, kind: type) -> Any:
    """A copy whose calls go straight to its class's `forward`, past the global hooks too."""
    copy = bare(module, kind)
    own = vars(copy)
    own.update({n: OrderedDict() for n, v in own.items() if "hooks" in n and isinstance(v, dict)})
    own.pop("forward", None)
    own.update({IN_PROBE: True, "training": False, "_compiled_call_impl": copy.forward})
    return copy


def shell(module: Any, random: Random, stubs: Stubs | None = None) -> Any:
    """A copy of the stock module in eval mode, which shares nothing that a call could change.

    Its weights are random, in float32 on the CPU, whatever the model's own type and device.
    """

    def like(weight: Tensor) -> Tensor:
        return random(weight.shape) / math.sqrt(max(1, weight.shape[1:].numel()))

    copy = _unhooked(module, stock_type(module))
    vars(copy).update(
        _buffers={name: b if b is None else b.clone() for name, b in module._buffers.items()},
        _parameters={
            name: None if value is None else nn.Parameter(like(value), False)
            for name, value in module._parameters.items()
        },
        _modules={
            name: child
            if child is None
            # On the meta device, a constructor draws no random numbers.
            else shell(stubs[name](device="meta") if stubs and name in stubs else child, random)
            for name, child in module._modules.items()
        },
    )
    return copy


def _form(tensor: Tensor) -> tuple[Any, ...]:
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    return tensor.shape, tensor.dtype, strides


def _results(stock: Any, fused: Any, arguments: Sequence[Tensor]) -> list[tuple[Any, Any]]:
    """Pairs of results that have the same place, shape, type and strides."""
    try:
        expected, structure = pytree.tree_flatten(stock.forward(*map(torch.clone, arguments)))
        with running_a_kernel():
            found, other = pytree.tree_flatten(fused.forward(*map(torch.clone, arguments)))
        pairs = list(zip(expected, found, strict=False))
        alike = structure == other and all(_form(a) == _form(b) for a, b in pairs)
    except (UnfitError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UnfitError(f"the probe failed with {cause}") from error
    if not alike:
        raise UnfitError("its results differ from the kernel's in their form or type")
    return pairs


def compare(
    stock: Any, fused: Any, calls: Sequence[Sequence[Any]], random: Random, *, int8: bool
) -> None:
    """Raises UnfitError unless the two, which share their weights, agree and a kernel runs."""
    is_recurrent = hasattr(type(fused), "cell")
    # Real weights in int8 differ by their rounding. Anything else nearly agrees.
    tolerance = 0.25 if int8 else 1e-4
    for scale, shapes in itertools.product((1.0,) if is_recurrent else _SCALES, calls):
        arguments = [(random(shape) + 0.5) * scale for shape in shapes]
        for a, b in _results(stock, fused, arguments):
            if not (a - b).norm() <= tolerance * a.norm():
                raise UnfitError("its results differ from the kernel's")
    if not is_recurrent:
        if type(fused).kind == "custom_rms_norm":
            arguments = [arguments[0].transpose(1, 2)]  # Attention's heads come so.
        _results(stock.bfloat16(), fused, [argument.bfloat16() for argument in arguments])
