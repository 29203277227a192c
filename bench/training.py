"""Times a forward and a backward pass, stock and fused, and measures their peak memory.

Run `python bench/training.py [words of the cases' names]`.
"""

import copy
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import onepass
import onepass.torch
from onepass import _core, _machine, _timing

Steps = dict[str, Callable[[], Any]]
OURS = "onepass"


def step(
    function: Callable[..., Any], inputs: list[Any], learnt: list[Tensor]
) -> Callable[[], Any]:
    incoming: list[Tensor] = []

    def run() -> Any:
        y = function(*inputs)
        y = y[0] if isinstance(y, tuple) else y
        y = y if isinstance(y, Tensor) else y.data
        if not incoming:
            incoming.append(torch.empty_like(y).normal_(generator=torch.Generator().manual_seed(0)))
        return torch.autograd.grad(y, learnt, incoming)

    return run


def recurrent(kind: Any, steps: int, batch: int, inputs: int, units: int, *, ragged: bool) -> Steps:
    """Ours packs its weights again in every step, as it must after an optimizer's."""
    stock = kind(inputs, units, bidirectional=True)
    ours = copy.deepcopy(stock)
    onepass.torch.fuse(ours)
    x = torch.randn(steps, batch, inputs, requires_grad=True)

    def on(module: Any, rows: Any, leaf: Tensor) -> Callable[[], Any]:
        return step(module, [rows], [leaf, *module.parameters()])

    if not ragged:
        return {"eager": on(stock, x, x), OURS: on(ours, x, x)}
    lengths = torch.randint(10, steps + 1, (batch,))
    packed = pack_padded_sequence(x.detach(), lengths, enforce_sorted=False)
    leaf = packed.data.requires_grad_()
    return {
        "eager": on(stock, packed, leaf),
        "padded": on(stock, x, x),
        OURS: on(ours, packed, leaf),
    }


def cell(kind: Any, steps: int, batch: int, inputs: int, units: int) -> Steps:
    def unrolled(module: Any, x: Tensor) -> Any:
        state = None
        for rows in x:
            state = module(rows, state)
        return state

    modules = {"eager": kind(inputs, units)}
    modules[OURS] = copy.deepcopy(modules["eager"])
    onepass.torch.fuse(modules[OURS])
    x = torch.randn(steps, batch, inputs)
    return {name: step(unrolled, [m, x], list(m.parameters())) for name, m in modules.items()}


def operator(stock: Any, ours: Any, *shapes: tuple[int, ...], channels_last: bool = False) -> Steps:
    inputs = [torch.randn(shape) for shape in shapes]
    if channels_last:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    inputs = [each.requires_grad_() for each in inputs]
    torch.compiler.reset()
    functions = {"eager": stock, "compiled": torch.compile(stock), OURS: ours}
    return {name: step(function, inputs, inputs) for name, function in functions.items()}


def cases() -> Iterator[tuple[str, Callable[[], Steps]]]:
    layers: Any = (
        (nn.LSTM, 100, 32, 128, 256),
        (nn.GRU, 100, 32, 128, 256),
        (nn.LSTM, 300, 16, 64, 128),
    )
    for ragged in (True, False):
        for kind, *sizes in layers:
            name = f"{kind.__name__} {'x'.join(map(str, sizes))}, {'ragged' if ragged else 'full'}"
            yield name, partial(recurrent, kind, *sizes, ragged=ragged)
    yield "LSTMCell 20x32x128x256", partial(cell, nn.LSTMCell, 20, 32, 128, 256)
    rows, row = (2048, 1024), (1024,)
    yield "layer_norm 2048x1024", partial(
        operator, lambda x, *w: functional.layer_norm(x, row, *w), onepass.layer_norm,
        rows, row, row,
    )  # fmt: skip
    yield "add_rms_norm 2048x1024", partial(
        operator, lambda a, b, g: functional.rms_norm(a + b, row, g, 1e-6),
        partial(onepass.add_rms_norm, return_sum=False), rows, rows, row,
    )  # fmt: skip
    yield "gated silu 2048x1024", partial(
        operator, lambda x, up: functional.silu(x) * up,
        lambda x, up: onepass.gated_activation(x, activation="silu", up=up), rows, rows,
    )  # fmt: skip
    yield "bias_gate_gelu 2048x1024", partial(
        operator,
        lambda x, b: functional.gelu((h := (x + b).chunk(2, -1))[0], approximate="tanh") * h[1],
        onepass.bias_gate_gelu, rows, row,
    )  # fmt: skip
    for last in (False, True):
        yield f"group_norm + silu 2x320x64x64, channels {'last' if last else 'first'}", partial(
            operator, lambda x, *w: functional.silu(functional.group_norm(x, 32, *w)),
            lambda x, *w: onepass.group_norm(x, 32, *w, activation="silu"),
            (2, 320, 64, 64), (320,), (320,), channels_last=last,
        )  # fmt: skip


def _kilobytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_megabytes(call: Callable[[], Any]) -> float:
    """How far the resident memory rises. Scratch that is kept from earlier calls is not seen."""
    onepass.release_memory()
    _core.trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    call()
    return (_kilobytes("VmHWM") - before) / 1e3


def main(words: list[str]) -> None:
    _timing.keep_freed_memory()
    print(f"{_machine.describe()['processor']}\n")
    print("| Case | Threads | onepass, ms | Speed-up over each peer | Peak MB: onepass, eager |")
    print("|---|--:|--:|---|--:|")
    counts = sorted({1, torch.get_num_threads()})
    for name, make in cases():
        for threads in counts if not words or any(word in name for word in words) else ():
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            steps = make()
            results = {contender: call() for contender, call in steps.items()}
            for ours, stock in zip(results[OURS], results["eager"], strict=True):
                if not (ours - stock).norm() <= 1e-4 * stock.norm():
                    raise AssertionError(f"{name}: the gradients differ")
            times = _timing.interleave(steps, 5, 0.1)
            own = times.pop(OURS)
            ratios = [
                f"{peer} {statistics.median(a / b for a, b in zip(theirs, own, strict=True)):.2f}"
                for peer, theirs in times.items()
            ]
            peaks = ", ".join(f"{peak_megabytes(steps[each]):.0f}" for each in (OURS, "eager"))
            cells = name, threads, f"{1e3 * statistics.median(own):.1f}", ", ".join(ratios), peaks
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
