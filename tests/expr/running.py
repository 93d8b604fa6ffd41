"""Runs scalar formulas over arrays, on any target."""

from collections.abc import Callable
from dataclasses import dataclass

from support import compile_options

from weldnn.expr import DType, placeholder
from weldnn.graph import Graph
from weldnn.ops.elementwise import Pointwise
from weldnn.runtime.loading import compile_graph


@dataclass(frozen=True)
class Formula(Pointwise):
    function: Callable

    def result_type(self, *dtypes):
        return self.function(*(placeholder(dtype.computed) for dtype in dtypes)).dtype

    def formula(self, *values):
        return self.function(*values)


def run_formulas(target, cases):
    """Each case is a function of expressions, then an array for each argument. One model runs them all."""
    graph, feeds = Graph(), {}
    for name, (function, *arrays) in cases.items():
        named = {f"{name} {number}": array for number, array in enumerate(arrays)}
        inputs = [graph.input(key, array.shape, DType.of(array.dtype)) for key, array in named.items()]
        graph.outputs[name] = graph.add(Formula(function), *inputs)
        feeds |= named
    with compile_options(target) as options:
        return compile_graph(graph, **options).run(feeds)
