"""What a `fuse` did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    """One module or node."""

    name: str
    kind: str
    """Its class, or its operator."""
    detail: str
    """What it became, or why it was left."""


def _lines(entries: Sequence[Entry]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.kind, entry.detail), []).append(entry.name or "the model itself")
    for (kind, detail), names in groups.items():
        where = names[0] + (", ..." if len(names) > 1 else "")
        yield f"{len(names):5} {kind}{detail and ': '}{detail} ({where})"


@dataclass
class Report:
    """Print it for a summary."""

    fused: list[Entry] = field(default_factory=list)
    skipped: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        skipped = [f"Skipped {len(self.skipped)}", *_lines(self.skipped)] if self.skipped else []
        return "\n".join([f"Fused {len(self.fused)}", *_lines(self.fused), *skipped])
