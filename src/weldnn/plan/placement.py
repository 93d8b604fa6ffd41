"""Decides which backend runs each node, and cuts the graph into as few parts as that allows."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from weldnn.errors import UnsupportedModelError
from weldnn.expr import Expr
from weldnn.graph import Graph, HostOperator, Node, Tensor, typical
from weldnn.graph.symbols import node_symbols
from weldnn.plan.work import byte_count, multiply_accumulates

HOST = "host"
# What a trip to a device costs, in arithmetic operations that a processor core would do meanwhile.
_TRIP_COST = 3_000_000
_BYTE_COST = 15
# An element that is not part of a sum of products costs about this many multiply-accumulates.
_ELEMENT_COST = 10


class Candidate(Protocol):
    """The side of a backend that placement sees."""

    copies: bool

    def refusal(self, node: Node) -> str | None: ...

    def takes_host_operator(self, node: Node) -> bool: ...


@dataclass
class Part:
    """Nodes in the order of running: a segment for one backend, or a single host operator."""

    backend: str
    nodes: list[Node]


@dataclass
class Placement:
    parts: list[Part] = field(default_factory=list)
    # For each node that a preferred backend did not get: the backend's name, and why.
    refusals: dict[Node, dict[str, str]] = field(default_factory=dict)


def place(graph: Graph, backends: Mapping[str, Candidate]) -> Placement:
    """Give each node to the first backend that takes it."""
    nodes = graph.prune()
    placement = Placement()
    owners: dict[Node, str] = {}
    for node in nodes:
        if isinstance(node.op, HostOperator):
            first = next(iter(backends))
            owners[node] = first if backends[first].takes_host_operator(node) else HOST
            continue
        for name, backend in backends.items():
            reason = backend.refusal(node)
            if reason is None:
                owners[node] = name
                break
            placement.refusals.setdefault(node, {})[name] = reason
    if lacking := [node for node in nodes if node not in owners]:
        reasons = dict.fromkeys(
            f"{node.op.name} ({name}: {reason})"
            for node in lacking
            for name, reason in placement.refusals[node].items()
        )
        raise UnsupportedModelError(f"no listed backend takes {', '.join(reasons)}")
    if len(set(owners.values()) - {HOST}) > 1:
        _dissolve_islands(graph, owners, backends, placement.refusals)
    placement.parts = _cut(graph, nodes, owners)
    return placement


def _dissolve_islands(
    graph: Graph,
    owners: dict[Node, str],
    backends: Mapping[str, Candidate],
    refusals: dict[Node, dict[str, str]],
) -> None:
    """Hand connected work that cannot pay for its copies to a less preferred backend next to it."""
    names = list(backends)
    outputs = set(graph.outputs.values())
    for rank, name in enumerate(names):
        for island in _islands(owners, name):
            beside = {owners[other] for node in island for other in _neighbours(node)}
            heirs = [
                other
                for other in names[rank + 1 :]
                if other in beside and (backends[name].copies or backends[other].copies)
            ]
            has_host_operator = any(isinstance(node.op, HostOperator) for node in island)
            if not heirs or has_host_operator or _pays_for_copies(island, outputs):
                continue
            for heir in heirs:
                if not any(backends[heir].refusal(node) for node in island):
                    for node in island:
                        owners[node] = heir
                        refusals.setdefault(node, {})[name] = "too little work here to pay for the copies"
                    break


def _neighbours(node: Node) -> list[Node]:
    producers = [tensor.producer for tensor in node.inputs if tensor.producer]
    return producers + [consumer for tensor in node.outputs for consumer in tensor.consumers]


def _islands(owners: Mapping[Node, str], name: str) -> list[list[Node]]:
    islands = []
    seen: set[Node] = set()
    for first, owner in owners.items():
        if owner == name and first not in seen:
            seen.add(first)
            island = [first]
            for node in island:
                found = dict.fromkeys(n for n in _neighbours(node) if owners[n] == name and n not in seen)
                seen.update(found)
                island.extend(found)
            islands.append(island)
    return islands


def _pays_for_copies(island: Sequence[Node], outputs: set[Tensor]) -> bool:
    inside = set(island)
    border = [t for node in island for t in node.inputs if t.value is None and t.producer not in inside]
    border += [
        t for node in island for t in node.outputs if t in outputs or not inside.issuperset(t.consumers)
    ]
    work = sum(typical(multiply_accumulates(node) + _ELEMENT_COST * node.output.type.size) for node in island)
    return work > _TRIP_COST + _BYTE_COST * typical(byte_count(border))


def _cut(graph: Graph, nodes: Sequence[Node], owners: Mapping[Node, str]) -> list[Part]:
    """Order the nodes so that each backend does all that it can before another takes over."""
    waiting: dict[Node, int] = {}
    followers: dict[Node, list[int]] = collections.defaultdict(list)
    ready: dict[str, list[int]] = collections.defaultdict(list)
    for position, node in enumerate(nodes):
        needed = list(node.inputs)
        if graph.measured:
            needed += [graph.measured[size] for size in node_symbols([node]) if size in graph.measured]
        before = {tensor.producer for tensor in needed if tensor.producer and tensor.producer is not node}
        waiting[node] = len(before)
        for producer in before:
            followers[producer].append(position)
        if not before:
            ready[owners[node]].append(position)
    parts: list[Part] = []
    while any(ready.values()):
        # Host work goes first, as it may let the next segment reach further.
        owner = HOST if ready[HOST] else min((queue[0], name) for name, queue in ready.items() if queue)[1]
        batch = []
        while ready[owner]:
            node = nodes[heapq.heappop(ready[owner])]
            batch.append(node)
            for position in followers[node]:
                waiting[nodes[position]] -= 1
                if not waiting[nodes[position]]:
                    heapq.heappush(ready[owners[nodes[position]]], position)
        parts += [Part(HOST, [node]) for node in batch] if owner == HOST else [Part(owner, batch)]
    return parts


def segment_graph(
    nodes: Sequence[Node],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    measured: Mapping[Expr, Tensor],
) -> Graph:
    """The nodes as a graph of their own. Each of its outputs is a different result of one of them."""
    graph = Graph()
    copies = {tensor: Tensor(tensor.type, tensor.name) for tensor in inputs}
    graph.inputs = {f"input{place}": copies[tensor] for place, tensor in enumerate(inputs)}
    for node in nodes:
        for tensor in node.inputs:
            if tensor not in copies:
                copies[tensor] = Tensor(tensor.type, tensor.name, tensor.value)
        copy = Node(node.op, [copies[tensor] for tensor in node.inputs], [], node.origins)
        copy.outputs = [Tensor(tensor.type, tensor.name, producer=copy) for tensor in node.outputs]
        copies.update(zip(node.outputs, copy.outputs))
    graph.outputs = {f"output{place}": copies[tensor] for place, tensor in enumerate(outputs)}
    graph.measured = {size: copies[tensor] for size, tensor in measured.items()}
    graph.prune()
    return graph
