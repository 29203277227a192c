"""Finds the modules of a model that can run as programs, and says what stops the others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from onepass import _steps
from onepass.torch._blocks.binding import Bound
from onepass.torch._blocks.runner import PINNED, VARYING, Runner
from onepass.torch._blocks.usual_calls import is_linear, rotary_widths, usual_calls
from onepass.torch._modules.mixin import Fused, stock_type
from onepass.torch._modules.probe import bare
from onepass.torch._modules.scopes import Scope
from onepass.torch._modules.swap import has_foreign_forward, set_class
from onepass.torch._stored import fused_class, has_our_class
from onepass.torch._tracing.trace import FAILED, attributes

_MOST_LINEARS = 16
_FEWEST_IN_A_LAYER = 4
_LISTS = (nn.ModuleList, nn.Sequential)
_PARTS = {_steps.Norm: "norms", _steps.Mlp: "an MLP", _steps.Linear: "products"}


class Found(NamedTuple):
    name: str
    module: nn.Module
    varying: tuple[str, ...]
    summary: str
    """What runs as a program, or nothing."""
    reason: str
    """Why its own code runs instead."""
    is_layer: bool
    """Whether it attends, and is no part of a larger layer. It may then skip padding."""
    has_cache: bool = False


def _linears(module: nn.Module) -> int:
    """A MultiheadAttention stands for three."""
    return sum(
        3 if isinstance(m, nn.MultiheadAttention) else is_linear(m) for m in module.modules()
    )


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of like layers, which share their traces if each has its own."""
    members = list(module.children()) if isinstance(module, _LISTS) else []
    is_alike = len({stock_type(member) for member in members}) == 1
    return is_alike and _linears(members[0]) > 1


def _is_candidate(module: nn.Module) -> bool:
    stock = stock_type(module)
    if getattr(stock, "forward", None) is nn.Module.forward or hasattr(stock, "save_pretrained"):
        return False
    if has_foreign_forward(module) or (isinstance(module, Fused) and not has_our_class(module)):
        return False
    if isinstance(module, Scope) or is_linear(module) or not 0 < _linears(module) <= _MOST_LINEARS:
        return False
    if any(isinstance(child, nn.Embedding) for child in module.children()) and _linears(module) < 3:
        return False
    is_recurrent = any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in module.modules())
    return not (is_recurrent or any(map(_is_stack, module.modules())))


def _varying(modules: Sequence[nn.Module]) -> dict[nn.Module, tuple[str, ...]]:
    """For each, the integers that differ among those with its class and its weights' shapes."""
    groups: dict[object, list[nn.Module]] = {}
    for module in modules:
        groups.setdefault((stock_type(module), *(p.shape for p in module.parameters())), []).append(
            module
        )
    found: dict[nn.Module, tuple[str, ...]] = {}
    for group in groups.values():
        values: dict[tuple[int, str], set[int]] = {}
        for module in group:
            for place, member in enumerate(module.modules()):
                for name, value in attributes(member).items():
                    if type(value) is int:
                        values.setdefault((place, name), set()).add(value)
        names = tuple(sorted({name for (_, name), each in values.items() if len(each) > 1}))
        found |= dict.fromkeys(group, names)
    return found


def _in_eval(module: nn.Module, varying: tuple[str, ...]) -> nn.Module:
    """A copy with the same weights."""
    copies = {member: bare(member) for member in module.modules()}
    for member, copy in copies.items():
        children = {name: copies.get(child) for name, child in member._modules.items()}  # type: ignore[arg-type]
        vars(copy).update(training=False, _modules=children)
    vars(copies[module])[VARYING] = varying
    return copies[module]  # type: ignore[no-any-return]


def _usual(module: nn.Module, runner: Runner, widths: list[int]) -> Bound | None:
    """The first of its usual calls that it accepts, or else the first of all."""
    first, state = None, runner.state(module)
    for args, kwargs in usual_calls(module, widths):
        bound = runner.bound(module, state, args, kwargs, is_made_up=True)
        if bound is not None and not bound.reason.startswith(FAILED):
            return bound
        first = first or bound
    return first


def _summary(bound: Bound) -> str:
    compiled = bound.compiled
    kinds = {type(step) for segment in compiled.segments for step in segment.steps}
    if _steps.Attention in kinds:
        summary = "a transformer layer" if _steps.Mlp in kinds else "attention and its products"
    else:
        summary = " and ".join(words for kind, words in _PARTS.items() if kind in kinds)
    calls = "in one native call" + (", or two around a float cache" if compiled.updates else "")
    summary += f", {calls if bound.is_native else 'operator by operator'}"
    return summary + (f", where {' and '.join(compiled.branches)}" if compiled.branches else "")


def find_blocks(model: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> list[Found]:
    """The outermost modules that run as programs, and the layers around them that do not."""
    candidates = {m: name for name, m in model.named_modules() if is_wanted(m) and _is_candidate(m)}
    varying, widths = _varying([*candidates]), rotary_widths(model)
    found: list[Found] = []
    covered: set[nn.Module] = set()
    parts: set[nn.Module] = set()
    runners = []  # They keep their traces alive for the modules that follow.
    for module, name in candidates.items():
        if module in covered:
            continue
        runners.append(Runner())
        bound = _usual(_in_eval(module, varying[module]), runners[-1], widths)
        if bound is not None and not bound.reason:
            covered.update(module.modules())
            steps = (step for segment in bound.compiled.segments for step in segment.steps)
            attends = any(isinstance(step, _steps.Attention) for step in steps)
            found.append(
                Found(
                    name,
                    module,
                    varying[module],
                    _summary(bound),
                    "",
                    attends and module not in parts,
                    bool(bound.compiled.updates),
                )
            )
        elif _linears(module) >= _FEWEST_IN_A_LAYER:
            reason = "its guards do not hold" if bound is None else bound.reason
            reason = f"it runs its own code, since {reason}"
            # Around one whole layer, it is a model rather than a layer.
            is_layer = all(_linears(m) <= _FEWEST_IN_A_LAYER + 1 for m in module.children())
            if bound is not None and bound.reason.startswith(FAILED):
                reason = f"its first call will decide, since on made-up arguments {bound.reason}"
            # Made-up arguments of the wrong form may also fix a size.
            is_open = bound is not None and bound.reason.startswith((FAILED, PINNED))
            may_run = is_open and is_layer and module not in parts
            found.append(Found(name, module, varying[module], "", reason, may_run))
            parts.update(module.modules() if is_layer else ())
    return found


def mark(block: Found, kind: str) -> None:
    """Puts the mixin of this kind before a module's class."""
    kept = {name: value for name, value in vars(block.module).items() if name != "_onepass"}
    stock: Any = stock_type(block.module)
    set_class(block.module, fused_class(kind, stock), kept | {VARYING: block.varying})
