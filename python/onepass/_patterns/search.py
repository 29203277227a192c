"""Tries every pattern at every term."""

import math
from collections.abc import Callable, Collection, Sequence

from onepass._patterns.fusion import Fusion
from onepass._patterns.gates import gate_fusions
from onepass._patterns.groups import group_fusions
from onepass._patterns.norms import norm_fusions
from onepass._patterns.quantizers import quantizer_fusions
from onepass._patterns.terms import FLOATS, Term


def find(
    terms: Sequence[Term], veto: Callable[[Fusion], str], reserved: Collection[Term] = ()
) -> tuple[list[Fusion], list[tuple[Fusion, str]]]:
    """Returns the fusions to make, and those that nearly matched with the reason, in graph order.

    `terms` come from `ordered`. `veto` gives the front end's reason against a fusion, if any.
    No fusion covers a term that is `reserved`.
    """
    taken, first_moved = set(reserved), math.inf
    fusions: dict[Term, Fusion] = {}
    misses: dict[Term, tuple[Fusion, str]] = {}
    # From the end, and each pattern's largest form first, so that a part never hides the whole.
    for root in reversed(terms):
        patterns = [norm_fusions, group_fusions, gate_fusions] * (root.dtype in FLOATS)
        for fusion in (f for pattern in patterns or [quantizer_fusions] for f in pattern(root)):
            if root in taken or fusion.core in taken:
                break
            reason = fusion.flaw or fusion.resolve(first_moved)
            if not taken.isdisjoint(fusion.covered):
                continue
            if reason := reason or veto(fusion):
                misses.setdefault(fusion.core, (fusion, reason))
                continue
            taken.update(fusion.covered)
            fusions[fusion.core] = fusion
            for term in fusion.results:
                term.waits_for = fusion.operands
                if any(other.args and other.index > term.index for other in fusion.operands):
                    first_moved = min(first_moved, term.index)
            for term in fusion.operands:
                term.users.append(Term())
    unfused = [miss for core, miss in misses.items() if core not in taken]
    return [*fusions.values()][::-1], unfused[::-1]
