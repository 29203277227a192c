"""The mixins of the modules that run as programs. A trace is never stored."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from onepass.torch._blocks.runner import RUNNER, Runner, State, is_ordinary
from onepass.torch._modules.mixin import Fused, is_fused, stock_forward


def need_gradients(values: Sequence[object]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


class Traced(Fused):
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if not is_compiling() and is_fused(self) and is_ordinary(x):
            runner = self.__dict__.get(RUNNER) or self.__dict__.setdefault(RUNNER, Runner())
            state = runner.state(self)
            if not state.hooks.act():
                run = self._with_gradients if torch.is_grad_enabled() else Runner.run
                if (found := run(runner, self, state, args, kwargs)) is not None:
                    return found[0]
        return stock_forward(self)(*args, **kwargs)

    @staticmethod
    def _with_gradients(
        runner: Runner,
        block: nn.Module,
        state: State,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[Any] | None:
        """As `Runner.run`, while gradients are on. A program has none."""
        is_needed = need_gradients((*args, *kwargs.values(), *state.floats))
        return None if is_needed else runner.run(block, state, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != RUNNER}


class SkipsPadding(Traced):
    """A transformer layer in float. It runs its own code whenever a gradient is needed."""

    kind = "transformer_layer"
    does = "attention, on the real tokens alone"
