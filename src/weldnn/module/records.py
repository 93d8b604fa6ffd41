"""The compiled module: all that the runtime needs of a model, and all that the compiler gives it.

A module is a program of steps over numbered slots. A step is a segment, which one backend runs from its
artifact, or an operator that the host runs in NumPy, with programs of its own for branches and loop bodies.
Nothing in it depends on the version of Python or on the thread count.
"""

from typing import Any

import msgspec
import numpy as np

from weldnn.interface import Interface, numpy_type
from weldnn.module.artifact import Artifact
from weldnn.module.formulas import Formulas
from weldnn.module.guards import Guards, Probe


class Constant(msgspec.Struct, tag=True):
    """An array in a blob of the module's first artifact."""

    blob: str
    dtype: np.dtype
    shape: tuple[int, ...]


class FreeAxis(msgspec.Struct, array_like=True):
    """An axis of one of several tensors, off which the size of a free dimension can be read."""

    tensor: int
    axis: int
    symbol: str
    minimum: int


class Types(msgspec.Struct):
    """The element types and shapes of several tensors. `sizes` has all their axes, one after another."""

    dtypes: list[np.dtype]
    ranks: list[int]
    sizes: Formulas
    free_axes: list[FreeAxis]


class Conditions(msgspec.Struct):
    """What compiled code assumes of the free dimensions, and what to say if that does not hold."""

    tests: Formulas
    messages: list[str]


class KernelRecord(msgspec.Struct):
    """The part of a `reports.Kernel` that does not depend on sizes."""

    number: int
    schedule: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]
    outputs: tuple[str, ...]
    sources: tuple[int, ...]
    stopped: str
    # The branches and loops around it, within its segment.
    depth: int


class Refusal(msgspec.Struct, frozen=True):
    """Nodes that a preferred backend did not get."""

    backend: str
    operator: str
    reason: str
    nodes: tuple[str, ...]


class Report(msgspec.Struct):
    """What `model.plan` shows of a step.

    `work` has the multiply-accumulates and bytes of each kernel in turn.
    """

    backend: str
    kernels: list[KernelRecord]
    work: Formulas
    refusals: list[Refusal]


class Step(msgspec.Struct, tag=True):
    """Takes the values in some slots and fills others. After it, the `spent` slots are no longer needed."""

    inputs: list[int]
    outputs: list[int]
    spent: list[int]
    output_types: Types
    report: Report


class Segment(Step):
    artifact: int
    symbols: list[str]
    has_host_operators: bool
    # Whether anything outside needs the sizes that it measures, and the outputs whose shapes have them.
    gives_sizes: bool
    measured_outputs: list[int]


class HostCall(Step):
    operator: "Instance"
    conditions: Conditions


class Program(msgspec.Struct, tag=True):
    """The inputs have the first slots."""

    input_names: list[str]
    output_names: list[str]
    input_types: Types
    conditions: Conditions
    constants: dict[int, Constant]
    steps: list[Segment | HostCall]
    outputs: list[int]


class Instance(msgspec.Struct, tag=True):
    """A host operator, or a dataclass among its fields."""

    module: str
    name: str
    fields: "dict[str, Field]"


class ElementType(msgspec.Struct, tag=True):
    dtype: np.dtype


class Sequence(msgspec.Struct, tag=True):
    items: "list[Field]"


Field = Program | Instance | Constant | ElementType | Sequence | str | bool | int | float | None


class Variable(msgspec.Struct):
    """State that a run carries over to the next. `graph.State` explains the fields."""

    key: tuple[str | int, ...]
    may_restart: bool
    initial: Constant


class Feedback(msgspec.Struct):
    """An output that the runtime gives to the next run as an input. At first that is zeros of `first_shape`.

    A size there is a number, or that of an axis of another input. The shape is None if the rank is free.
    """

    output: str
    input: str
    first_shape: list[int | Probe] | None


class Append(msgspec.Struct):
    """Caches of one shape that feed back, and that the program appends to in place, on `axis`.

    Their buffers follow the caller's inputs, and are also the `outputs`. `compiler/appending.py` explains it.
    """

    inputs: list[str]
    outputs: list[str]
    axis: int
    # How many entries a run leaves.
    length: Formulas
    # The free dimensions that the runtime sets: the buffers' size, and how many entries it may not write.
    capacity: str
    protected: str
    # The output that tells where the new entries went, if data decides that.
    starts: str | None


class Module(msgspec.Struct):
    """Without a program, it waits for the inputs of a run, and perhaps for the value of `needed_value`."""

    interface: Interface
    # The tuning level, and the digest of each file of external data, that it was compiled with.
    tune: str
    external: dict[str, str | None]
    program: Program | None = None
    variables: list[Variable] = []
    artifacts: list[Artifact] = []
    guards: Guards = msgspec.field(default_factory=Guards)
    needed_value: str | None = None
    # Why runs compile, if they do: there is no program yet, or it has sizes compiled in.
    deferred: str = ""
    feedback: list[Feedback] = []
    appends: list[Append] = []

    def array(self, constant: Constant) -> np.ndarray:
        array = np.frombuffer(self.artifacts[0].blobs[constant.blob], constant.dtype).reshape(constant.shape)
        array.flags.writeable = False
        return array


def encode(module: Module) -> bytes:
    """All but the blobs, which the artifacts must not have."""
    return msgspec.msgpack.encode(module, enc_hook=_plain)


def _plain(value: Any) -> Any:
    return value.name if isinstance(value, np.dtype) else value.item()


def decode(content: bytes | msgspec.Raw) -> Module:
    return msgspec.msgpack.decode(content, type=Module, dec_hook=lambda _, name: numpy_type(name))
