"""Rewrites a graph to append in place to the caches that feed back, such as a decoder's keys and values.

    present = Concat(past, new)       becomes       buffer = CacheUpdate(buffer, new, the past's length)
                                                    present = Slice(buffer, the present's length)

The buffer is a hidden input, and takes the present's place among the outputs. Its capacity is a free
dimension of its own. The past stays an input, of which only the shape is used. `runtime/appending.py` has the
other half.

A `CacheUpdate` starts where the data says, which may be inside the past. Those entries must survive a run
that fails, and may belong to a snapshot. So it drops what it would write before a position that the runtime
gives, and its starts become an output, from which the runtime learns whether to run again on a copy.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from weldnn.expr import FLOAT32, INT64, Dim, Expr, symbol, symbols_of
from weldnn.graph import Graph, Node, Tensor, TensorType, replaced
from weldnn.module.records import Append
from weldnn.ops.attention import CacheUpdate
from weldnn.ops.elementwise import Cast
from weldnn.ops.movement import Concat, Slice, reshape
from weldnn.passes.rewriting import operands, origins
from weldnn.plan.symbols import formulas_of


def append_in_place(graph: Graph, pairs: Mapping[str, str], known: Collection[Expr]) -> list[Append]:
    """`pairs` has the input that each output feeds, and `known` the free dimensions of the inputs."""
    graph.prune()
    for output, name in pairs.items():
        if output in graph.outputs:
            _join_in_own_type(graph, graph.inputs[name], graph.outputs[output])
    graph.prune()
    # Caches of one type and length share their capacity, and one block of memory.
    groups: dict[tuple[TensorType, int, Dim], dict[str, Node]] = {}
    taken: set[Node] = set()
    for output, name in pairs.items():
        past, present = graph.inputs[name], graph.outputs.get(output)
        node = present and present.producer
        if node and node not in taken and node.inputs[:1] == [past] and graph.use_count(past) == 1:
            axis = _growing_axis(node)
            if axis is not None and {*symbols_of(node.output.shape[axis])} <= {*known}:
                groups.setdefault((past.type, axis, node.output.shape[axis]), {})[output] = node
                taken.add(node)
    # The new names have a mark that none of the model's has.
    names = [*graph.inputs, *graph.outputs, *(size.data.name for size in known)]
    mark = "#" * (1 + max(name.count("#") for name in names))
    # What the new nodes require follows from what the old ones did, and from the runtime's choices.
    assumptions = dict(graph.assumptions)
    records = [
        _rewrite(graph, f"{mark}{number}", nodes, pairs, *key)
        for number, (key, nodes) in enumerate(groups.items())
    ]
    graph.assumptions = assumptions
    return records


def _join_in_own_type(graph: Graph, past: Tensor, present: Tensor) -> None:
    """A float16 model with float32 inputs and outputs casts its whole past, and then its whole present.

    Cast only the new entries instead. A past that the model gave has been rounded already.
    """
    if not (isinstance(present.op, Cast) and past.dtype is present.dtype is FLOAT32):
        return
    (joined,) = operands(present)
    if not isinstance(joined.op, Concat) or joined.dtype.computed is not FLOAT32:
        return
    old, *new = operands(joined)
    if isinstance(old.op, Cast) and operands(old) == [past]:
        with graph.adding_for(*origins(joined)):
            whole = graph.add(joined.op, past, *(graph.add(present.op, each) for each in new))
            graph.replace(present, whole)
            if joined.consumers:
                graph.replace(joined, graph.add(old.op, whole))


def _growing_axis(node: Node) -> int | None:
    op, past = node.op, node.inputs[0]
    if not isinstance(op, Concat | CacheUpdate) or getattr(op, "is_circular", False) or past.type.size == 0:
        return None
    before = past.shape[op.axis]
    return op.axis if isinstance(before, Expr) and before != node.output.shape[op.axis] else None


def _rewrite(
    graph: Graph,
    suffix: str,
    nodes: Mapping[str, Node],
    pairs: Mapping[str, str],
    kind: TensorType,
    axis: int,
    length: Dim,
) -> Append:
    capacity, protected = symbol(f"capacity{suffix}", 0), symbol(f"protected{suffix}", 0)
    starts: dict[Tensor, None] = {}
    for output, node in nodes.items():
        present, (_, *others) = node.output, node.inputs
        with graph.adding_for(*node.origins):
            buffer = graph.input(
                f"{pairs[output]} buffer{suffix}", replaced(kind.shape, axis, capacity), kind.dtype
            )
            if isinstance(node.op, CacheUpdate):
                op = dataclasses.replace(node.op, length=capacity, writable=(protected, length))
                starts[others[1]] = None
            else:
                new = graph.add(node.op, *others) if len(others) > 1 else others[0]
                op, others = CacheUpdate(axis, capacity), [new, graph.literal([kind.shape[axis]])]
            updated = graph.add(op, buffer, *others)
            filled = graph.add(Slice((0,) * present.rank, present.shape, (1,) * present.rank), updated)
        graph.outputs[output] = updated
        graph.replace(present, filled)
    if starts:
        parts = [graph.add(Cast(INT64), reshape(graph, each, (each.type.size,))) for each in starts]
        graph.outputs[f"starts{suffix}"] = graph.add(Concat(0), *parts)
    return Append(
        [pairs[output] for output in nodes],
        list(nodes),
        axis,
        formulas_of([length]),
        capacity.data.name,
        protected.data.name,
        f"starts{suffix}" if starts else None,
    )
