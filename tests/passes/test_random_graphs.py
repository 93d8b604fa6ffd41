"""Whatever the graph, the passes keep its results."""

import math
import random

import numpy as np
import pytest
from support import assert_close, seeds

from passes.drafts import Draft, window
from weldnn.errors import InvalidModelError
from weldnn.expr import INT8, INT64, UINT8
from weldnn.graph import replaced
from weldnn.ops import spatial
from weldnn.ops.convolution import TransposedConvolution
from weldnn.ops.indexing import Gather
from weldnn.ops.movement import Concat, Pad, Tile, slice_axis
from weldnn.ops.pooling import Pool
from weldnn.ops.reduction import CumulativeSum, Normalize, Reduce, Softmax
from weldnn.ops.resize import Resize


class Grower:
    """Adds random nodes. When quantised, every scale is a power of two, so that the arithmetic is exact."""

    def __init__(self, seed, quantised):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.draft = Draft(seed, free=seed % 3 == 0)
        self.quantised = quantised
        self.units = {}
        shapes = (self.choose([1, "2"]), 4, "6", self.choose([1, 4, "5"])), (self.choose([1, 2]), 6, "7")
        self.tensors = [self.finished(self.draft.input(*shape)) for shape in shapes]

    def finished(self, x, like=None):
        if not self.quantised:
            return x
        dtype = self.choose([INT8, INT8, UINT8])
        fresh = 2.0 ** self.choose([-5, -4]), dtype.low + self.choose([0, 100, 128]), dtype
        encoding = self.units[like] if like and self.random.random() < 0.7 else fresh
        result = self.draft.rounded(x, *encoding)
        self.units[result] = encoding
        return result

    def axis(self, x):
        return self.random.randrange(x.rank)

    def grow(self, steps):
        kinds = [self.transpose, self.reshape, self.layer, self.layer, self.affine, self.unary, self.binary]
        kinds += [self.move, self.move, self.pool, self.reduce]
        for _ in range(steps):
            x = self.tensors[-1] if self.random.random() < 0.75 else self.choose(self.tensors)
            try:
                result = self.choose(kinds)(x)
            except InvalidModelError:
                continue
            if result is not None and 1 < result.rank < 6 and 0 < self.draft.size(result.type.size) < 3000:
                holds = all(map(self.draft.size, self.draft.graph.assumptions))
                self.tensors += [self.finished(result, x)] * holds
            self.draft.graph.assumptions.clear()
        chosen = [self.tensors[-1], self.choose(self.tensors)]
        if self.quantised:
            chosen[0] = chosen[0].producer.inputs[0]
        return self.draft.output(*chosen)

    def transpose(self, x):
        return self.draft.transpose(x, *self.random.sample(range(x.rank), x.rank))

    def reshape(self, x):
        axis, shape = self.axis(x), x.shape
        factor = self.choose([1, 2, 3])
        if isinstance(shape[axis], int) and shape[axis] % factor == 0 and self.random.random() < 0.6:
            return self.draft.reshape(x, *shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :])
        if self.random.random() < 0.2:
            return self.draft.reshape(x, *self.random.sample(shape, x.rank))
        return self.draft.reshape(x, *shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])

    def geometry(self, x, least=0):
        padding = self.choose([0, 1, (0, 1), (2, least)])
        return window(
            self.choose([1, 2, 3]), self.choose([1, 1, 2]), self.choose([1, 1, 2]), padding, x.rank - 2
        )

    def layer(self, x):
        draft, unit = self.draft, self.units[x][0] if self.quantised else None
        if x.rank == 2 or self.random.random() < 0.2:
            return draft.dense(x, self.choose([1, 4, 6]), unit) if isinstance(x.shape[-1], int) else None
        is_first = self.random.random() < 0.7
        image = draft.channels_last(x) if is_first else x
        if not isinstance(channels := image.shape[-1], int):
            return None
        groups = self.choose([1, 1, channels, math.gcd(channels, 2)])
        options = {"groups": groups, "unit": unit}
        if self.random.random() < 0.3:
            options |= {"kind": TransposedConvolution}
        result = draft.convolve(image, groups * self.choose([1, 2, 3]), self.geometry(x, -1), **options)
        result = draft.channels_first(result) if is_first else result
        return draft.clip(result, 0.0, self.choose([6.0, math.inf])) if self.random.random() < 0.4 else result

    def affine(self, x):
        axis = self.axis(x)
        fits = isinstance(x.shape[axis], int) and self.random.random() < 0.7
        shape = (x.shape[axis], *[1] * (x.rank - 1 - axis)) if fits else ()
        if self.quantised:
            other = self.draft.real(self.draft.constant(*shape, dtype=np.int8), 2.0**-6, 3)
            return getattr(self.draft, self.choose(["plus", "subtract", "multiply"]))(
                *self.random.sample([x, other], 2)
            )
        other = self.draft.arrays.uniform(0.5, 2, shape) * self.choose([1, -1])
        function = self.choose(["plus", "subtract", "multiply", "divide"])
        pair = (x, other) if function == "divide" else self.random.sample([x, other], 2)
        return getattr(self.draft, function)(*pair)

    def unary(self, x):
        if self.random.random() < 0.3:
            return self.draft.clip(x, self.choose([-1.0, 0.0]), self.choose([1.0, math.inf]))
        return getattr(self.draft, self.choose(["sigmoid", "tanh", "negative", "hard_swish", "absolute"]))(x)

    def binary(self, x):
        fitting = [
            y for y in self.tensors if y.rank == x.rank and all(a in (1, b) for a, b in zip(y.shape, x.shape))
        ]
        pair = self.random.sample([x, self.choose(fitting)], 2)
        return getattr(self.draft, self.choose(["plus", "subtract", "multiply", "maximum"]))(*pair)

    def move(self, x):
        draft, axis = self.draft, self.axis(x)
        match self.random.randrange(7):
            case 0:
                fitting = [
                    y for y in self.tensors if replaced(y.shape, axis, 0) == replaced(x.shape, axis, 0)
                ]
                return draft.add(Concat(axis), x, self.choose([y for y in fitting if y.rank == x.rank]))
            case 1:
                return slice_axis(draft.graph, x, axis, self.choose([0, 1]), x.shape[axis] - 1)
            case 2:
                padded = self.choose([range(2, x.rank), range(1, x.rank - 1), [axis]])
                widths = tuple((1, 2) if other in padded else (0, 0) for other in range(x.rank))
                mode, value = self.choose(
                    [("constant", ()), ("constant", (0.3,)), ("constant", (0,)), ("edge", ())]
                )
                return draft.add(Pad(widths, mode), x, *value)
            case 3:
                return draft.add(Resize((axis,), (x.shape[axis] * 2,)), x)
            case 4:
                return draft.add(Tile(replaced((1,) * x.rank, axis, 2)), x)
            case 5:
                return draft.add(Gather(axis, from_end=True), x, draft.graph.constant([0, -1, 0], INT64))
        if x.rank == 4 and isinstance(x.shape[1], int):
            return draft.channels_first(
                spatial.depth_to_space(draft.graph, draft.channels_last(x), 2, axis > 1)
            )
        return None

    def pool(self, x):
        if x.rank == 2:
            return None
        kind = "maximum" if self.quantised else self.choose(["maximum", "average"])
        geometry = window(self.choose([2, 3]), self.choose([1, 2]), 1, self.choose([0, 1]), x.rank - 2)
        op = Pool(kind, geometry, count_padding=self.choose([False, True]))
        return self.draft.channels_first(self.draft.add(op, self.draft.channels_last(x)))

    def reduce(self, x):
        axes = tuple(sorted(self.random.sample(range(x.rank), self.choose([1, 2]))))
        choices = [Reduce("sum", axes), Reduce("maximum", axes)]
        if not self.quantised:
            choices += [Reduce("mean", axes), Softmax(axes[0]), Normalize(axes, 0.1), CumulativeSum(axes[0])]
        return self.draft.add(self.choose(choices), x)


@pytest.mark.parametrize("seed", seeds(80))
def test_float_graph(seed):
    Grower(seed, quantised=False).grow(16).check(tolerance=1e-4)


@pytest.mark.parametrize("seed", seeds(80))
def test_quantised_graph(seed):
    left = Grower(seed, quantised=True).grow(14).check(tolerance=0, signed_activations=seed % 2 == 1)
    assert left.get("Quantize", 0) <= 2 or "maximum" in left


@pytest.mark.parametrize("seed", seeds(4))
def test_quantised_graph_on_each_backend(backend, seed):
    draft = Grower(seed, quantised=True).grow(14)
    for actual, expected in zip(draft.run(backends=[backend]), draft.results(), strict=True):
        assert_close(actual, expected, 0)
