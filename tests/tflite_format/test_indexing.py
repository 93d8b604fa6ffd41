"""Segments, diagonals, reversed sequences and distinct values, against LiteRT."""

import numpy as np
import pytest
from tflite_writer import FLOAT

import weldnn
from tflite_format.cases import INT32, INT64, Cases, type_name


@pytest.mark.parametrize("kind", [FLOAT, INT32], ids=type_name)
def test_segments(backend, kind):
    cases = Cases()
    x = cases.data((6, 3, 2), kind, -4, 4)
    # A negative number leaves a value out, and segments 1 and 4 are empty.
    numbers, grid = cases.given([3, 0, -1, 3, 2, -7], INT32), cases.data((6, 3), INT32, -2, 4)
    for name in (
        "UNSORTED_SEGMENT_SUM",
        "UNSORTED_SEGMENT_PROD",
        "UNSORTED_SEGMENT_MAX",
        "UNSORTED_SEGMENT_MIN",
    ):
        for given in (numbers, grid):
            cases.check(name, [x, given, np.int32([5])], tolerance=0)
    cases.check("SEGMENT_SUM", [x, [0, 0, 1, 2, 2, 2]])
    cases.check("SEGMENT_SUM", [cases.data((20, 2), kind), cases.given(np.arange(20) // 3, INT32)])
    cases.run(backend)


def test_a_segment_past_the_last_is_an_input_error(backend):
    cases = Cases()
    cases.check(
        "UNSORTED_SEGMENT_SUM", [cases.constant([1.0, 2.0]), cases.given([2, 0], INT32), np.int32([3])]
    )
    with pytest.raises(weldnn.InputError):
        cases.run(backend).run(np.int32([3, 0]))


def test_diagonals(backend):
    cases = Cases()
    for kind in (FLOAT, INT32):
        diagonal = cases.data((2, 3), kind)
        cases.check("MATRIX_DIAG", [diagonal])
        for shape in ((2, 3, 3), (2, 3, 5), (2, 5, 3)):
            cases.check("MATRIX_SET_DIAG", [cases.data(shape, kind), diagonal])
    cases.run(backend)


def test_reverse_sequence(backend):
    cases = Cases()
    x = cases.data((4, 3, 5))
    cases.check("REVERSE_SEQUENCE", [x, cases.given([3, 0, 2, 1], INT32)], seq_dim=1)
    cases.check("REVERSE_SEQUENCE", [x, cases.given([4, 1, 2, 3, 0], INT64)], batch_dim=2)
    cases.check("REVERSE_SEQUENCE", [x, cases.given([4, 2, 3], INT32)], batch_dim=1, seq_dim=2)
    cases.run(backend)


def test_unique(backend):
    cases = Cases()
    cases.check("UNIQUE", [cases.given([2.5, -1, 2.5, 7, -1, 0], FLOAT)], [FLOAT, INT32])
    cases.check("UNIQUE", [cases.data((30,), INT32, -4, 4)], [INT32, INT64], idx_out_type=4)
    cases.run(backend)
