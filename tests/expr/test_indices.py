"""Index arithmetic is simplified as it is built. Plain Python integers judge its values and its ranges."""

import contextlib
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from weldnn import expr
from weldnn.errors import NeedsStaticShapes
from weldnn.expr import INDEX, as_expr, symbol, variable
from weldnn.expr.evaluate import Evaluator
from weldnn.module.formulas import Formulas
from weldnn.plan.symbols import formulas_of

many = settings(max_examples=8 * settings.default.max_examples)
seeded = given(st.randoms(use_true_random=True))

SYMBOLS = (symbol("rows"), symbol("columns", 3), symbol("found", 0))
_CONSTANTS = (-7, -2, -1, 0, 1, 2, 2, 3, 4, 4, 6, 8, 12, 16)
_POINTS = 6


def _counted(test):
    return lambda a, b: expr.cast(test(a, b), INDEX)


def _alike(count, function):
    return count, function, function


def _defined(meaning, *values):
    """Only an empty tensor divides an index by zero, and then no value is asked for."""
    with contextlib.suppress(ZeroDivisionError):
        return None if None in values else int(meaning(*values))


# How many operands each step has, how it is built, and what it means.
STEPS = [
    *(_alike(2, function) for function in (operator.add, operator.sub, operator.mul)),
    *[_alike(2, operator.floordiv), _alike(2, operator.mod), _alike(3, lambda a, b, c: a * b + c)] * 3,
    _alike(2, lambda a, b: (a + b - 1) // b),
    _alike(3, lambda a, b, c: a // b * b * c + a % b * c),
    _alike(3, lambda a, b, c: (a * b + c) // b),
    _alike(3, lambda a, b, c: (a * b + c) % (b * 2)),
    (2, expr.minimum, min),
    (2, expr.maximum, max),
    (2, _counted(operator.lt), operator.lt),
    (2, _counted(operator.ge), operator.ge),
    (2, _counted(expr.equal), operator.eq),
    (
        3,
        lambda a, b, c: expr.select((a <= b) & ~(c < 0), c, a),
        lambda a, b, c: c if a <= b and c >= 0 else a,
    ),
]


class Terms:
    """Random expressions, each with the value that it should have at some points."""

    def __init__(self, random):
        self.random = random
        self.leaves = {
            size: [size.low + random.choice([0, 0, 1, 2, 3, 7, 30]) for _ in range(_POINTS)]
            for size in SYMBOLS
        }
        self.values = dict(self.leaves)

    def operand(self):
        if self.random.random() < 0.3:
            number = self.random.choice(_CONSTANTS)
            return as_expr(number), [number] * _POINTS
        return self.random.choice([*self.values.items(), *list(self.values.items())[-3:] * 2])

    def add_variable(self):
        extent, sizes = self.operand()
        if None not in sizes and min(sizes) > 0:
            position = variable(extent)
            self.leaves[position] = self.values[position] = [
                self.random.choice([0, size - 1, self.random.randrange(size)]) for size in sizes
            ]

    def add_step(self):
        count, build, meaning = self.random.choice(STEPS)
        operands, values = zip(*(self.operand() for _ in range(count)))
        expected = [_defined(meaning, *point) for point in zip(*values)]
        if all(abs(value or 0) < 1 << 12 for value in expected):
            result = build(*operands)
            for point, value in enumerate(expected):
                self.check(result, point, value, operands)
            self.values[result] = expected

    def grow(self, steps, variables=0):
        for _ in range(variables):
            self.add_variable()
        for _ in range(steps):
            self.add_step()
        return self

    def check(self, value, point, expected, origin):
        scope = Evaluator(None, {size.data.name: self.leaves[size][point] for size in SYMBOLS})
        for position in value.variables:
            scope = scope.fixing(position, self.leaves[position][point])
        if expected is not None:
            with np.errstate(divide="ignore"):
                assert value.low <= scope(value) == expected <= value.high, f"{value} from {origin}"


@many
@seeded
def test_values_and_ranges_survive_simplification(random):
    Terms(random).grow(random.randint(0, 2)).grow(8, variables=5)


@many
@seeded
def test_substituting_keeps_values(random):
    terms, point = Terms(random).grow(6, variables=4), random.randrange(_POINTS)
    known = {leaf: values[point] for leaf, values in terms.leaves.items() if random.random() < 0.6}
    positions = {leaf: value for leaf, value in known.items() if leaf not in SYMBOLS}
    for value, expected in terms.values.items():
        pinned = expr.transform(
            expr.substitute(value, positions), lambda node: as_expr(known.get(node, node))
        )
        terms.check(pinned, point, expected[point], (value, known))


@many
@seeded
def test_formulas_give_the_sizes_after_they_are_stored(random):
    terms = Terms(random).grow(8)
    stored = msgpack.decode(msgpack.encode(formulas_of([5, *terms.values], SYMBOLS)), type=Formulas)
    compiled = stored.compiled()
    for sizes, expected in zip(zip(*terms.leaves.values()), zip(*terms.values.values())):
        assert None in expected or stored.evaluate(sizes) == compiled(sizes) == [5, *expected]


@pytest.mark.parametrize("size", [symbol("other") + 1, variable(4) * SYMBOLS[0]])
def test_formulas_refuse_what_the_symbols_do_not_decide(size):
    with pytest.raises(NeedsStaticShapes):
        formulas_of([size], SYMBOLS)


@pytest.mark.parametrize("width", [12, SYMBOLS[0], SYMBOLS[0] * 4, SYMBOLS[0] * SYMBOLS[1]])
def test_reshaping_there_and_back_leaves_no_division(width):
    y, x, flat = variable(SYMBOLS[1]), variable(width), variable(SYMBOLS[1] * width)
    assert ((y * width + x) // width, (y * width + x) % width) == (y, x)
    assert flat // width * width + flat % width is flat


def test_only_a_decided_condition_has_a_truth_value():
    rows, columns, found = SYMBOLS
    assert columns > 2 and variable(rows) < rows and not rows * columns < 3
    for undecided in (found, columns > 3, rows < columns):
        with pytest.raises(NeedsStaticShapes):
            bool(undecided)
