"""Integers in data wrap around. NumPy judges the simplifier, and the code that every target makes of it."""

import functools
import operator
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WIDE_TARGETS, seeds

from expr.running import run_formulas
from weldnn import expr
from weldnn.expr import DType
from weldnn.expr.evaluate import Evaluator
from weldnn.ops.elementwise import FUNCTIONS

DTYPES = [
    np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
]
_BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
_BINARY += [operator.and_, operator.or_, operator.xor]


def edge_values(dtype):
    limits = np.iinfo(dtype)
    small = [0, 1, 2, 3, 7, 8, 100, limits.bits - 1, limits.bits, limits.bits + 1]
    large = [limits.min, limits.min + 1, limits.max // 2, limits.max // 2 + 1, limits.max - 1, limits.max]
    return np.unique(np.array(small + [-value for value in small if limits.min] + large, dtype))


def edge_pairs(dtype):
    return tuple(grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))


def _cast(value, dtype):
    return expr.cast(value, DType.of(dtype)) if isinstance(value, expr.Expr) else value.astype(dtype)


def random_chain(seed, left, right, dtypes=DTYPES):
    """The same random steps on two expressions or on two arrays. Gives each step's result."""
    choices, values = random.Random(seed), [left, right]
    is_array = isinstance(left, np.ndarray)
    library, select, equal = (np, np.where, np.equal) if is_array else (expr, expr.select, expr.equal)
    for _ in range(8):
        first = choices.choice([values[-1], choices.choice(values)])
        dtype = first.dtype if is_array else first.dtype.numpy
        second = choices.choice(
            [_cast(choices.choice(values), dtype), int(choices.choice(edge_values(dtype)))]
        )
        match choices.randrange(10):
            case 0 | 1:
                result = _cast(first, choices.choice(dtypes))
            case 2:
                result = choices.choice([library.minimum, library.maximum])(first, second)
            case 3:
                shift = choices.choice([operator.lshift, operator.rshift])
                result = shift(first, choices.randrange(8 * dtype.itemsize))
            case 4:
                test = choices.choice([operator.lt, operator.le, operator.gt, equal])(first, second)
                result = choices.choice([_cast(test, dtype), select(test, ~first, second)])
            case _:
                result = choices.choice(_BINARY)(*choices.sample([first, second], 2))
        values.append(result)
    return values[2:]


@settings(max_examples=8 * settings.default.max_examples)
@given(st.sampled_from(DTYPES), st.integers(0, 1 << 32))
def test_simplifying_keeps_values_and_ranges_through_wrap_around(dtype, seed):
    arrays = edge_pairs(dtype)
    index = expr.positions(arrays[0].shape)
    tables = [expr.table(array.tolist(), DType.of(dtype), *index) for array in arrays]
    with np.errstate(all="ignore"):
        expected = random_chain(seed, *arrays)
    for value, wanted in zip(random_chain(seed, *tables), expected):
        np.testing.assert_array_equal(Evaluator(None).grid(value, index), wanted, str(value), strict=True)
        assert value.low <= int(wanted.min()) and int(wanted.max()) <= value.high, value
    point = seed % arrays[0].size
    constants = [expr.constant(array[point], DType.of(dtype)) for array in arrays]
    assert random_chain(seed, *constants) == [int(wanted[point]) for wanted in expected]


def _checksum(seed, dtypes, left, right):
    steps = [_cast(value, np.int64) for value in random_chain(seed, left, right, dtypes)]
    return functools.reduce(lambda total, value: total * 31 + value, steps)


@pytest.mark.parametrize("seed", seeds(1))
def test_random_chains_on_every_target(target, seed):
    dtypes = DTYPES if target in WIDE_TARGETS else DTYPES[:-1]
    cases = {
        dtype.name: (functools.partial(_checksum, f"{dtype} {seed}", dtypes), *edge_pairs(dtype))
        for dtype in dtypes
    }
    for name, actual in run_formulas(target, cases).items():
        chain, *arrays = cases[name]
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(actual, chain(*arrays), name)


def _truncated(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# On Python's integers. Division by zero gives 0, and a count outside the type's bits shifts everything out.
DEFINITIONS = {
    "divide": lambda a, b, bits: _truncated(a, b),
    "floor_divide": lambda a, b, bits: b and a // b,
    "floor_modulo": lambda a, b, bits: b and a % b,
    "truncating_modulo": lambda a, b, bits: b and a - _truncated(a, b) * b,
    "shift_left": lambda a, b, bits: a << (b if 0 <= b < bits else bits),
    "shift_right": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_division_and_shifts_at_their_edges(target, dtype):
    _check_division_and_shifts(target, dtype)


@pytest.mark.parametrize("target", WIDE_TARGETS)
def test_division_and_shifts_of_uint64(target):
    _check_division_and_shifts(target, "uint64")


def _check_division_and_shifts(target, dtype):
    """By a tensor, and by constants, which take other paths: a power of two is a shift, and -1 can trap."""
    limits, (left, right) = np.iinfo(dtype), edge_pairs(dtype)
    constants = [0, 4, 7, limits.max, *[-1, -4, limits.min] * (limits.min < 0)]

    def formula(name, a, b):
        results = [
            FUNCTIONS[name].formula(a, other) for other in (b, *(b * 0 + value for value in constants))
        ]
        return functools.reduce(lambda total, value: total * 31 + value, results)

    cases = {name: (functools.partial(formula, name), left, right) for name in DEFINITIONS}
    for name, actual in run_formulas(target, cases).items():
        for a, b, found in zip(left.tolist(), right.tolist(), actual.tolist()):
            results = (DEFINITIONS[name](a, other, limits.bits) for other in (b, *constants))
            wanted = functools.reduce(lambda total, value: total * 31 + value, results)
            assert (found - wanted) % (1 << limits.bits) == 0, f"{name} of {a} by {b} or a constant"


def _choose_and_widen(value):
    """Compilers like to undo a widening before a choice or a comparison, and Mesa's has got both wrong."""
    select = expr.select if isinstance(value, expr.Expr) else np.where
    chosen = select((value & 1) > 0, value, ~(value & 0) - 5)
    wide = _cast(value, np.int64)
    tests = [wide < 0, wide > 63, wide <= 5]
    return sum(
        (_cast(test, np.int64) << bit for bit, test in enumerate(tests, 8)),
        _cast(_cast(chosen, np.uint8), np.int64),
    )


def test_widened_integers_in_choices_and_comparisons(target):
    cases = {dtype.name: (_choose_and_widen, edge_values(dtype)) for dtype in DTYPES[:6]}
    for name, actual in run_formulas(target, cases).items():
        np.testing.assert_array_equal(actual, _choose_and_widen(cases[name][1]), name)
