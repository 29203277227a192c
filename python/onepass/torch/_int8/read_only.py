"""Copies of int8 weights, which refuse the writes that would never reach their layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

MESSAGE = (
    "onepass: the weights of an int8 layer cannot be changed in place. Assign a new parameter, "
    "load a state, or change the float model and quantize it again."
)
_WRITES = {Tensor.__setitem__, Tensor.data.__set__}  # type: ignore[attr-defined]
_ARRAYS = {Tensor.numpy, Tensor.__array__}
_HARMLESS = ("share_memory_", "requires_grad_", "detach_")


class ReadOnly(Tensor):
    """Its views are read-only too, and its copies are plain tensors."""

    source: Tensor

    @staticmethod
    def of(tensor: Tensor) -> "ReadOnly":
        self = tensor.as_subclass(ReadOnly)
        self.source = tensor
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_write = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
        first = args[0] if args else kwargs.get("tensor")
        written = first if is_write or func in _WRITES else kwargs.get("out")
        if any(isinstance(t, ReadOnly) for t in (written if type(written) is list else [written])):
            raise RuntimeError(MESSAGE)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(first, ReadOnly):
                return result
            if func in _ARRAYS:
                result.flags.writeable = False

            def guarded(part: object) -> object:
                is_view = type(part) is Tensor and part.untyped_storage() is first.untyped_storage()
                return part.as_subclass(ReadOnly) if is_view else part  # type: ignore[attr-defined]

            return tuple(map(guarded, result)) if type(result) is tuple else guarded(result)
