"""One operator in the place of some terms, and whether they can go."""

import math
from dataclasses import dataclass, field
from typing import Any

from onepass._patterns.terms import Term

_DATA = ("x", "x1", "x2", "up")
_LONGEST_SEARCH = 1000
_CHEAP = ("cast", "unsqueeze", "squeeze", "reciprocal")


@dataclass(eq=False)
class Fusion:
    """Names are those of the public function's arguments and results."""

    operator: str
    inputs: dict[str, Term | None]
    options: dict[str, Any]
    results: dict[Term, str]
    """The terms that the operator can give. `resolve` keeps those that the graph needs."""
    core: Term
    """What all the larger and smaller forms of this match have in common."""
    flaw: str = ""
    """Why it only looks like the operator."""
    covered: list[Term] = field(default_factory=list)
    """The terms that the operator makes needless, in order. Set by `resolve`."""

    @property
    def operands(self) -> list[Term]:
        return [term for term in self.inputs.values() if term is not None]

    def resolve(self, first_moved: float = math.inf) -> str:
        """Works out what the graph still needs. Returns what stands in the way, if anything.

        No term before the index `first_moved` waits for a later one.
        """
        inside = self._inside()
        staying: set[Term] = set()
        needed: dict[Term, str] = {}
        for term in sorted(inside, key=lambda term: -term.index):
            if not term.is_output and all(u in inside and u not in staying for u in term.users):
                continue
            if term in self.results:
                needed[term] = self.results[term]
            elif term.op in _CHEAP:
                staying.add(term)
            else:
                return f"the result of an inner {term.op or 'node'} is used elsewhere"
        if not needed or self._is_circular(needed, first_moved):
            return "one of its inputs depends on its own result"
        self.results = needed
        self.covered = sorted(inside - staying, key=lambda term: term.index)
        return ""

    def between(self) -> list[Term]:
        """The results, and every term that the match looked through on the way to the inputs."""
        ends, found, pending = {*self.operands}, set(), list(self.results)
        while pending:
            term = pending.pop()
            if term not in found and term not in ends:
                found.add(term)
                pending += term.args if term.op else []
        return sorted(found, key=lambda term: term.index)

    def _inside(self) -> set[Term]:
        """The terms on a path from the data to a result."""
        data = {self.inputs.get(name) for name in _DATA}
        inside: set[Term] = set()
        for term in self.between():
            if any(argument in inside or argument in data for argument in term.args):
                inside.add(term)
        return inside

    def _is_circular(self, results: dict[Term, str], first_moved: float) -> bool:
        """Also if it would take long to tell."""
        first = min(first_moved, *(term.index for term in results))
        seen: set[Term] = set()
        pending = self.operands * (len(results) > 1)
        while pending:
            term = pending.pop()
            if len(seen) > _LONGEST_SEARCH:
                return True
            if term not in seen and term.index >= first:
                seen.add(term)
                pending += term.args + term.waits_for
        return not seen.isdisjoint(results)
