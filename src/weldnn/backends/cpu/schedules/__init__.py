"""Chooses the schedule of each fused group, and which convolutions in a row share a kernel, by cost."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules import matmul, pipeline, products, winograd
from weldnn.backends.cpu.schedules.attention import attention_kernel, is_attention
from weldnn.backends.cpu.schedules.base import Kernel
from weldnn.backends.cpu.schedules.generic import generic_kernel
from weldnn.backends.cpu.schedules.products import Product
from weldnn.graph import Graph, Node, Tensor
from weldnn.plan.fusion import fuse

_LONGEST_CHAIN = 5


class Candidate(Protocol):
    cost: float

    def kernel(self) -> Kernel: ...


@dataclass(frozen=True)
class Schedule:
    """`refusal` says why a node does not fit.

    `candidates` are the ways to run a chain of nodes that all do.
    """

    refusal: Callable[[Node], str | None]
    candidates: Callable[[Sequence[Product], int], Iterator[Candidate]]


def _pipelines(chain: Sequence[Product], threads: int) -> Iterator[Candidate]:
    yield pipeline.Pipeline(chain, threads, by_channels=False)
    if pipeline.Pipeline.can_share_channels(chain):
        yield pipeline.Pipeline(chain, threads, by_channels=True)


def _matrix_products(chain: Sequence[Product], threads: int) -> Iterator[Candidate]:
    if len(chain) == 1:
        yield matmul.MatrixProduct(chain[0], threads)


def _winograd(chain: Sequence[Product], threads: int) -> Iterator[Candidate]:
    if len(chain) == 1 and chain[0].dot is chain[0].isa.float_dot:
        yield from (winograd.Winograd(chain[0], threads, size) for size in winograd.POINTS)


SCHEDULES = (
    Schedule(matmul.refusal, _matrix_products),
    Schedule(pipeline.refusal, _pipelines),
    Schedule(winograd.refusal, _winograd),
)


def _is_tuned(node: Node) -> bool:
    return products.refusal(node) is None and any(schedule.refusal(node) is None for schedule in SCHEDULES)


def _reads_once(node: Node, tensor: Tensor) -> bool:
    """Tuned schedules copy their data into a buffer, unless they can read it as it lies."""
    return _is_tuned(node) and tensor not in node.inputs[2:]


def choose_kernels(graph: Graph, isa: InstructionSet, threads: int) -> list[Kernel]:
    kernels: list[Kernel] = []
    run: list[Product] = []
    groups = collections.deque(fuse(graph, _reads_once))
    while groups:
        is_fused = is_attention(list(itertools.islice(groups, 3)), threads)
        group = groups.popleft()
        product = Product(group, isa) if _is_tuned(group.anchor) and not is_fused else None
        if run and not (product and pipeline.can_follow(run[-1], product)):
            kernels += _cheapest_cut(run, threads)
            run = []
        if product:
            run.append(product)
        elif is_fused:
            kernels.append(attention_kernel([group, groups.popleft(), groups.popleft()], isa, threads))
        else:
            kernels.append(generic_kernel(group, isa))
    return kernels + _cheapest_cut(run, threads)


def _cheapest_cut(run: list[Product], threads: int) -> list[Kernel]:
    """Cut layers that could all follow each other into the chains that cost least."""
    best: list[tuple[float, list[Candidate]]] = [(0, [])]
    for stop in range(1, len(run) + 1):
        options = [
            (best[start][0] + candidate.cost, [*best[start][1], candidate])
            for start in range(max(stop - _LONGEST_CHAIN, 0), stop)
            for schedule in SCHEDULES
            if all(schedule.refusal(product.node) is None for product in run[start:stop])
            for candidate in schedule.candidates(run[start:stop], threads)
        ]
        best.append(min(options, key=lambda option: option[0]))
    return [candidate.kernel() for candidate in best[-1][1]]
