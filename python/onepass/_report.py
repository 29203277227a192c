"""What a `fuse` or a `quantize` did."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

QUANTIZED_ALREADY = "it is quantized already"
"""How the reason starts for a layer that is left, but not in float."""
_LITTLE = 0.75
"""With a smaller share quantized, a report tells where the rest is."""
_ADVICE = {
    "Conv": "Try a static int8 engine for them, such as OpenVINO or ONNX Runtime's quantize_static",
    "Embedding|Gather": "A table costs memory and little time, so 16 bits will do for it",
    "Linear|Conv1D|MatMul|Gemm|LSTM|GRU|RNN|Attention|Experts": (
        "Try removing the cause that is given above, such as a pattern in skip"
    ),
}
"""By the words in a kind's name. The last that matches counts."""
_OTHER_ADVICE = "If the model multiplies by them, try holding them in linear layers"


class Entry(NamedTuple):
    """One module or node."""

    name: str
    kind: str
    """Its class, or its operator."""
    detail: str
    """What it became, or why it was left."""


def printable(text: object) -> str:
    """One line, with escapes for whatever a terminal would obey or could not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def size_in_words(count: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} bytes"


def _section(title: str, entries: Sequence[Entry], *, always: bool = False) -> Iterator[str]:
    if entries or always:
        yield f"{title} {len(entries)}"
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.kind, entry.detail), []).append(entry.name or "the model itself")
    for (kind, detail), names in groups.items():
        where = names[0] + (", ..." if len(names) > 1 else "")
        yield f"{len(names):5} {kind}{detail and ': '}{detail} ({where})"


@dataclass
class Report:
    """Print it for a summary. Only `quantize` sets `quantized`, the sizes and `errors`."""

    fused: list[Entry] = field(default_factory=list)
    skipped: list[Entry] = field(default_factory=list)
    quantized: list[Entry] = field(default_factory=list)
    """The layers that this call put in int8."""
    left_in_float: list[Entry] = field(default_factory=list)
    """The other linear and recurrent layers, each with the reason."""
    weights: int = 0
    """How many numbers all the model's weights have."""
    int8_weights: int = 0
    """How many of them are now in int8 or int4."""
    bytes_before: int | None = None
    """The size of the weights. It is None in the report of a `fuse`."""
    bytes_after: int | None = None
    notes: list[str] = field(default_factory=list)
    """Sentences, which are printed last."""
    errors: dict[str, float] = field(default_factory=dict)
    """With calibration, the relative error of each int8 layer alone on the sample inputs."""
    int4_weights: int = 0
    float_weights: Counter[str] = field(default_factory=Counter)
    """How many are still floats, by the class or the operator that has them."""

    @property
    def int8_share(self) -> float:
        """The share of the model's weights that is now in int8 or int4, from 0 to 1."""
        return self.int8_weights / self.weights if self.weights else 0.0

    def _the_rest(self) -> Iterator[str]:
        for kind, count in self.float_weights.most_common(3):
            if self.int8_share < _LITTLE and count >= self.weights / 10:
                fitting = [text for words, text in _ADVICE.items() if re.search(words, kind)]
                advice = fitting[-1] if fitting else _OTHER_ADVICE
                yield f"{count / self.weights:.0%} are floats in {kind}. {advice}."

    def _lines(self) -> Iterator[str]:
        if self.bytes_before is not None:
            yield from _section("Quantized", self.quantized)
            if not self.quantized:
                yield "Nothing was quantized."
        others = [e for e in self.left_in_float if e.detail.startswith(QUANTIZED_ALREADY)]
        floats = [e for e in self.left_in_float if not e.detail.startswith(QUANTIZED_ALREADY)]
        yield from _section("Left in float", floats)
        yield from _section("Left as they were", others)
        yield from _section("Fused", self.fused, always=self.bytes_before is None)
        yield from _section("Skipped", self.skipped)
        if self.bytes_before is not None:
            before, after = size_in_words(self.bytes_before), size_in_words(self.bytes_after or 0)
            where = "in int8"
            if self.int4_weights:
                where = f"quantized, {self.int4_weights / self.weights:.1%} in int4"
            yield f"{self.int8_share:.1%} of the weights are {where}. Size: {before} -> {after}."
            yield from self._the_rest()
        if self.errors:
            name, error = max(self.errors.items(), key=lambda item: item[1])
            where = name or "the model itself"
            yield f"The largest error of a layer on the sample inputs is {error:.2g} ({where})."
        yield from self.notes

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))
