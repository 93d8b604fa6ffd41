"""Cases: the sets of sizes that one program serves.

Some questions about free dimensions change the form of the graph: which branch of an `If` runs, whether a
size is the 1 that broadcasts. `decide` answers one from the inputs of the run that asked for the program, the
hints, and records the answer as a guard. While a model loads there is no run, so it takes the usual answer.
The runtime tests the guards before each run, and compiles one more program for inputs that fail them.

Reading starts from the widest case, and starts again with a narrower one when it learns more:

- A free size may be 0, until that turns out invalid or would make the sizes after it harder to simplify.
- A size stays free, until some code cannot do without its value.

Sizes that come from data have no hints. Nothing about them can be decided, so the graph must suit them all.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from weldnn.errors import NeedsInputValue, NeedsStaticShapes
from weldnn.expr import BOOL, Dim, Expr, as_expr, is_dimension, symbol, symbols_of, transform
from weldnn.graph.typical import typical_size
from weldnn.module.guards import LARGEST_FREE_VALUE, Aspect, Binding, Probe

_current: contextvars.ContextVar[Case | None] = contextvars.ContextVar("case", default=None)


class CaseNarrowed(Exception):
    """Ends a reading whose graph is out of date, since more is now known of a free size."""


class Case:
    """What is assumed of the inputs while one program is compiled. `hints` has the arrays of a run."""

    def __init__(self, hints: Mapping[str, np.ndarray] | None) -> None:
        self.hints = hints
        # The names of the free dimensions that are at least 1, and of those whose size is compiled in.
        self._nonzero: set[str] = set()
        self.pinned: dict[str, Probe] = {}
        # The free dimensions that the model allows only one size for, with that size.
        self._settled: dict[str, int] = {}
        self._start()

    def _start(self) -> None:
        self.bindings: dict[Probe, Binding] = {}
        self.constants: dict[Probe, int] = {}
        self.decisions: dict[Expr, bool] = {}
        # Whether the form of the graph rests on more than the usual answers.
        self.has_guessed = False
        # What only a run can tell, if reading has stopped for that.
        self.waits_for = ""
        # The size of each free dimension of the inputs in the hints, or else a typical one.
        self.sizes: dict[Expr, int] = {}
        self._named_sizes: dict[str, int] = {}
        self._batches: set[str] = set()
        self._seen: set[Expr] = set()
        self._is_outdated = False

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Inside, the functions of this module answer for this case. It may raise `CaseNarrowed`."""
        self._start()
        token = _current.set(self)
        try:
            yield
            self.stop_if_outdated()
        finally:
            _current.reset(token)

    def stop_if_outdated(self) -> None:
        if self._is_outdated:
            raise CaseNarrowed

    def narrow(self, error: NeedsStaticShapes) -> bool:
        """Assume more of the sizes that `error` is about, if that is possible, so as to try again."""
        if self.waits_for:
            return False
        involved = self.involved(error)
        if (possibly_zero := self._possibly_zero(involved)) or self._is_outdated:
            self._nonzero.update(size.data.name for size in possibly_zero)
            return True
        if self.hints is None:
            return False
        self.pinned |= {size.data.name: self.probe_of(size) for size in involved}
        return bool(involved)

    def involved(self, error: NeedsStaticShapes) -> list[Expr]:
        """The free dimensions of the inputs that `error` is about. A size from data may depend on any."""
        return symbols_of(*error.sizes) if self.is_about_inputs(error) else list(self.sizes)

    def is_about_inputs(self, error: NeedsStaticShapes) -> bool:
        own = symbols_of(*error.sizes)
        return bool(own) and self.sizes.keys() >= set(own)

    def probe_of(self, size: Expr) -> Probe:
        return next(each.probe for each in self.bindings.values() if each.symbol == size.data.name)

    def holds(self, condition: Expr) -> bool:
        """For a condition on the free dimensions of the inputs alone."""
        return bool(_with_sizes(condition, self.sizes))

    def free(self, probe: Probe, name: str, usual: int) -> Dim:
        size = self._settled.get(name, usual) if self.hints is None else probe.read(self.hints)
        # A file may give one name to sizes that differ.
        while self.hints is not None and self._named_sizes.setdefault(name, size) != size:
            name += "'"
        if name in self.pinned or name in self._settled:
            self.constants[probe] = size
            return size
        result = symbol(name, 1 if name in self._nonzero else 0)
        self.sizes.setdefault(result, size)
        if probe.aspect is Aspect.SIZE and usual == 1 and size:
            self._batches.add(name)
        self.bindings[probe] = Binding(probe, name, result.low)
        return result

    def settle(self, size: Expr, value: int) -> None:
        if size in self.sizes and (self.hints is None or self.sizes[size] == value):
            self._settled[size.data.name] = value
            raise CaseNarrowed

    def note_condition(self, condition: Expr) -> None:
        for size in self._possibly_zero(self._new_symbols(condition)):
            if _with_sizes(condition, {size: 0}) == 0:
                self._rule_out_zero(size)

    def note_size(self, size: Expr) -> None:
        """For instance, x[:1] has the size minimum(n, 1), which is plain 1 unless n may be 0."""
        candidates = self._possibly_zero(self._new_symbols(size))
        if len(candidates) == 1:
            wide, narrow = candidates[0], symbol(candidates[0].data.name, 1)
            if _with_sizes(_with_sizes(size, {wide: narrow}), {narrow: wide}) is not size:
                self._rule_out_zero(wide)

    def _new_symbols(self, value: Expr) -> list[Expr]:
        if value in self._seen:
            return []
        self._seen.add(value)
        return symbols_of(value)

    def _possibly_zero(self, symbols: list[Expr]) -> list[Expr]:
        """Those for which 0 is allowed so far, and can still be ruled out."""
        return [size for size in symbols if size.low == 0 and self.sizes.get(size)]

    def _rule_out_zero(self, size: Expr) -> None:
        # Batches are seldom empty, and tend to be ruled out last. Each fresh start reads weights again.
        self._nonzero |= {size.data.name, *self._batches}
        self._is_outdated = True


def _with_sizes(value: Expr, sizes: Mapping[Expr, Dim]) -> Expr:
    return transform(value, lambda part: as_expr(sizes.get(part, part)))


# For readers.


def is_reading() -> bool:
    return _current.get() is not None


def input_size(input_name: str, axis: int, rank: int, name: str | None = None) -> Dim:
    """A free axis of an input. `name` is the file's, which it may give to other axes too."""
    name, case = name or f"{input_name}[{axis}]", _current.get()
    if case is None:
        return symbol(name)
    return case.free(Probe(input_name, Aspect.SIZE, axis), name, typical_size(axis, rank))


def input_rank(input_name: str) -> int:
    """The rank of an input whose file leaves it open."""
    case, probe = _current.get(), Probe(input_name, Aspect.RANK)
    wait_for_run(f"the rank of input {input_name!r} is free")
    assert case is not None and case.hints is not None
    return case.constants.setdefault(probe, probe.read(case.hints))


def input_element(input_name: str, position: int) -> Dim:
    """An element of a small input of integers, which becomes a free dimension too."""
    case, probe = _current.get(), Probe(input_name, Aspect.ELEMENT, position)
    if case is None:
        raise NeedsInputValue(input_name)
    case.has_guessed = case.hints is None
    name, value = f"{input_name}[{position}]", 1 if case.hints is None else probe.read(case.hints)
    if abs(value) > LARGEST_FREE_VALUE:
        return case.constants.setdefault(probe, value)
    if value < 0:
        return -case.free(Probe(input_name, Aspect.NEGATED_ELEMENT, position), f"-{name}", -value)
    return case.free(probe, name, value)


def settle_size(size: Dim, value: Dim) -> None:
    """Where only one value is valid for a free axis of an input, read again with that value compiled in."""
    if (case := _current.get()) and isinstance(size, Expr) and isinstance(value, int):
        case.settle(size, value)


def can_decide(*values: Dim) -> bool:
    """Whether these depend only on the free dimensions of the inputs, so that `decide` can be asked."""
    case, roots = _current.get(), [value for value in values if isinstance(value, Expr)]
    return all(map(is_dimension, roots)) and all(case and size in case.sizes for size in symbols_of(*roots))


def decide(condition: Expr | bool, usual: bool | None = None) -> bool:
    """The truth of a condition in this case, which from now on is a guard.

    Without hints the answer is `usual`, or else the truth at typical sizes.
    """
    condition, case = as_expr(condition, BOOL), _current.get()
    if condition.is_constant or case is None or not can_decide(condition):
        return bool(condition)
    if condition not in case.decisions:
        if case.hints is None and usual is None:
            case.has_guessed = True
            for probe in map(case.probe_of, symbols_of(condition)):
                if probe.aspect is not Aspect.SIZE:
                    wait_for_run(f"the value of input {probe.input!r} decides a branch or a rank")
        answer = usual if case.hints is None and usual is not None else case.holds(condition)
        case.decisions[condition] = answer
        case.note_condition(condition if answer else ~condition)
    return case.decisions[condition]


def wait_for_run(reason: str) -> None:
    """Put compiling off until the first run, unless this is one."""
    case = _current.get()
    if case is None or case.hints is None:
        if case:
            case.waits_for = case.waits_for or reason
        raise NeedsStaticShapes(reason)


# For the graph, as it grows.


def note_condition(condition: Expr) -> None:
    if case := _current.get():
        case.note_condition(condition)


def note_sizes(sizes: Iterable[Dim]) -> None:
    """For the sizes of each new node. It may raise `CaseNarrowed`."""
    if case := _current.get():
        for size in sizes:
            if isinstance(size, Expr):
                case.note_size(size)
        case.stop_if_outdated()
