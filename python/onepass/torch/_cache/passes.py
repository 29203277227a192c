"""A thread's outermost forward pass, after which each cache has all of its tokens or none."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from onepass.torch._cache.queue import Queue

_Result = TypeVar("_Result")
MARK = "_onepass_int8"
"""The attribute of a `DynamicCache` whose layers may become int8. Pickles hold it."""


class Written(Protocol):
    def keep(self) -> None: ...
    def take_back(self) -> None: ...


class Pass:
    def __init__(self) -> None:
        self.written: list[Written] = []
        self.queue: Queue | None = None

    def run_queue(self) -> None:
        queue, self.queue = self.queue, None
        if queue is not None:
            queue.run()


class _Thread(threading.local):
    given: Sequence[object] | None = None
    """The arguments of the outermost call into a model, which may be `generate`."""
    current: Pass | None = None


THREAD = _Thread()


def _run_pass(call: Callable[[], _Result]) -> _Result:
    current = THREAD.current = Pass()
    is_complete = False
    try:
        try:
            result = call()
        finally:
            THREAD.current = None
            current.run_queue()
        is_complete = True
        return result
    finally:
        for layer in current.written:
            layer.keep() if is_complete else layer.take_back()


def run_in_pass(method: str, given: Sequence[object], call: Callable[[], _Result]) -> _Result:
    """For a call of a model's method with these arguments."""
    outer = THREAD.given
    THREAD.given = given if outer is None else outer
    try:
        return _run_pass(call) if method == "forward" and THREAD.current is None else call()
    finally:
        THREAD.given = outer


def parts_of(cache: object) -> list[object]:
    return [getattr(cache, f"{kind}_attention_cache", cache) for kind in ("self", "cross")]


def is_models_own(cache: object) -> bool:
    """Whether the running model has made this cache, and not its caller."""
    given = THREAD.given
    return given is not None and not any(
        part is cache for each in given if not isinstance(each, Tensor) for part in parts_of(each)
    )
