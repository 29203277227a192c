"""Whether anything inside a block would notice that its own code did not run."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from onepass.torch._modules.swap import has_foreign_forward


class Hooks:
    """Transformers leaves hooks behind that act only while a call asks for their output."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self._foreign = any(
            member._forward_pre_hooks
            or member._compiled_call_impl is not None
            or has_foreign_forward(member)
            for member in members
        )
        self._keys: set[tuple[Any, str]] = set()
        for hook in (hook for member in members for hook in member._forward_hooks.values()):
            is_theirs = inspect.isfunction(hook) and hook.__module__.startswith("transformers.")
            names = inspect.getclosurevars(hook) if is_theirs else None
            if names and "key" in names.nonlocals and "_active_collector" in names.globals:
                self._keys.add((names.globals["_active_collector"], names.nonlocals["key"]))
            else:
                self._foreign = True

    def act(self) -> bool:
        for collector, key in self._keys:
            if key in (collector.get() or ()):
                return True
        return self._foreign
