"""The torch.compile back end. The package's entry point names `backend`, so it may not move."""

from typing import Any

import torch
from torch import fx

from onepass.torch._backend.rewrite import fuse_graph


def backend(module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    """What `torch.compile(model, backend="onepass")` calls. `mode` and `options` are inductor's."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    fuse_graph(module)
    patches = list_mode_options(settings.get("mode") or "default") | (settings.get("options") or {})
    return compile_fx(module, inputs, config_patches=patches)


def register() -> None:
    """An installed package is found by its entry point, and must not register twice."""
    if "onepass" not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name="onepass")
