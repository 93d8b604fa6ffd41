"""Writes down, while compiling, what `model.plan` will show."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from weldnn.backends.base import KernelReport
from weldnn.expr import Dim
from weldnn.graph import Node, Tensor
from weldnn.module.records import KernelRecord, Refusal, Report
from weldnn.plan.placement import Part, Placement
from weldnn.plan.symbols import formulas_of
from weldnn.plan.work import byte_count, multiply_accumulates


class Journal:
    """Numbers the kernels of one model, and follows tensors from their writer to their readers."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._writers: dict[Tensor, int] = {}

    def equate(self, copies: Sequence[Tensor], originals: Sequence[Tensor]) -> None:
        """Tensors at the border of a segment exist once on either side of it."""
        self._writers.update(
            (copy, self._writers[t]) for copy, t in zip(copies, originals) if t in self._writers
        )

    def report(self, part: Part, kernels: Sequence[KernelReport], placement: Placement) -> Report:
        described = []
        work: list[Dim] = []
        for kernel in kernels:
            own = {tensor for node in kernel.nodes for tensor in node.outputs}
            read = [tensor for node in kernel.nodes for tensor in node.inputs if tensor not in own]
            work += [sum(map(multiply_accumulates, kernel.nodes)), byte_count([*read, *kernel.outputs])]
            number = next(self._numbers)
            described.append(
                KernelRecord(
                    number,
                    kernel.schedule,
                    operators=tuple(node.op.name for node in kernel.nodes),
                    nodes=origins(kernel.nodes),
                    outputs=tuple(str(tensor.type) for tensor in kernel.outputs),
                    sources=tuple(sorted(self._sources(read))),
                    stopped=kernel.stopped,
                    depth=kernel.depth,
                )
            )
            self._writers.update(dict.fromkeys(kernel.outputs, number))
        refused = collections.defaultdict(list)
        for node in part.nodes:
            for backend, reason in placement.refusals.get(node, {}).items():
                refused[backend, node.op.name, reason].append(node)
        refusals = [Refusal(*key, origins(nodes)) for key, nodes in refused.items()]
        return Report(part.backend, described, formulas_of(work), refusals)

    def _sources(self, read: Sequence[Tensor]) -> set[int]:
        """A tensor that no kernel stores is a view of others, like a reshape or a concat written in place."""
        found, seen, stack = set(), set(read), list(read)
        while stack:
            tensor = stack.pop()
            if tensor in self._writers:
                found.add(self._writers[tensor])
            elif tensor.producer:
                stack += set(tensor.producer.inputs) - seen
                seen.update(tensor.producer.inputs)
        return found


def origins(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
