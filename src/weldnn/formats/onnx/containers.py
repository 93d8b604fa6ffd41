"""A model's inputs and outputs that are more than one tensor. `runtime/containers.py` is the other side."""

from __future__ import annotations

import numpy as np

from weldnn.expr import INT64
from weldnn.formats.onnx import branches, structures
from weldnn.formats.onnx.scope import OnnxScope
from weldnn.formats.onnx.tensors import supported_type
from weldnn.formats.onnx.values import AnyValue, Listed, PartialShape, TensorSequence
from weldnn.graph import Tensor, require
from weldnn.interface import Content, TensorInfo, part_names


def sequence_input(
    scope: OnnxScope, info: TensorInfo, data: Tensor, shapes: Tensor, ranks: np.ndarray | None
) -> AnyValue:
    """`ranks` are those of the elements, which are given where those do not have the declared shape."""
    known: list[PartialShape]
    if ranks is None:
        known = [tuple(size if isinstance(size, int) else None for size in info.shape or ())]
    else:
        known = [(None,) * rank for rank in ranks.tolist()]
    return structures.packed(scope.graph, data, shapes, tuple(known)) if known else Listed(data.dtype)


def add_output(scope: OnnxScope, info: TensorInfo, value: AnyValue) -> TensorInfo:
    """Add the parts of an output to the graph, and give what is known of it."""
    forms = [structures.form_of(option) for option in structures.options_of(value)]
    present = [form for form in forms if form.kind is not structures.Kind.ABSENT]
    dtype = present[0].dtype if present else supported_type(info.dtype)

    def parts(inner: OnnxScope, option: AnyValue) -> list[Tensor]:
        if isinstance(option, TensorSequence):
            content, elements = Content.SEQUENCE, option
        elif isinstance(option, Tensor):
            content, elements = Content.TENSOR, Listed(dtype, (option,))
        else:
            content, elements = Content.NOTHING, Listed(dtype)
        whole = structures.as_packed(inner.graph, elements)
        return [whole.data, whole.shapes, inner.graph.constant(content, INT64)]

    for name, tensor in zip(part_names(info.name), branches.for_each_option(scope, parts, value, merge=True)):
        require(name not in scope.names, f"a tensor is named {name!r}, like a part of output {info.name!r}")
        scope.graph.outputs[name] = tensor
    shapes = structures.sequence_form(*present).shapes if present else ()
    return TensorInfo(
        info.name,
        tuple(size if isinstance(size, int) else None for size in shapes[0]) if len(shapes) == 1 else None,
        dtype.numpy,
        is_sequence=info.is_sequence or any(form.key is structures.Kind.SEQUENCE for form in present),
        is_optional=info.is_optional or len(present) < len(forms),
    )
