"""Skips a batch's padding wherever the operations that follow prove that nothing reads it.

A layer returns a `Lazy` tensor, which holds its real tokens and a recipe for the others. Any
operation that might read those computes them first. When the outermost `Scope` ends, each lazy
tensor that is still alive becomes a plain one. Those that died unread were never needed.
"""

from onepass.torch._padding.layers import OPTION, map_rows, run_layer
from onepass.torch._padding.lazy import Lazy, computed, with_guard
from onepass.torch._padding.packing import Packing
from onepass.torch._padding.pending import Pending
from onepass.torch._padding.scope import THREAD, Scope, run_in_scope

__all__ = [
    "OPTION",
    "THREAD",
    "Lazy",
    "Packing",
    "Pending",
    "Scope",
    "computed",
    "map_rows",
    "run_in_scope",
    "run_layer",
    "with_guard",
]
