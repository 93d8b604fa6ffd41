"""What the schema leaves unsaid and LiteRT's kernels settle: narrow types, old types, edge values."""

import numpy as np
from tflite_writer import FLOAT, Type

import weldnn
from tflite_format.cases import BOOL, INT8, INT32, Cases

WIDE = [
    -1e20,
    -3e9,
    -70000,
    -300.7,
    -9.6,
    -1.5,
    -0.6,
    0,
    0.42,
    1.5,
    7.6,
    20,
    255.5,
    70000,
    3e9,
    np.inf,
    np.nan,
]


def test_computed_narrow_integers_saturate(backend):
    cases = Cases()
    x = cases.given([-30, -0.92, -0.77, -0.12, 0, 0.33, 0.68, 0.81, 1.33, 30], FLOAT)
    for kind in (Type("int4", 0.1, 1), Type("uint4", 0.1, 3)):
        cases.check("DEQUANTIZE", [cases.add("QUANTIZE", [x], kind)], FLOAT)
    for name in ("int4", "uint4", "int2"):
        cases.check("CAST", [cases.add("CAST", [cases.given(WIDE, FLOAT)], Type(name))], FLOAT)
    cases.run(backend)


def test_a_layer_with_a_narrow_result_saturates(backend):
    """LiteRT has no such kernel, so the definition is the judge."""
    cases = Cases()
    x, weights = cases.data((6, 4), INT8), cases.values((3, 4), INT8)
    layer = cases.add("FULLY_CONNECTED", [x, cases.constant(weights, 0.01), None], Type("int4", 0.5, -1))
    cases.output(cases.add("DEQUANTIZE", [layer], FLOAT))
    (actual,) = weldnn.load(cases.to_bytes(), backends=[backend]).run(cases.arrays[0]).values()
    real = (cases.arrays[0].astype(float) - INT8.zero_point) * INT8.scale @ weights.T * 0.01
    assert real.min() < -4 and real.max() > 4.5
    np.testing.assert_array_equal(actual, np.round(real / 0.5).clip(-7, 8) * 0.5)


def test_a_cast_from_floats_saturates(backend):
    cases = Cases()
    x = cases.given(WIDE, FLOAT)
    for dtype in (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64):
        cases.check("CAST", [x], Type(dtype))
    cases.check("CAST", [cases.given([-300, 2.5, 6e4, np.inf], Type(np.float16))], Type(np.int16))
    cases.check("CAST", [np.float32(WIDE)], Type(np.uint8))
    cases.run(backend)


def test_old_hybrid_weights_are_signed(backend):
    cases, old = Cases(), Type(np.uint8, 0.01)
    rows, table = cases.given([3, 0, 1], INT32), cases.values((5, 4), old)
    for weights in (
        cases.constant(table, 0.01),
        cases.constant(table, np.linspace(0.01, 0.05, 5)),
        cases.given(table, old),
    ):
        cases.check("EMBEDDING_LOOKUP", [rows, weights], FLOAT)
    # Only a table that is dequantised is signed.
    cases.check("EMBEDDING_LOOKUP", [rows, cases.constant(table, 0.01)], old, steps=0)
    # Whole numbers up to 127 lose nothing when LiteRT quantises them.
    x = cases.given([[127, -20, 3, 50]], FLOAT)
    cases.check("FULLY_CONNECTED", [x, cases.given(table, old), None])
    cases.run(backend)


def test_edges_of_arithmetic(backend):
    cases = Cases()
    for dtype in (np.int8, np.uint8, np.int32, np.uint32):
        values, counts = (
            cases.given(np.array(part).astype(dtype)) for part in ([-99, 77] * 3, [-3, -1, 2, 8, 32, 99])
        )
        cases.check("RIGHT_SHIFT", [values, counts])
    left, right = [1, 0.7, 6, -1, -0.7, 1, 6, 7.5, 0], [0.1, 0.1, 0.2, -0.1, 0.1, -0.1, 3, 2, -2]
    cases.check("FLOOR_DIV", [cases.given(left, FLOAT), cases.given(right, FLOAT)])
    cases.check("FLOOR_DIV", [cases.given(left, FLOAT), np.float32(0.1)])
    wide = Type(np.int32, 0.01)
    cases.check("LESS", [cases.given([2**24, 5], wide), cases.given([2**24 + 1, 5], wide)], BOOL)
    cases.check("QUANTIZE", [cases.data((9,), Type(np.float16), -5, 5)], INT8)
    cases.run(backend, reference=False)


def test_options_that_are_left_out_are_the_schema_s_defaults(backend):
    cases = Cases()
    for name in ("SOFTMAX", "LEAKY_RELU"):
        cases.check(name, [cases.data((2, 4))])
        vars(cases.table.operators[-1]).update(builtinOptions=None, builtinOptionsType=0)
    cases.run(backend)


def test_a_slice_whose_ends_are_lengths(backend):
    cases = Cases()
    x = cases.data((4, 5))
    cases.check("STRIDED_SLICE", [x, [3, -1], [-2, -3], [-1, -2]], offset=True)
    cases.check("STRIDED_SLICE", [x, [3, -2], [2, 2], [1, 1]], offset=True, begin_mask=1)
    cases.run(backend)


def test_a_quantised_range(backend):
    cases, kind = Cases(), Type(np.int8, 0.5, -20)
    cases.output(
        cases.add("RANGE", [cases.constant(np.int8(value), 0.5, -20) for value in (-24, -8, -16)], kind)
    )
    (actual,) = weldnn.load(cases.to_bytes(), backends=[backend]).run({}).values()
    # From -2 to 6 in steps of 2.
    assert actual.tolist() == [-24, -20, -16, -12]
