"""Graphs written as readers write them, and their results before and after the passes."""

import collections
import math

import numpy as np
from support import assert_close, random_array

from weldnn.backends.reference import evaluate_into
from weldnn.compiler.graph_source import GraphSource
from weldnn.expr import INT8, INT32, DType, as_dim, symbol
from weldnn.expr.evaluate import Evaluator
from weldnn.graph import Graph, Tensor
from weldnn.interface import QuantizationInfo
from weldnn.ops import movement
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Elementwise
from weldnn.ops.matmul import MatMul
from weldnn.ops.quantization import dequantize, quantize
from weldnn.ops.window import Window
from weldnn.passes import optimize
from weldnn.plan.symbols import pinned_copy
from weldnn.runtime.loading import load_source
from weldnn.runtime.options import LoadOptions


def window(size, stride=1, dilation=1, padding=0, rank=2):
    widths = (padding, padding) if isinstance(padding, int) else padding
    return Window((size,) * rank, (stride,) * rank, (dilation,) * rank, (widths,) * rank)


class Draft:
    """`draft.sigmoid(x)` adds an elementwise function. Numbers and arrays become constants."""

    def __init__(self, seed=0, free=False):
        self.graph, self.free = Graph(), free
        self.arrays = np.random.default_rng(seed)
        self.feeds, self.sizes = {}, {}

    def input(self, *shape, dtype=np.float32, value=None):
        """A size given as text, such as "5", is free if the draft is."""
        name = f"input{len(self.feeds)}"
        self.feeds[name] = (
            random_array(self.arrays, tuple(map(int, shape)), dtype) if value is None else value
        )
        self.sizes |= {f"n{size}": int(size) for size in shape if isinstance(size, str)}
        sizes = (symbol(f"n{size}") if self.free and isinstance(size, str) else int(size) for size in shape)
        return self.graph.input(
            name, tuple(sizes) or self.feeds[name].shape, DType.of(self.feeds[name].dtype)
        )

    def constant(self, *shape, dtype=np.float32):
        return self.graph.constant(random_array(self.arrays, shape, dtype))

    def add(self, op, *inputs):
        dtype = next(tensor.dtype for tensor in inputs if isinstance(tensor, Tensor))
        return self.graph.add(
            op, *(x if isinstance(x, Tensor) else self.graph.constant(x, dtype) for x in inputs)
        )

    def __getattr__(self, function):
        function = {"plus": "add"}.get(function, function)
        return lambda *inputs, parameters=(): self.add(Elementwise(function, parameters), *inputs)

    def clip(self, x, low=0.0, high=math.inf):
        return self.add(Elementwise("clip", (low, high)), x)

    def reshape(self, x, *shape):
        return movement.reshape(self.graph, x, shape)

    def transpose(self, x, *order):
        return movement.transpose(self.graph, x, order)

    def channels_last(self, x):
        return self.transpose(x, 0, *range(2, x.rank), 1)

    def channels_first(self, x):
        return self.transpose(x, 0, x.rank - 1, *range(1, x.rank - 1))

    def weighted(self, op, x, shape, unit=None):
        """A layer with random weights. With the `unit` of its input they are quantised, by powers of two."""
        axis = 1 if isinstance(op, MatMul) else 0
        channels, size = shape[axis], math.sqrt(shape[axis] / math.prod(shape))
        if unit is None:
            return self.add(op, x, random_array(self.arrays, shape) * size, self.constant(channels))
        scales = 2.0 ** (self.arrays.integers(-7, -5, channels) + round(math.log2(size)))
        weights = self.real(self.constant(*shape, dtype=np.int8), scales, 0, axis)
        bias = self.graph.constant(self.arrays.integers(-500, 500, channels), INT32)
        return self.add(op, x, weights, self.real(bias, scales * unit, 0))

    def convolve(self, x, channels, geometry=None, groups=1, kind=Convolution, unit=None):
        geometry = geometry or window(1, rank=x.rank - 2)
        return self.weighted(
            kind(geometry, groups), x, (channels, *geometry.size, x.shape[-1] // groups), unit
        )

    def convolve_first(self, x, *arguments, **options):
        """A convolution with channels first."""
        return self.channels_first(self.convolve(self.channels_last(x), *arguments, **options))

    def dense(self, x, channels, unit=None):
        return self.weighted(MatMul(), x, (x.shape[-1], channels), unit)

    def real(self, x, scale, zero_point, axis=0):
        return dequantize(self.graph, x, QuantizationInfo(tuple(np.ravel(scale)), (zero_point,), axis))

    def stored(self, x, scale, zero_point, dtype=INT8, axis=0):
        return quantize(self.graph, x, QuantizationInfo(tuple(np.ravel(scale)), (zero_point,), axis), dtype)

    def rounded(self, x, scale, zero_point, dtype=INT8):
        return self.real(self.stored(x, scale, zero_point, dtype), scale, zero_point)

    def output(self, *tensors):
        for tensor in tensors:
            self.graph.outputs[f"output{len(self.graph.outputs)}"] = tensor
        return self

    def size(self, size):
        return Evaluator(None, self.sizes).size(as_dim(size))

    def results(self, graph=None):
        """The outputs of the graph as it is written, or of another on the same inputs."""
        graph = graph or self.graph
        values = {graph.inputs[name]: array for name, array in self.feeds.items()}
        for node in graph.nodes():
            evaluate_into(values, node, self.sizes)
        return [values.get(tensor, tensor.value) for tensor in graph.outputs.values()]

    def optimized(self, **options):
        graph = pinned_copy(self.graph, {})
        optimize(graph, **options)
        assert [tensor.dtype for tensor in graph.outputs.values()] == [
            x.dtype for x in self.graph.outputs.values()
        ]
        return graph

    def check(self, tolerance=2e-5, steps=0, **options):
        """The passes keep the results. Gives the count of each operator that they leave."""
        graph = self.optimized(**options)
        assert all(map(self.size, graph.assumptions))
        for number, (actual, expected) in enumerate(zip(self.results(graph), self.results(), strict=True)):
            if steps and expected.dtype.kind in "iu":
                assert np.abs(actual.astype(int) - expected).max() <= steps, f"output {number}"
            else:
                assert_close(actual, expected, tolerance, f"output {number} of\n{self.graph}\nas\n{graph}")
        return dict(collections.Counter(node.op.name for node in graph.nodes()))

    def run(self, **options):
        """The outputs from a backend."""
        return list(load_source(GraphSource(self.graph), LoadOptions(**options)).run(self.feeds).values())


def operators(graph, kind):
    return [node for node in graph.nodes() if isinstance(node.op, kind)]
