"""Which linear layers of a child, such as attention, read each of its arguments as it is given."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor

from onepass.torch._int8.layers import Linear
from onepass.torch._int8.symbols import Node
from onepass.torch._modules.probe import probing
from onepass.torch._modules.shadows import Shadows, Unfollowable


def _watch(call: Node, layers: list[Any], given: list[Node]) -> dict[Node, list[Any] | None]:
    """Runs the child's own code on a copy, for as far as that gets without its real state.

    The `given` arguments are tensors, and the rest None. One that may have been written gets None.
    """
    readers: dict[Node, list[Any] | None] = {}

    def on_call(module: Any, _copy: Any, /, x: Tensor, *_: Any, **__: Any) -> Tensor:
        source = next((node for node, tensor in tensors.items() if tensor is x), None)
        if source is not None and (module not in layers or module._forward_pre_hooks):
            raise Unfollowable  # It may change the rows in place.
        if source is not None:
            readers[source] = [*(readers.get(source) or ()), module]
        width = module._int8_layout().outputs if module in layers else x.shape[-1]
        return x.new_zeros(*x.shape[:-1], width)

    with probing() as random, torch.inference_mode(False):
        tensors = {node: random((2, 3, layers[0]._int8_layout().inputs)) for node in given}
        values = [tensors.get(a) if isinstance(a, Node) else a for a in call.args]
        count = len(values) - len(call.names)
        named = dict(zip(call.names, values[count:], strict=True))
        # An error only ends the watch: it comes of the masks and caches that are made up here.
        with contextlib.suppress(Exception, Unfollowable):
            copy = Shadows(on_call, as_in_eval=True).of(call.target)
            inspect.unwrap(type(copy).forward)(copy, *values[:count], **named)
        return readers | {node: None for node, tensor in tensors.items() if tensor._version}


def readers_of(call: Node) -> dict[Node, list[Any]]:
    owner = call.target
    layers = [m for m in owner._modules.values() if isinstance(m, Linear) and m._is_intact()]
    if not layers or "forward" in vars(owner) or owner._forward_pre_hooks:
        return {}
    nodes = [each for each in call.args if isinstance(each, Node)]
    found = _watch(call, layers, [node for node in nodes if node.is_tensor])
    # The other arguments may be tensors too, and lead the code to a write.
    others = _watch(call, layers, nodes)
    return {
        node: list(dict.fromkeys(readers))
        for node, readers in found.items()
        if readers and others.get(node, ()) is not None
    }
