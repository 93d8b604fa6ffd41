"""What schedules take and give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from weldnn.backends.gpu.target import GpuTarget
from weldnn.codegen.dialects import CUDA, OPENCL, OPENCL_EXTENSIONS, Dialect
from weldnn.codegen.wide import GpuConstant, WideWriter
from weldnn.expr import BOOL, Dim, DType, Expr, as_expr, minimum, transform
from weldnn.graph import Tensor, typical
from weldnn.plan.groups import Group, Store, Work
from weldnn.plan.memory import Role

_Result = TypeVar("_Result")
# Wait for the last kernel's end, and then let the next one start.
_AWAIT_INPUTS = 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")'


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """One group, or several neighbours that a schedule takes together."""

    groups: tuple[Group, ...]
    target: GpuTarget
    # What all the tasks of a graph share: packed constants by tensor and layout, and rankings by key.
    shared: dict[Any, Any]
    # The size that each free dimension is expected to have, which is what schedules are chosen and tuned for.
    expected: Mapping[Expr, int]
    _derived: dict[Any, Any] = field(default_factory=dict, init=False)

    def over(self, groups: Sequence[Group]) -> Task:
        """A task for other groups of the same graph."""
        return Task(tuple(groups), self.target, self.shared, self.expected)

    def typical(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        return typical(transform(size, lambda node: as_expr(self.expected.get(node, node))))

    def derived(self, analysis: Callable[[Task], _Result]) -> _Result:
        """`analysis(self)`, made once: each of hundreds of candidates needs it."""
        if analysis not in self._derived:
            self._derived[analysis] = analysis(self)
        return self._derived[analysis]

    @functools.cached_property
    def work(self) -> list[Work]:
        return [work for group in self.groups for work in group.work()]

    @functools.cached_property
    def key(self) -> str:
        """Equal for tasks that differ only in their weights and scales, in whatever model."""
        parts = [
            (node.op.name, *(getattr(node.op, name, None) for name in ("window", "axes", "axis")))
            + tuple((str(tensor.type), tensor.value is None) for tensor in (*node.inputs, *node.outputs))
            for group in self.groups
            for node in group.nodes
        ]
        return xxhash.xxh3_64_hexdigest(repr(parts).encode())

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that are stored: those that do not just pass from one of the groups to the next."""
        return [
            tensor for group in self.groups for tensor in group.outputs if not self.is_private(tensor, group)
        ]

    def is_private(self, tensor: Tensor, group: Group) -> bool:
        following = self.groups[self.groups.index(group) + 1 :]
        is_result = group.accessors.views[tensor].buffer.role is Role.ARGUMENT
        return bool(following) and not is_result and tensor.consumers == [following[0].anchor]

    def packed(
        self, key: Any, dtype: DType, pack: Callable[[], np.ndarray], image: bool = False
    ) -> GpuConstant:
        if key not in self.shared:
            value = np.ascontiguousarray(pack(), dtype.numpy)
            self.shared[key] = GpuConstant(
                value, dtype, image and value.nbytes <= 16 * self.target.image_pixels
            )
        return self.shared[key]

    def writer(self, threads: int) -> WideWriter:
        return WideWriter(dialect_for(self.target), threads)


class GpuKernel(NamedTuple):
    """A task's second kernel names the first of the groups that it stands for."""

    writer: WideWriter
    work_groups: Dim
    first_group: int = 0


class Schedule(NamedTuple):
    """`validate` gives the reason for a refusal. `cost` guesses the cycles that one of `candidates` takes."""

    name: str
    validate: Callable[[Task], str | None]
    candidates: Callable[[Task], Iterable[Any]]
    cost: Callable[[Task, Any], float]
    emit: Callable[[Task, Any], list[GpuKernel]]


@functools.cache
def dialect_for(target: GpuTarget) -> Dialect:
    dialect = CUDA if target.language == "cuda" else OPENCL
    for extension, (prelude, spellings) in OPENCL_EXTENSIONS.items():
        if extension in target.extensions:
            dialect = dialect.extended(prelude, **spellings)
    if not target.is_cpu:
        dialect = dialect.extended(unroll="#pragma unroll {0}")
    if target.overlaps_launches:
        dialect = dialect.extended(
            await_inputs=_AWAIT_INPUTS,
            prefetch='asm volatile("prefetch.global.L2 [%0];" :: "l"({0}))',
        )
    return replace(dialect.with_ptx(target.architecture), flushes_denormals=target.flushes_denormals)


class Clamped(NamedTuple):
    """A position that is always safe to read at, and whether it is the one that was asked for."""

    position: Expr
    is_inside: Expr


def clamped(writer: WideWriter, position: Dim, extent: Dim) -> Clamped:
    """Grids are rounded up, so threads past the end repeat the last position and store nothing."""
    is_inside = as_expr(as_expr(position) < extent, BOOL)
    if is_inside == 1:
        return Clamped(as_expr(position), is_inside)
    nearest = minimum(position, extent - 1)
    return Clamped(writer.bind(writer(nearest), (0, max(nearest.high, 0))), is_inside)


def run_of(writer: WideWriter, number: Dim, width: int, extent: Dim) -> list[Clamped]:
    """The `number`th run of `width` positions along an axis. Whole runs stay visibly aligned."""
    if extent % width == 0:
        start, is_inside = clamped(writer, writer.opaque(number), extent // width)
        return [Clamped(start * width + step, is_inside) for step in range(width)]
    start = writer.opaque(number) * width
    return [clamped(writer, start + step, extent) for step in range(width)]


def store_inside(writer: WideWriter, stores: Sequence[tuple[Expr, list[Store]]]) -> None:
    """Make each list of stores under its condition."""
    writer.together(store.value for _, part in stores for store in part)
    by_condition: dict[Expr, list[Store]] = {}
    for condition, part in stores:
        by_condition.setdefault(condition, []).extend(part)
    for condition, part in by_condition.items():
        if condition != 0:
            writer.store_all(part, condition)
