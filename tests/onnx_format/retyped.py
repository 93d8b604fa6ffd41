"""ONNX's node tests again, with float64 or uint64 wherever an operator's schema allows it."""

import contextlib
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnx_format.node_cases import REFUSED, node_cases
from onnx_format.sketch import session

# The schema's name for each wide type, and the types of the inputs that it replaces.
_WIDE = {
    "float64": ("tensor(double)", ("float32", "float64")),
    "uint64": ("tensor(uint64)", ("float32", "int32", "int64", "uint8", "uint64")),
}
# Inputs that are sizes, positions or exponents, whatever their type. They keep their values.
_COUNTS = {("OneHot", "indices"), ("OneHot", "depth"), ("Pow", "Y"), ("Resize", "roi"), ("BitShift", "Y")}


class Retyped(NamedTuple):
    """`feeds` are for weldnn. The peers get `wide_feeds`: the same values, with no narrow type left."""

    name: str
    model: onnx.ModelProto
    feeds: dict
    wide_feeds: dict

    @property
    def operator(self):
        return self.model.graph.node[0].op_type

    def data(self, feeds):
        """The model, with the input types of these feeds."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for info in model.graph.input:
            info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feeds[info.name].dtype)
        for info in model.graph.output:
            info.ClearField("type")
        return model.SerializeToString()

    def peer_results(self):
        """From ONNX's reference code and from ONNX Runtime. Each lacks some operators in these types."""
        for peer in (ReferenceEvaluator, session):
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield peer(self.data(self.wide_feeds)).run(None, self.wide_feeds)


def _with_every_digit(array, dtype, random):
    """Values that no narrower type holds. Floats stay near the case's own, which suit its operator."""
    if dtype == "uint64":
        return np.asarray(random.integers(0, 2**64, array.shape, np.uint64))
    return np.asarray(array * random.uniform(1, 1 + 1e-8, array.shape), np.float64)


def retyped_cases(dtype):
    """Each case of one node with all its eligible inputs in `dtype`, then with each float group of them."""
    random, (schema_name, replaced) = np.random.default_rng(0), _WIDE[dtype]
    for case in node_cases():
        (node, *others), values = case.model.graph.node, case.data_sets[0][0]
        values = [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]
        is_plain = all(isinstance(value, np.ndarray | np.generic) for value in values)
        has_subgraph = any(attribute.g.node for attribute in node.attribute)
        # The types of a BitCast must be of one size.
        if node.op_type == "BitCast":
            continue
        if others or node.domain or case.name in REFUSED or has_subgraph or not is_plain:
            continue
        feeds = {info.name: np.asarray(value) for info, value in zip(case.model.graph.input, values)}
        (opset,) = (entry.version for entry in case.model.opset_import if not entry.domain)
        parameters = onnx.defs.get_schema(node.op_type, opset).inputs
        # The wide values, for each set of inputs that must share a type.
        groups = {}
        for position, name in enumerate(node.input):
            parameter = parameters[min(position, len(parameters) - 1)]
            if name and schema_name in parameter.types and feeds[name].dtype.name in replaced:
                is_count = (node.op_type, parameter.name) in _COUNTS
                value = np.abs(feeds[name]) if is_count else _with_every_digit(feeds[name], dtype, random)
                groups.setdefault(parameter.type_str, {})[name] = np.asarray(value, dtype)
        wide = {name: value for group in groups.values() for name, value in group.items()}
        if wide:
            yield Retyped(case.name, case.model, feeds | wide, feeds | wide)
        for group in groups.values() if len(groups) > 1 and dtype == "float64" else ():
            widened = feeds | {name: feeds[name].astype(dtype) for name in wide}
            yield Retyped(f"{case.name}, only {'+'.join(group)}", case.model, feeds | group, widened | group)
