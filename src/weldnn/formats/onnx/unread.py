"""Refuses the attributes and inputs of a node that are set, but that its converter did not read."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto

from weldnn.errors import UnsupportedModelError
from weldnn.formats.onnx.functions import Signature
from weldnn.formats.onnx.node import Node

_FLOAT8_ONLY = "it applies only to float8 results, which are refused"
_PADS: dict[str | int, str] = {"pads": "auto_pad overrides it, as in ONNX Runtime"}
# For each operator: the attributes, by name, and inputs, by position, that may go unread, and why.
_HARMLESS: dict[str, dict[str | int, str]] = {
    "AveragePool": _PADS,
    "BatchNormalization": {"momentum": "it applies only in training mode"},
    "Cast": {"saturate": _FLOAT8_ONLY, "round_mode": _FLOAT8_ONLY},
    "CastLike": {"saturate": _FLOAT8_ONLY, "round_mode": _FLOAT8_ONLY},
    "Dropout": dict.fromkeys(("ratio", "seed", 1), "nothing is dropped outside training mode"),
    "LpPool": _PADS,
    "MaxPool": {**_PADS, "storage_order": "it applies only to the indices"},
    "Pad": dict.fromkeys(("value", 2), "it applies only where constant mode adds a border"),
    "QuantizeLinear": {"saturate": _FLOAT8_ONLY},
    "Resize": {1: "the region applies only to tf_crop_and_resize"},
    "TopK": {"sorted": "it allows any order, and a sorted one is among those"},
    "com.microsoft.QLinearAveragePool": _PADS,
}
# The standard's function bodies take a value that they do not know for one that they do, or for the default.
_REDUCTIONS = (b"none", b"sum", b"mean")
_CHOICES: dict[tuple[str, str], tuple[Any, ...]] = {
    ("AffineGrid", "align_corners"): (0, 1),
    ("Attention", "is_causal"): (0, 1),
    ("Attention", "qk_matmul_output_mode"): (0, 1, 2, 3),
    ("BlackmanWindow", "periodic"): (0, 1),
    ("CausalConvWithState", "activation"): (b"none", b"silu", b"swish"),
    ("GeGLU", "approximate"): (b"none", b"tanh"),
    ("HammingWindow", "periodic"): (0, 1),
    ("HannWindow", "periodic"): (0, 1),
    ("LinearAttention", "update_rule"): (b"linear", b"gated", b"delta", b"gated_delta"),
    ("NegativeLogLikelihoodLoss", "reduction"): _REDUCTIONS,
    ("RotaryEmbedding", "interleaved"): (0, 1),
    ("SoftmaxCrossEntropyLoss", "reduction"): _REDUCTIONS,
}


def _is_default(signature: Signature | None, attribute: AttributeProto) -> bool:
    defaults = signature.defaults if signature else {}
    return attribute.name in defaults and defaults[attribute.name] == _value(attribute)


def _value(attribute: AttributeProto) -> Any:
    return onnx.helper.get_attribute_value(attribute)


def _refuse(parts: list[str]) -> None:
    if parts:
        raise UnsupportedModelError(" and ".join(parts))


def check_converted(node: Node, signature: Signature | None) -> None:
    """To be called once the node's converter has returned."""
    if len(node.read) == len(node.attributes) + len(node.values):
        return
    excused = node.read.union(_HARMLESS.get(node.kind, ()))
    parts = [
        f"the attribute {name!r}"
        for name, attribute in node.attributes.items()
        if name not in excused and not _is_default(signature, attribute)
    ]
    parts += [
        f"input {position}"
        for position, value in enumerate(node.values)
        if value is not None and position not in excused
    ]
    _refuse(parts)


def check_standard_call(node: Node, signature: Signature) -> None:
    """For an operator that runs as the function that the standard gives it."""
    for name, attribute in node.attributes.items():
        choices = _CHOICES.get((node.kind, name))
        if choices or attribute.type == AttributeProto.STRING:
            value = _value(attribute)
            if value not in (choices or ()) and not _is_default(signature, attribute):
                shown = value.decode(errors="replace") if isinstance(value, bytes) else value
                raise UnsupportedModelError(f"the value {shown!r} of the attribute {name!r}")


def check_local_call(node: Node, function: FunctionProto) -> None:
    """For a call of one of the model's own functions, whose body says what each declared attribute does."""
    declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
    _refuse([f"the attribute {name!r}" for name in node.attributes if name not in declared])
