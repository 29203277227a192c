"""Chooses, for each call of a block, among the traces that its kind of module has."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from onepass import _core
from onepass.torch._blocks import interpreter
from onepass.torch._blocks.binding import HELPERS, Bound, bind
from onepass.torch._blocks.compiler import Compiled, OwnCode
from onepass.torch._blocks.hooks import Hooks
from onepass.torch._modules.mixin import stock_forward
from onepass.torch._padding import Lazy
from onepass.torch._tracing.families import Family, family_of
from onepass.torch._tracing.outside import Guard
from onepass.torch._tracing.trace import outline, trace

RUNNER = "_onepass_runner"
"""The attribute of a block that holds its `Runner`. It is never stored."""
VARYING = "_onepass_varying"
"""The attribute that names the integers in which a block differs from its neighbours."""
_MOST_TRACES = 48
"""For one module. Code that needs more depends on something that keeps changing."""
_MOST_FAILURES = 6
"""For one kind of module, none of whose calls has run as a program."""
_EMPTY = {
    t: torch.empty(0, dtype=t, device="cpu") for t in (torch.float32, torch.float16, torch.bfloat16)
}
PINNED = "its code depends on the exact size of its input"
_LOG = logging.getLogger("onepass.torch")


class State:
    """What a block was like. It holds while nothing in the block is set."""

    def __init__(self, block: nn.Module) -> None:
        members = list(block.modules())
        for member in (member for member in members if hasattr(type(member), "_is_intact")):
            member._is_intact()  # type: ignore[operator]  # It takes in what a loader has left.
        self.hooks = Hooks(members[1:])
        self._members, self._classes = members[1:], [*map(type, members[1:])]
        self.varying: Sequence[str] = vars(block).get(VARYING, ("layer_idx",))
        self.family: Family[Compiled] = family_of(outline(members, self.varying))
        self.bound: tuple[Bound, ...] = ()
        self.floats = [p for p in block.parameters() if type(p) is nn.Parameter]
        self.others = [p for p in block.parameters() if type(p) is not nn.Parameter]
        self.matrices = [p for p in self.floats if p.dim() > 1]
        tables: list[Any] = [vars(member) for member in members[1:]]
        for member in members:
            tables += member._modules, member._parameters, member._buffers
        for member in members[1:]:
            tables += member._forward_hooks, member._forward_pre_hooks
        self._guards: tuple[tuple[list[dict[Any, Any]], int, Guard | None], ...] = ()
        # While these live, no new object can take the address of an old one.
        self._values = [value for name, value in vars(block).items() if name != RUNNER]
        # The block's own attributes hold this object, so keeping their table would make a cycle.
        self._own = _core.fingerprint([vars(block)])
        self.watch(tables)

    def watch(self, objects: Sequence[Any]) -> None:
        known = {id(table) for tables, *_ in self._guards for table in tables}
        inner = (
            each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in objects
        )
        tables = [*{id(table): table for table in inner if id(table) not in known}.values()]
        lists = Guard()
        for each in objects:
            if isinstance(each, list):
                lists.add_container(each)
        self._values += [value for table in tables for value in table.values()]
        if tables or lists.containers:
            self._guards += (
                (tables, _core.fingerprint(tables), lists if lists.containers else None),
            )

    def holds(self, own: dict[str, Any]) -> bool:
        for tables, fingerprint, lists in self._guards:
            if _core.fingerprint(tables) != fingerprint or (lists and not lists.holds()):
                return False
        has_same_classes = [*map(type, self._members)] == self._classes
        return has_same_classes and _core.fingerprint([own]) == self._own


@contextlib.contextmanager
def _replaying(updated: Sequence[tuple[Any, tuple[Tensor, Tensor]]]) -> Iterator[None]:
    """The next update of each cache gives the result that it has already given."""
    before = [vars(cache).get("update") for cache, _ in updated]

    def restore(place: int) -> tuple[Tensor, Tensor]:
        cache, result = updated[place]
        vars(cache).pop("update", None)
        vars(cache).update({"update": before[place]} if before[place] else {})
        return result

    for place, (cache, _) in enumerate(updated):
        vars(cache)["update"] = lambda *_, place=place, **__: restore(place)
    try:
        yield
    finally:
        for place in range(len(updated)):
            restore(place)


class Runner:
    def __init__(self) -> None:
        self._state: State | None = None
        self._families: dict[int, Family[Compiled]] = {}
        """Also the earlier ones, so that undoing a change needs no new trace."""
        self._traces = 0

    def state(self, block: nn.Module) -> State:
        state = self._state
        if state is None or not state.holds(block.__dict__):
            state = self._state = State(block)
            if self._traces < _MOST_TRACES:
                self._families[id(state.family)] = state.family
        return state

    def _may_trace(self, family: Family[Compiled]) -> bool:
        is_hopeless = family.failures >= _MOST_FAILURES and all(c.reason for c in family.members)
        return self._traces < _MOST_TRACES and not is_hopeless

    def bound(
        self,
        block: nn.Module,
        state: State,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_made_up: bool = False,
    ) -> Bound | None:
        """The trace of this call with the block's weights, which is made if there is none."""
        members = list(block.modules())

        def attempt() -> Bound | None:
            for compiled, kept, tables in state.family.matches(members, args, kwargs):
                state.watch(tables)
                return bind(compiled, kept, members)
            return None

        if found := attempt():
            return found
        if not (is_made_up or self._may_trace(state.family)):
            return None
        family = state.family
        traced = trace(members, state.varying, args, kwargs)
        # Weights may fix one length. Code that takes any, and pins it, would be traced for each.
        others = (pair for known in family.members for pair in known.pinned.items())
        if traced.pinned and (is_made_up or any(traced.pinned.get(a, n) != n for a, n in others)):
            traced.give_up(PINNED)
        family.add(Compiled(traced, HELPERS))
        found = attempt()
        if not is_made_up:
            self._traces += 1
            reason = "its guards do not hold" if found is None else found.reason
            family.failures += bool(reason)
            outcome = f"its own code, since {reason}" if reason else "as a program"
            outcome += "" if self._may_trace(family) else ", and is traced no more"
            _LOG.info("%s runs %s", type(block).__name__, outcome)
        return found

    def run(
        self, block: nn.Module, state: State, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any] | None:
        """The result in a tuple, or None if the block's own code has yet to run."""
        for bound in state.bound:
            if bound.compiled.outside.holds() and (found := _call(block, bound, args, kwargs)):
                if bound is not state.bound[0]:  # The next call is probably like this one.
                    state.bound = bound, *(other for other in state.bound if other is not bound)
                break
        else:
            if (new := self.bound(block, state, args, kwargs)) is None:
                return None
            state.bound = new, *state.bound
            found = _call(block, new, args, kwargs)
        if type(found) is not OwnCode:
            return found
        if not found.updated:
            return None
        with _replaying(found.updated):
            return (stock_forward(block)(*args, **kwargs),)


def _call(
    block: nn.Module, bound: Bound, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any] | None:
    compiled, kept, programs, is_native, _, cached = bound
    if programs is None:
        return OwnCode() if compiled.admits(kept, args, kwargs) else None
    run = _core.run_program if is_native else interpreter.run_program
    return compiled.call(block, run, programs, cached, kept, args, kwargs)


def is_ordinary(x: object) -> bool:
    """Whether these are rows that programs can take, in a call that nothing watches or records."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return False
    if torch.is_autocast_enabled("cpu"):
        return False
    like = _EMPTY.get(x.dtype) if type(x) is Lazy else x
    return like is not None and (_core.are_plain(like) or _core.are_learning(like))
