"""A thread's outermost call into a model, beyond which no tensor stays lazy."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor, nn

from onepass.torch._padding.packing import Packing
from onepass.torch._padding.recipes import Snapshot

_Result = TypeVar("_Result")
_History = dict[tuple[str, int], bool]
"""For a method and the first layer of a stack: whether the last padded batch was read."""

_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


class Unsettled(Protocol):
    def _final_value(self) -> Tensor: ...
    def _become(self, value: Tensor) -> None: ...


class Scope:
    def __init__(self, module: nn.Module, method: str) -> None:
        self.module, self.method = module, method
        self.snapshots: dict[int, Snapshot] = {}
        """By the identity of their sources."""
        self.packings: dict[int, tuple[Snapshot, Packing]] = {}
        """By the identity of their masks."""
        self.unpadded: dict[int, Tensor] = {}
        """The masks that had no padding. To compute everything stays right if they are written."""
        self._tensors: list[weakref.ref[Unsettled]] = []
        self._limit = 256

    def snapshot(self, tensor: Tensor) -> Snapshot:
        """Layers share it for as long as the tensor is not written."""
        known = self.snapshots.get(id(tensor))
        if known is None or not known.is_current():
            known = self.snapshots[id(tensor)] = Snapshot(tensor)
        return known

    def watch(self, tensor: Unsettled) -> None:
        self._tensors.append(weakref.ref(tensor))
        if len(self._tensors) > self._limit:
            self._tensors = [each for each in self._tensors if each() is not None]
            self._limit = 2 * len(self._tensors) + 256

    def settle(self) -> None:
        alive = [tensor for each in self._tensors if (tensor := each()) is not None]
        for tensor, value in [(tensor, tensor._final_value()) for tensor in alive]:
            tensor._become(value)


class Batch:
    """One padded batch on its way through a stack of layers. Its lazy tensors keep it alive."""

    was_read = False

    def __init__(self, scope: Scope, first_layer: nn.Module, *, gives_zeros: bool) -> None:
        self._history = _histories.setdefault(scope.module, {})
        self._key = scope.method, id(first_layer)
        self.scope, self.gives_zeros = scope, gives_zeros
        self.lock = threading.RLock()
        """A hook may hand a tensor to another thread."""

    def is_likely_read(self) -> bool:
        """If so, computing its padding at once saves running the layers twice."""
        at_first = not self.gives_zeros and self.scope.method == "forward"
        return self._history.get(self._key, at_first)

    def note_read(self) -> None:
        self.was_read = self._history[self._key] = True

    def __del__(self) -> None:
        # Not only at the scope's end, since one call of `encode` runs many batches.
        self._history[self._key] = self.was_read


class _Thread(threading.local):
    scope: Scope | None = None


THREAD = _Thread()


def run_in_scope(module: nn.Module, method: str, call: Callable[[], _Result]) -> _Result:
    if (outer := THREAD.scope) is not None:
        try:
            return call()
        finally:
            outer.snapshots.clear()
            outer.packings.clear()
            outer.unpadded.clear()
    scope = THREAD.scope = Scope(module, method)
    try:
        result = call()
    except Exception as error:
        # A hook may keep a tensor and then raise, to stop the model early.
        if not isinstance(error, MemoryError):
            scope.settle()
        raise
    finally:
        THREAD.scope = None
    scope.settle()
    return result
