"""StableHLO's operators, against LiteRT."""

import numpy as np
import pytest
from tflite_writer import FLOAT, SAME, Type, run_litert

import weldnn
from tflite_format.cases import BOOL, INT32, INT64, Cases, type_name
from weldnn.formats.request import ReadRequest
from weldnn.formats.tflite.reader import read_tflite
from weldnn.passes import optimize

BYTES = Type(np.int8)


def combiner(cases, name, kind=FLOAT):
    """The number of a subgraph that applies an operator to two scalars, or with None gives the second."""
    body = cases.subgraph()
    inputs = [body.input((), kind), body.input((), kind)]
    body.output(body.add(name, inputs) if name else inputs[1])
    return body.number


def scatter(cases, name, shape, indices, updates, window, inserted, axes, kind=FLOAT, vector=None):
    return cases.check(
        "STABLEHLO_SCATTER",
        [cases.data(shape, kind), cases.given(indices), cases.data(updates, kind)],
        update_window_dims=window,
        inserted_window_dims=inserted,
        scatter_dims_to_operand_dims=axes,
        index_vector_dim=indices.ndim - 1 if vector is None else vector,
        update_computation_subgraph_index=combiner(cases, name, kind),
    )


def test_scatter(backend):
    cases = Cases()
    # Indices repeat, and some put all or a part of a slice outside the data.
    rows, points = np.int32([[3], [0], [3], [-1], [4], [2**31 - 1]]), cases.random.integers(-2, 6, (3, 4, 2))
    for name in (None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"):
        scatter(cases, name, (4, 19), rows, (6, 19), [1], [0], [0])
    scatter(cases, None, (2, 4, 3), rows, (2, 6, 3), [0, 2], [1], [1], BOOL)
    scatter(cases, "STABLEHLO_ADD", (4, 5), points, (3, 4), [], [0, 1], [1, 0], INT32)
    scatter(cases, "STABLEHLO_ADD", (5, 3, 20), points, (3, 2, 4, 2, 17), [1, 3, 4], [], [2, 0])
    scatter(cases, None, (4, 5), points[0].T.copy(), (4, 2), [1], [0], [0, 1], BYTES, vector=0)
    scatter(cases, None, (4, 5), np.int64([2, -(2**63), 2**40]), (3, 5), [1], [0], [0], vector=1)
    cases.run(backend, reference=False)


def test_a_scatter_may_combine_by_a_builtin_operator(backend):
    """litert-torch writes `scatter_add` so, although LiteRT's kernel refuses it."""
    cases = Cases()
    scatter(cases, "ADD", (4, 3), np.int32([[3], [0], [3]]), (3, 3), [1], [0], [0])
    source, indices, updates = cases.arrays
    (actual,) = cases.outputs(backend)
    np.add.at(source, indices[:, 0], updates)
    np.testing.assert_array_equal(actual, source)


def test_a_scatter_of_free_sizes(backend):
    cases = Cases()
    scatter(cases, None, (4, 3), np.int32([[3], [7], [0]]), (3, 3), [1], [0], [0])
    data, names = cases.to_bytes(), ("t0", "t1", "t2")
    model = weldnn.load(data, backends=[backend], shapes=dict.fromkeys(names, (None, None)))
    actual = model.run(dict(zip(names, cases.arrays)))
    cases.assert_agreement(actual.values(), run_litert(data, cases.arrays))


def test_gather(backend):
    cases = Cases()
    source, starts = cases.data((5, 3, 20)), cases.random.integers(0, 9, (3, 4, 2))
    for indices, vector, axes, sizes, collapsed, offsets in (
        (starts, 2, [2, 0], [2, 3, 17], [], [0, 2, 4]),
        (starts.astype(np.int32), 2, [0, 1], [1, 1, 20], [0, 1], [2]),
        (starts[0].T.copy(), 0, [0, 2], [1, 2, 3], [0], [1, 2]),
        (starts[0], 2, [1], [5, 1, 20], [1], [0, 3]),
    ):
        cases.check(
            "STABLEHLO_GATHER",
            [source, cases.given(indices)],
            # LiteRT infers the sizes, but not the rank.
            Type(shape=(1,) * (indices.ndim - (vector < indices.ndim) + len(offsets))),
            index_vector_dim=vector,
            start_index_map=axes,
            slice_sizes=sizes,
            collapsed_slice_dims=collapsed,
            offset_dims=offsets,
        )
    cases.run(backend, reference=False)


def reduce_window(cases, name, source, initial, size, strides=None, padding=None, **options):
    ones, kind = [1] * len(size), cases.types[source]
    return cases.check(
        "STABLEHLO_REDUCE_WINDOW",
        [source, initial if type(initial) is int else np.array(initial, kind.dtype)],
        window_dimensions=size,
        window_strides=strides or ones,
        padding=padding or [0, 0] * len(size),
        body_subgraph_index=combiner(cases, name, kind),
        **{"window_dilations": ones, "base_dilations": ones} | options,
    )


def test_reduce_window(backend):
    cases = Cases()
    x, borders = cases.data((2, 3, 6, 7)), [0, 0, 0, 0, 1, 1, 2, 0]
    for name, initial in (("MAXIMUM", -np.inf), ("MINIMUM", np.inf), ("ADD", 0.0), ("MUL", 1.0)):
        reduce_window(cases, name, x, initial, [1, 1, 3, 2], [1, 1, 2, 1], borders)
    reduce_window(cases, "STABLEHLO_MAXIMUM", x, -np.inf, [1, 2, 2, 1], window_dilations=[1, 2, 3, 1])
    reduce_window(cases, "ADD", x, 0.0, [2, 2, 2, 2], padding=[1, 0, 0, 1, -1, 0, 2, -2])
    reduce_window(cases, "ADD", x, 0.0, [1, 1, 1, 1])
    # The initial value also fills the padding and the gaps.
    reduce_window(cases, "ADD", x, 0.5, [1, 1, 3, 2], padding=borders, base_dilations=[1, 1, 2, 3])
    reduce_window(cases, "MAXIMUM", x, cases.given(np.float32(0.3)), [1, 1, 3, 2], padding=borders)
    reduce_window(cases, "ADD", cases.data((9,)), 0.0, [9], padding=[8, 0])
    reduce_window(cases, "MAXIMUM", cases.data((1, 2, 4, 4, 4)), -np.inf, [1, 1, 2, 2, 2], [1, 1, 2, 2, 2])
    cases.run(backend, reference=False)


@pytest.mark.parametrize("kind", [BYTES, INT32, INT64, BOOL], ids=type_name)
def test_reduce_window_of_integers(backend, kind):
    cases = Cases()
    values = cases.values((2, 5, 6), kind)
    x = cases.given(values * 2**33 if kind is INT64 else values, kind)
    for name in ("LOGICAL_OR", "LOGICAL_AND") if kind is BOOL else ("ADD", "MAXIMUM", "MINIMUM"):
        initial = np.array(name == "LOGICAL_AND", kind.dtype)
        reduce_window(cases, name, x, initial, [1, 2, 2], padding=[0, 0, 1, 0, 0, 1])
        reduce_window(cases, name, x, initial, [1, 5, 1])
    cases.run(backend, reference=False)


def test_a_channels_first_window_is_a_pool_without_transposes():
    cases = Cases()
    options = {"padding": SAME, "stride_h": 1, "stride_w": 1}
    x = cases.add("CONV_2D", [cases.data((1, 8, 8, 4)), cases.values((4, 3, 3, 4)), None], **options)
    x = reduce_window(cases, "MAXIMUM", cases.add("TRANSPOSE", [x, [0, 3, 1, 2]]), -np.inf, [1, 1, 3, 3])
    cases.table.outputs = [cases.add("TRANSPOSE", [x, [0, 2, 3, 1]])]
    graph = read_tflite(cases.to_bytes(), ReadRequest()).graph
    optimize(graph)
    assert [node.op.name for node in graph.nodes()] == ["Convolution", "maximum_pool"]


def test_pad_and_dilate(backend):
    cases = Cases()
    for kind in (FLOAT, BYTES):
        x, fill = cases.data((3, 1, 5), kind), cases.data((), kind)
        for low, high, gaps in (([0, 1, 2], [1, 0, 3], [0, 2, 1]), ([-1, 0, -3], [2, 1, -1], [2, 0, 1])):
            options = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": gaps}
            cases.check("STABLEHLO_PAD", [x, fill], **options)
        cases.check("DILATE", [x, [2, 3, 4], fill])
    cases.run(backend, reference=False)


def test_elementwise(backend):
    cases = Cases()
    for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        cases.check(f"STABLEHLO_{name}", [cases.data((2, 9)), cases.data((2, 9))])
    x = cases.data((2, 9), INT32)
    cases.check("STABLEHLO_AND", [x, cases.data((2, 9), INT32)])
    cases.check("STABLEHLO_SHIFT_LEFT", [x, cases.data((2, 9), INT32, 0, 20)])
    cases.run(backend, reference=False)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"name": "SUB"}, weldnn.UnsupportedModelError, "other than a sum"),
        ({"axes": [2]}, weldnn.InvalidModelError, "for the axes"),
        ({"window": [1, 1]}, weldnn.InvalidModelError, "distinct"),
        ({"updates": (2, 4)}, weldnn.InvalidModelError, "fits in"),
        ({"updates": (3, 3)}, weldnn.InvalidModelError, "the updates have shape"),
    ],
)
def test_a_scatter_that_makes_no_sense(changes, error, message):
    cases = Cases()
    usual = {"name": None, "updates": (2, 3), "window": [1], "inserted": [0], "axes": [0]}
    scatter(cases, shape=(4, 3), indices=np.int32([[1], [0]]), **usual | changes)
    with pytest.raises(error, match=message):
        read_tflite(cases.to_bytes())
