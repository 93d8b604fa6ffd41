"""Random numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from weldnn.expr import FLOAT32, INT32, DType, float_type
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.scope import GENERATOR, OnnxScope
from weldnn.formats.onnx.tensors import element_type
from weldnn.graph import Graph, Shape, State, Tensor, require
from weldnn.ops import random
from weldnn.ops.elementwise import Where
from weldnn.runtime.state import GENERATOR_KEY

_Results = TypeVar("_Results")


def add_generator(scope: OnnxScope) -> None:
    """Give the main graph the hidden input that all its draws start from."""
    scope.names[GENERATOR] = Tensor(random.GENERATOR)


def keep_generator(graph: Graph, generator: Tensor) -> None:
    """Make the generator a state, if any node that the outputs need draws from it."""
    if any(generator in node.inputs for node in graph.nodes()):
        name = generator.name = "random state"
        while name in graph.inputs or name in graph.outputs:
            name += "'"
        graph.inputs[name], graph.outputs[name] = generator, random.advanced(graph, generator)
        graph.states.append(State(name, name, np.zeros(2, np.int64), GENERATOR_KEY))


def drawing_anew(body: Callable[..., _Results]) -> Callable[..., _Results]:
    """A loop's body, whose first input is the trip's number, with a generator for each trip."""

    def add_trip(scope: OnnxScope, inputs: Sequence[Any]) -> _Results:
        generator = random.for_trip(scope.graph, scope.names[GENERATOR], inputs[0])
        return body(dataclasses.replace(scope, names=scope.names.new_child({GENERATOR: generator})), inputs)

    return add_trip


def _key(node: OnnxNode) -> Tensor:
    own_seed = node.integer("seed", None) if node.kind == "Dropout" else node.number("seed", None)
    return random.node_key(node.graph, node.scope.names[GENERATOR], node.scope.model.path, own_seed)


def _result_type(node: OnnxNode, default: DType) -> DType:
    return element_type(node.integer("dtype")) if "dtype" in node.attributes else default


def _shape_and_type(node: OnnxNode) -> tuple[Shape, DType]:
    if node.kind.endswith("Like"):
        return node[0].shape, _result_type(node, node[0].dtype)
    return node.integers("shape"), _result_type(node, FLOAT32)


@converts("RandomNormal", "RandomNormalLike")
def normal(node: OnnxNode) -> Tensor:
    layer = random.RandomNormal(*_shape_and_type(node), node.number("mean", 0.0), node.number("scale", 1.0))
    return node.add(layer, _key(node))


@converts("RandomUniform", "RandomUniformLike")
def uniform(node: OnnxNode) -> Tensor:
    layer = random.RandomUniform(*_shape_and_type(node), node.number("low", 0.0), node.number("high", 1.0))
    return node.add(layer, _key(node))


def _is_hit(node: OnnxNode, probability: Tensor) -> Tensor:
    """For each element of the node's first input, true with this probability."""
    draws = node.add(random.RandomUniform(node[0].shape, float_type(probability.dtype)), _key(node))
    return node.apply("less", draws, node.cast(probability, draws.dtype))


@converts("Bernoulli")
def bernoulli(node: OnnxNode) -> Tensor:
    return node.cast(_is_hit(node, node[0]), _result_type(node, node[0].dtype))


@converts("Multinomial")
def multinomial(node: OnnxNode) -> Tensor:
    count = node.integer("sample_size", 1)
    return random.multinomial(node.graph, _key(node), node[0], count, _result_type(node, INT32))


def training_dropout(node: OnnxNode) -> list[Tensor]:
    """The input with some elements dropped and the rest scaled up, and the mask of those that stay."""
    source = node.widened(node[0])
    ratio = node.cast(node.as_scalar(node.optional(1) or node.graph.constant(0.5, FLOAT32)), source.dtype)
    if ratio.value is not None:
        require(0 <= ratio.value.item() < 1, f"the ratio is {ratio.value}, wanted 0 or more and less than 1")
    is_kept = node.apply("not", _is_hit(node, ratio))
    scaled = node.apply("divide", source, node.apply("subtract", 1.0, ratio))
    result = node.add(Where(), is_kept, scaled, node.graph.constant(0, source.dtype))
    return [node.cast(result, node[0].dtype), is_kept]
