"""Choices that only a run can make, between results that may differ in shape, rank or kind.

Results that no one tensor can hold become `Alternatives`. A node that uses those is converted once for each
option, inside the branches of a further `If`, and so on until the results agree again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from weldnn.errors import InvalidModelError
from weldnn.expr import BOOL, INT64, Dim
from weldnn.formats.onnx import structures
from weldnn.formats.onnx.subgraphs import Subgraph, is_tiny
from weldnn.formats.onnx.values import Alternatives, AnyValue, Composite
from weldnn.graph import Graph, Literal, Tensor, require
from weldnn.graph.copying import is_known
from weldnn.ops.control import If
from weldnn.ops.elementwise import Where, apply, as_type
from weldnn.ops.movement import drop_axes, reshape
from weldnn.ops.reduction import Reduce

if TYPE_CHECKING:
    from weldnn.formats.onnx.scope import OnnxScope

# Takes a scope and some values, adds nodes to that scope, and gives its results.
Branch: TypeAlias = Callable[..., Sequence[Any]]


def measured(scope: OnnxScope, number: Tensor, minimum: int = 0) -> Dim:
    """A tensor of one integer as a size."""
    return scope.shape_inputs.sizes(scope.graph, reshape(scope.graph, number, ()), minimum)[0]


def all_true(graph: Graph, flags: Tensor) -> Tensor:
    axes = tuple(range(flags.rank))
    return reshape(graph, graph.add(Reduce("minimum", axes), flags), ()) if axes else flags


def require_of_data(scope: OnnxScope, flags: Tensor, message: str) -> None:
    """Make a run fail unless all of these bools are true."""
    require(measured(scope, as_type(scope.graph, all_true(scope.graph, flags), INT64)) > 0, message)


def conditional(
    scope: OnnxScope,
    condition: Tensor,
    chosen: Branch,
    otherwise: Branch,
    *operands: Any,
    merge: bool = False,
) -> list[Any]:
    """The results of `chosen` if the condition, a bool of rank 0, is true, and else those of `otherwise`.

    Integers that both branches know while reading stay apart as alternatives, unless `merge` is set. They are
    mostly shapes and axes, which the nodes that use them need to know.
    """
    if condition.value is not None:
        return list((chosen if condition.value else otherwise)(scope, *operands))
    flags = condition, apply(scope.graph, "not", condition)
    sides, results, errors = [], [], []
    for truth, branch in ((True, chosen), (False, otherwise)):
        side = Subgraph(scope, {condition: truth})
        try:
            with side.building():
                results.append(list(branch(side.scope, *map(side.captured, operands))))
        except InvalidModelError as error:
            # A branch may be there for other ranks or lengths than ours. It is only wrong to take it.
            side = Subgraph(scope)
            errors.append((truth, error))
        sides.append(side)
    if not results:
        raise errors[0][1]
    for truth, cause in errors:
        require_of_data(scope, flags[1 if truth else 0], str(cause))
        results.insert(0 if truth else 1, [_UNREACHED] * len(results[0]))
    first, second = results
    require(len(first) == len(second), f"the branches give {len(first)} and {len(second)} results")
    junction = _Junction(scope, sides, flags)
    pending = [junction.join(pair, merge) for pair in zip(first, second)]
    junction.finish()
    return [result() for result in pending]


# In place of the results of a branch that no run gets through.
_UNREACHED = object()


class _Junction:
    """Brings the results of two branches together. Only what must goes through an `If`, which may be none."""

    def __init__(self, scope: OnnxScope, sides: Sequence[Subgraph], flags: tuple[Tensor, Tensor]) -> None:
        self._scope, self._graph, self._sides, self._flags = scope, scope.graph, sides, flags
        self._outputs: tuple[list[Tensor], list[Tensor]] = [], []
        self._results: list[Tensor] = []

    def join(self, pair: Sequence[Any], merge: bool) -> Callable[[], Any]:
        """A function that gives the joint result, once `finish` has been called."""
        for value in pair:
            if not isinstance(value, Tensor | Composite) and value is not _UNREACHED:
                # An output that cannot be made. The scope reports it if a node uses it.
                return lambda: None if isinstance(value, np.ndarray) else value
        if not merge and (known := self._known_integers(pair)):
            return lambda: known
        reached = {}
        structure: structures.Structure = {}
        for side, value in zip(self._sides, pair):
            if value is not _UNREACHED:
                with side.building():
                    reached[side] = merged(side.scope, value)
                own = structures.structure_of(reached[side], side.local_sizes)
                structure = structures.merged(structure, own)
        types = structures.tensor_types(structure)
        columns: list[list[Tensor | None]] = [[None] * len(types) for _ in pair]
        for side, value in reached.items():
            with side.building():
                columns[self._sides.index(side)] = structures.flattened(side.graph, value, structure)
        places = [
            self._lifted(tensors) or self._passed(tensors, kind) for *tensors, kind in zip(*columns, types)
        ]
        return lambda: structures.rebuilt(
            self._graph, (self._results[at] if isinstance(at, int) else at for at in places), structure
        )

    def _known_integers(self, pair: Sequence[Any]) -> AnyValue | None:
        """The results as alternatives of the outer graph, if each is integers that reading knows."""
        flags, options = [], []
        for side, side_flag, value in zip(self._sides, self._flags, pair):
            for flag, option in structures.flagged_options(side.graph, value):
                if not isinstance(option, Tensor) or option.dtype.is_float or not is_known(option):
                    return None
                outer_flag, outer_option = side.lifted(flag), side.lifted(option)
                if outer_flag is None or outer_option is None:
                    return None
                flags.append(side_flag if flag.value else apply(self._graph, "and", side_flag, outer_flag))
                options.append(outer_option)
        is_one = all(_are_equal(options[0], option) for option in options)
        return options[0] if is_one else Alternatives.of(flags, options)

    def _lifted(self, tensors: Sequence[Tensor | None]) -> Tensor | None:
        """The joint tensor, if it takes no branch. A side that gives None does not care what it is."""
        lifted = [side.lifted(tensor) for side, tensor in zip(self._sides, tensors) if tensor]
        first, second = lifted[0], lifted[-1]
        if first is None or second is None:
            return None
        if _are_equal(first, second):
            return first
        if first.type != second.type or not is_tiny(first):
            return None
        if first.type == self._flags[0].type and first.value is not None and second.value is not None:
            # The very same tensor, so that a later branch on it knows which option of a value holds.
            return self._flags[0 if first.value else 1]
        return self._graph.add(Where(), self._flags[0], first, second)

    def _passed(self, tensors: Sequence[Tensor | None], kind: Any) -> int:
        """The place of the joint tensor among the results of the `If`."""
        for side, tensor, outputs in zip(self._sides, tensors, self._outputs):
            outputs.append(tensor or structures.placeholder(side.graph, *kind))
        return len(self._outputs[0]) - 1

    def finish(self) -> None:
        only_checks = not self._outputs[0]
        if only_checks:
            if not any(side.graph.assumptions for side in self._sides):
                return
            self._passed([side.graph.constant(True) for side in self._sides], ((), BOOL))
        needed = (side.give(outputs) for side, outputs in zip(self._sides, self._outputs))
        operands = list(dict.fromkeys(tensor for tensors in needed for tensor in tensors))
        for side in self._sides:
            side.finish([], operands)
        self._results = self._graph.add_all(
            If(*(side.graph for side in self._sides)), self._flags[0], *operands
        )
        if only_checks:
            # A node whose results nobody uses would not run.
            require_of_data(self._scope, self._results[0], "a branch has failed")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.value is None or second.value is None:
        return first is second or (isinstance(first.op, Literal) and first.op == second.op)
    if first.type != second.type:
        return False
    return first.value is second.value or (is_tiny(first) and first.value.tobytes() == second.value.tobytes())


def for_each_option(scope: OnnxScope, branch: Branch, *values: Any, merge: bool = False) -> list[Any]:
    """The results of `branch`, which is given these values with one option in place of any alternatives."""
    undecided = next((value for value in values if isinstance(value, Alternatives)), None)
    if undecided is None:
        return list(branch(scope, *values))

    def narrowed(inner: OnnxScope, *values: Any) -> list[Any]:
        return for_each_option(inner, branch, *values)

    # Each side knows the flag, so capturing drops at least one option there.
    scope.model.count_nodes(2)
    return conditional(scope, undecided.flags[0], narrowed, narrowed, *values, merge=merge)


def merged(scope: OnnxScope, value: Any) -> Any:
    """The value with at most one option of each rank, as `structures.flattened` needs it."""
    if isinstance(value, Alternatives) and len(structures.structure_of(value)) < len(value.options):
        return for_each_option(scope, lambda _, option: [option], value, merge=True)[0]
    return value


def squeezed(scope: OnnxScope, source: Tensor, count: int) -> AnyValue:
    """Without those of the first `count` axes that turn out to have size 1."""
    if count == 0:
        return source
    axis = count - 1
    size = reshape(scope.graph, scope.graph.literal([source.shape[axis]]), ())
    is_one = apply(scope.graph, "equal", size, 1)
    if (truth := scope.shape_inputs.truth(is_one)) is not None:
        is_one = scope.graph.constant(truth)

    def dropped(inner: OnnxScope, source: Tensor) -> list[AnyValue]:
        return [squeezed(inner, drop_axes(inner.graph, source, [axis]), axis)]

    return conditional(scope, is_one, dropped, lambda inner, source: [squeezed(inner, source, axis)], source)[
        0
    ]


def as_tensor(value: Any, role: str) -> Tensor:
    if isinstance(value, Composite):
        raise InvalidModelError(f"{role} is {value.description}, wanted a tensor")
    return value


def as_scalar(scope: OnnxScope, value: AnyValue, role: str) -> Tensor:
    """A tensor of one element, whatever its rank turns out to be, with rank 0."""

    def reshaped(inner: OnnxScope, option: AnyValue) -> list[Tensor]:
        return [reshape(inner.graph, as_tensor(option, role), ())]

    return for_each_option(scope, reshaped, value, merge=True)[0]
