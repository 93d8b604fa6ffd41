"""Chooses the schedule of each fused group, and which convolutions in a row share a kernel, by cost."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules import layer, matmul, patches, pipeline, pooling, winograd
from weldnn.backends.cpu.schedules.attention.quantized import attention_kernel, is_attention
from weldnn.backends.cpu.schedules.base import ScheduledKernel
from weldnn.backends.cpu.schedules.generic import generic_kernel
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.workload import Workload
from weldnn.graph import Graph, HostOperator, Node, Procedure, Tensor
from weldnn.ops.control import ControlFlow
from weldnn.ops.convolution import Convolution
from weldnn.plan.fusion import fuse
from weldnn.plan.groups import Group
from weldnn.plan.schedule import Choice, Schedule, rank

_LONGEST_CHAIN = 5

# Consecutive layers, each the only consumer of the one before, which could share a kernel.
Chain: TypeAlias = Sequence[Layer]


class Candidate(Protocol):
    workload: Workload

    def kernel(self) -> ScheduledKernel: ...


def _schedule(
    name: str, refusal: Callable[[Node], str | None], candidates: Callable[[Chain], Iterable[Candidate]]
) -> Schedule[Chain, ScheduledKernel]:
    return Schedule(
        name,
        refusal=lambda chain: next(filter(None, (refusal(each.node) for each in chain)), None),
        candidates=candidates,
        cost=lambda chain, candidate: candidate.workload.cost(chain[0].isa.tuning),
        emit=lambda _, candidate: candidate.kernel(),
    )


def _pipelines(chain: Chain) -> Iterable[Candidate]:
    return (
        [pooling.LonePool(chain[0])]
        if isinstance(chain[0], pooling.PoolLayer)
        else pipeline.candidates(chain)
    )


def _matrix_unit_refusal(node: Node) -> str | None:
    if not isinstance(node.op, Convolution):
        return matmul.refusal(node)
    return "it has groups" if node.op.groups > 1 else matmul.refusal(node) and pipeline.refusal(node)


def _matrix_unit_candidates(chain: Chain) -> list[Candidate]:
    first, isa = chain[0], chain[0].isa
    if (
        not isa.matrix_unit
        or len(chain) > 1
        or first.microkernel not in (*isa.byte_kernels, *isa.bfloat_kernels)
    ):
        return []
    from weldnn.backends.cpu.schedules.amx.schedule import candidates

    return [*candidates(first)]


SCHEDULES = (
    _schedule("matmul", matmul.refusal, matmul.candidates),
    _schedule("row pipeline", lambda node: pooling.refusal(node) and pipeline.refusal(node), _pipelines),
    _schedule("patches", patches.refusal, lambda chain: [patches.PatchMatmul(chain[0])]),
    _schedule("winograd", winograd.refusal, winograd.candidates),
    _schedule("amx", _matrix_unit_refusal, _matrix_unit_candidates),
)


def _is_tuned(node: Node) -> bool:
    # The row pipeline takes all that Winograd's schedule does.
    return layer.refusal(node) is None and None in (
        each.refusal(node) for each in (matmul, pipeline, patches)
    )


def _reads_once(node: Node, tensor: Tensor) -> bool:
    """Tuned schedules copy their data into a buffer, unless they can read it in place."""
    if node.op.name in ("WeightOnlyMatMul", "Attention"):
        return tensor is node.inputs[0]
    return _is_tuned(node) and tensor not in node.inputs[2:]


def _fused_operator(group: Group, isa: InstructionSet) -> ScheduledKernel | None:
    """Few models have these operators, so their schedules are imported on demand."""
    if group.anchor.op.name == "WeightOnlyMatMul":
        from weldnn.backends.cpu.schedules import packed_codes, weight_only

        return (
            None if packed_codes.refusal(group.anchor, isa) else weight_only.WeightOnly(group, isa).kernel()
        )
    if group.anchor.op.name == "Attention":
        from weldnn.backends.cpu.schedules.attention import choice, operands

        return None if operands.refusal(group.anchor) else choice.attention_kernel(group, isa)
    if group.anchor.op.is_update and not group.siblings:
        from weldnn.backends.cpu.schedules.updates import update_kernel

        return update_kernel(group, isa)
    return None


def choose_kernels(graph: Graph, isa: InstructionSet) -> list[ScheduledKernel | Group]:
    """The kernels in order, and among them the groups of the branches and the loops."""
    kernels: list[ScheduledKernel | Group] = []
    chain: list[Layer] = []
    groups = collections.deque(fuse(graph, _reads_once))
    while groups:
        is_fused = is_attention(list(itertools.islice(groups, 3)))
        group = groups.popleft()
        tuned = Layer(group, isa) if _is_tuned(group.anchor) and not is_fused else None
        if chain and pooling.refusal(group.anchor) is None:
            pool = pooling.PoolLayer(group, isa)
            tuned = pool if pipeline.can_follow(chain[-1], pool) else None
        if chain and not (tuned and pipeline.can_follow(chain[-1], tuned)):
            kernels += _cheapest_partition(chain)
            chain = []
        if tuned:
            chain.append(tuned)
        elif is_fused:
            kernels.append(attention_kernel([group, groups.popleft(), groups.popleft()], isa).unless_empty())
        elif isinstance(group.anchor.op, ControlFlow):
            kernels.append(group)
        elif isinstance(group.anchor.op, HostOperator):
            from weldnn.backends.cpu.schedules import measuring

            kernels += measuring.kernels(group)
        elif kernel := _fused_operator(group, isa):
            kernels.append(kernel)
        elif isinstance(group.anchor.op, Procedure):
            from weldnn.backends.cpu.schedules import procedures

            kernels += filter(None, [procedures.schedule(group, groups, isa)])
        else:
            kernels.append(generic_kernel(group, isa))
    return [*kernels, *_cheapest_partition(chain)]


def _cheapest_partition(chain: Chain) -> list[ScheduledKernel]:
    """Split a chain into the kernels that cost least together, by dynamic programming over its prefixes."""
    best: list[tuple[float, list[tuple[Chain, Choice[Chain, ScheduledKernel]]]]] = [(0, [])]
    for stop in range(1, len(chain) + 1):
        options = [
            (best[start][0] + choice.cost, [*best[start][1], (chain[start:stop], choice)])
            for start in range(max(stop - _LONGEST_CHAIN, 0), stop)
            for choice in rank(chain[start:stop], SCHEDULES)[:1]
        ]
        best.append(min(options, key=lambda option: option[0]))
    return [choice.schedule.emit(layers, choice.parameters).unless_empty() for layers, choice in best[-1][1]]
