"""Makes blocks of the modules whose int8 layers run together with what lies between them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from onepass._report import Entry, Report
from onepass.torch._blocks.mixins import Traced, need_gradients
from onepass.torch._blocks.runner import Runner, State
from onepass.torch._blocks.selection import find_blocks, mark
from onepass.torch._int8.module import Int8
from onepass.torch._int8.operators import without_gradient
from onepass.torch._modules import scopes


class Block(Traced):
    kind = "int8_block"
    does = "its int8 layers together"

    @staticmethod
    def _with_gradients(
        runner: Runner,
        block: nn.Module,
        state: State,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[Any] | None:
        values = *args, *kwargs.values()
        # A float layer that is being trained may well get its gradient, if no input needs one.
        if need_gradients(state.matrices) and not need_gradients(values):
            return None
        run = partial(runner.run, block, state, args, kwargs)
        return without_gradient(run, (*values, *state.floats, *state.others))  # type: ignore[no-any-return]


def _holds_int8(module: nn.Module) -> bool:
    return any(isinstance(member, Int8) for member in module.modules())


def make_blocks(model: nn.Module, report: Report, skip_padding: bool | None) -> None:
    for module in filter(_holds_int8, model.modules()):
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # Only its path for float weights takes those.
    found = find_blocks(model, _holds_int8)
    for block in found:
        mark(block, Block.kind)
    names = {name for name, module in model.named_modules() if isinstance(module, Int8 | Block)}
    report.fused = [entry for entry in report.fused if entry.name not in names]
    report.skipped = [entry for entry in report.skipped if entry.name not in names]
    for name, module, _, summary, reason, *_ in found:
        (report.fused if summary else report.skipped).append(
            Entry(name, type(module).__name__, summary or reason)
        )
    # Attention that runs by itself, as beside experts, needs a scope for its int8 cache too.
    if parts := {block.module for block in found if block.has_cache and not block.is_layer}:
        scopes.make_scopes(model, parts, report, skip={block.module for block in found})
    scopes.allow_skipping(
        model, {block.module for block in found if block.is_layer}, skip_padding, report
    )
