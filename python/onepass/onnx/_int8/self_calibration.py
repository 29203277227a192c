"""Calibrates a model that takes token ids on random ones, where more of them show a gain."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onepass import _suitability
from onepass._patterns import Term
from onepass._suitability import Observed
from onepass.onnx._fuse.fuse import Pass
from onepass.onnx._int8.calibration import observe
from onepass.onnx._int8.suitability import Product
from onepass.onnx._int8.weights import LinearWeights
from onepass.onnx._model.view import has_type, sizes
from onepass.onnx._runtime.inputs import Feed, declared, required

_TOKENS = 128


def _source(value: ir.Value | None) -> str | None:
    while value is not None and has_type(node := value.producer(), "Reshape", "Cast", "Identity"):
        value = node.inputs[0]  # type: ignore[union-attr]
    return None if value is None else value.name


def _random_feeds(work: Pass, look_ups: Sequence[ir.Node]) -> list[Feed] | None:
    """Two, if every input is `[batch, tokens]` integers, and one of them indexes a table."""
    inputs = declared(work.constants.view.stored.proto)
    counts: Any = {_source(node.inputs[1]): (sizes(node.inputs[0]) or ())[0] for node in look_ups}
    needed = {name: inputs[name] for name in required(inputs)}
    if not counts.keys() & needed.keys():
        return None
    random, feeds = np.random.default_rng(0), [Feed(), Feed()]
    for name, (dtype, shape, _) in needed.items():
        if dtype is None or dtype.kind not in "iub" or shape is None or len(shape) != 2:
            return None
        rows, length = (
            s if type(s) is int else usual for s, usual in zip(shape, (1, _TOKENS), strict=True)
        )
        # These are only guesses, and a wrong one costs no more than a little accuracy.
        usual = np.arange(length) if "position" in name else int("mask" in name)
        for feed in feeds:
            is_tokens = name in counts and "position" not in name
            values = random.integers(counts[name], size=(rows, length)) if is_tokens else usual
            feed[name] = np.broadcast_to(values, (rows, length)).astype(dtype)
    return feeds


def self_calibrated(
    work: Pass, look_ups: Sequence[ir.Node], products: Mapping[Term, Product], plain: LinearWeights
) -> dict[ir.Value, Observed]:
    """What the first feed gave those rows whose layers gain by it. `plain` has seen nothing."""
    if not products or (feeds := _random_feeds(work, look_ups)) is None:
        return {}
    widths = {(product.graph, product.rows): product.width for product in products.values()}
    judging = {rows: Observed(width) for (_, rows), width in widths.items()}
    try:
        seen = observe(work.constants, widths, feeds, judging)
    except ValueError as error:  # It may need other inputs, of any kind.
        cause = str(error).removeprefix("quantize: ").splitlines()[0]
        work.report.notes.append(f"It is not calibrated on random token ids: {cause}")
        return {}
    readers: dict[ir.Value, list[Term]] = {}
    for term, product in products.items():
        readers.setdefault(product.rows, []).append(term)
    gaining = {}
    for rows in (rows for rows in readers if rows in seen and len(judging[rows].rows)):
        seen[rows].is_from_random_ids = True
        matrices = [products[term].arrays()[0] for term in readers[rows]]
        scale = _suitability.better_scale(
            [plain.sizes[term.attrs["layer"].key(work.constants)] for term in readers[rows]],
            seen[rows],
            judging[rows].rows,
            [
                m[_suitability.judged_outputs(len(m))].astype(np.float32, order="C")
                for m in matrices
            ],
            [plain.smoothing(rows)] * len(matrices),
        )
        gaining.update({} if scale is None else {rows: seen[rows]})
    count = sum(len(readers[rows]) for rows in gaining)
    work.report.notes.append(_suitability.self_calibration_note(count, len(products)))
    return gaining
