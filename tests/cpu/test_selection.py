"""The CPU's own top-k, suppression and non-zero, against their definitions in NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from weldnn.expr import DType, symbol
from weldnn.graph import Graph
from weldnn.ops.selection import NonMaxSuppression, NonZero, PaddedNonMaxSuppression, TopK
from weldnn.runtime.loading import compile_graph

seeded = given(st.randoms(use_true_random=True))
TYPES = ["float64", "uint64", "float32", "float16", "int8", "uint8", "int32", "uint32", "int64", "bool"]


def agree(random, op, *arrays, tolerance=0):
    """Each array is an input, perhaps of free shape; a setting may be a constant instead."""
    graph, inputs, given, is_free = Graph(), [], {}, random.random() < 0.4
    for number, array in enumerate(map(np.asarray, arrays)):
        if array.ndim == 0 and random.random() < 0.6:
            inputs.append(graph.constant(array))
            continue
        shape = [symbol(f"n{size}") if is_free and size > 4 else size for size in array.shape]
        inputs.append(graph.input(str(number), tuple(shape), DType.of(array.dtype)))
        given[str(number)] = array
    graph.outputs = {f"y{place}": tensor for place, tensor in enumerate(graph.add_all(op, *inputs))}
    model = compile_graph(graph, threads=2)
    for actual, expected in zip(model.run(given).values(), op.run(*map(np.asarray, arrays)), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(
            actual, expected, tolerance
        ) if tolerance else np.testing.assert_array_equal(actual, expected)
    assert {kernel.backend for kernel in model.plan} == {"cpu"}


def values(random, shape, dtype):
    """With many ties, and the values that sort oddly."""
    numbers = np.random.default_rng(random.randrange(99))
    result = (numbers.standard_normal(shape) * random.choice([1, 40])).round().astype(int).astype(dtype)
    if result.dtype.kind == "f":
        result.flat[numbers.integers(result.size, size=4)] = [np.nan, np.inf, -np.inf, -0.0]
    return result


@seeded
def test_top_k(random):
    shape = [random.choice([1, 2, 7, 33, 300]) for _ in range(random.choice([1, 2]))] + [
        2
    ] * random.randrange(2)
    axis = random.randrange(len(shape))
    count = random.choice([0, 1, shape[axis] // 2, shape[axis]])
    agree(
        random,
        TopK(axis, random.random() < 0.6),
        values(random, shape, random.choice(TYPES)),
        np.int64(count),
    )


@seeded
def test_non_zero(random):
    shape = [random.choice([1, 3, 17, 70]) for _ in range(random.choice([1, 2, 3]))]
    agree(random, NonZero(), values(random, shape, random.choice(TYPES)))


def detections(random, *shape):
    numbers = np.random.default_rng(random.randrange(99))
    boxes = numbers.integers(0, 12, (*shape[:-2], shape[-1], 4)).astype(np.float32)
    return boxes, numbers.integers(0, 50, shape).astype(np.float32) / 50


def thresholds(random):
    return np.float32(random.choice([0, 0.25, 0.5, 1])), np.float32(random.choice([-np.inf, 0.3, 0.9, 2]))


@seeded
def test_suppression(random):
    boxes, scores = detections(
        random, random.choice([1, 2]), random.choice([1, 3]), random.choice([1, 20, 400])
    )
    limit = np.int64(random.choice([0, 3, 50, 2**63 - 1]))
    agree(random, NonMaxSuppression(random.random() < 0.5), boxes, scores, limit, *thresholds(random))


@seeded
def test_padded_and_soft_suppression(random):
    boxes, scores = detections(random, 1, random.choice([1, 20, 200]))
    sigma = [np.float32(random.choice([0, 0.5]))] if random.random() < 0.6 else []
    # Scores that decay must not tie, as the order of their factors may differ.
    scores += np.random.default_rng(0).random(scores.shape, np.float32) * len(sigma)
    settings = np.int32(random.choice([0, 3, 30])), *thresholds(random), *sigma
    agree(random, PaddedNonMaxSuppression(), boxes, scores[0], *settings, tolerance=1e-5)
