"""Index arithmetic in a canonical form, with ranges that remove divisions and bounds tests.

An index is a `sum`: a constant plus terms with integer factors. A term is an atom or a `product` of atoms.
"""

from __future__ import annotations

import math
import operator
from typing import TypeAlias

from weldnn.expr.dtypes import INDEX
from weldnn.expr.node import Expr, constant, make

Terms: TypeAlias = "dict[Expr, int]"

_serial = operator.attrgetter("serial")


def split(value: Expr) -> tuple[int, Terms]:
    """The constant part, and each term with its factor."""
    if value.op == "sum":
        return value.data[0], dict(zip(value.args, value.data[1]))
    return (value.low, {}) if value.op == "constant" else (0, {value: 1})


def join(offset: int, terms: Terms) -> Expr:
    args, factors, low, high = [], [], offset, offset
    for term in sorted(terms, key=_serial) if len(terms) > 1 else terms:
        if factor := terms[term]:
            args.append(term)
            factors.append(factor)
            low += factor * (term.low if factor > 0 else term.high)
            high += factor * (term.high if factor > 0 else term.low)
    if not args:
        return constant(offset)
    if not offset and factors == [1]:
        return args[0]
    return make("sum", INDEX, tuple(args), (offset, tuple(factors)), (low, high))


def shifted(value: Expr, step: int) -> Expr:
    """`value + step`. Unrolled tiles are mostly this, so it skips the general path."""
    if value.op == "constant":
        return constant(value.low + step)
    args, (offset, factors) = (value.args, value.data) if value.op == "sum" else ((value,), (0, (1,)))
    if factors == (1,) and offset + step == 0:
        return args[0]
    return make("sum", INDEX, args, (offset + step, factors), (value.low + step, value.high + step))


def scaled(value: Expr, scale: int) -> Expr:
    if scale == 1:
        return value
    if value.op == "constant" or scale == 0:
        return constant(value.low * scale)
    offset, terms = split(value)
    return join(offset * scale, {term: factor * scale for term, factor in terms.items()})


def add(left: Expr, right: Expr) -> Expr:
    if left.op == "constant":
        left, right = right, left
    return shifted(left, right.low) if right.op == "constant" else combine(0, [(left, 1), (right, 1)])


def subtract(left: Expr, right: Expr) -> Expr:
    return shifted(left, -right.low) if right.op == "constant" else combine(0, [(left, 1), (right, -1)])


def _atoms(term: Expr) -> tuple[Expr, ...]:
    return term.args if term.op == "product" else (term,)


def _product(atoms: tuple[Expr, ...]) -> Expr:
    if len(atoms) < 2:
        return atoms[0] if atoms else constant(1)
    bounds = (1, 1)
    for atom in atoms:
        corners = [a * b for a in bounds for b in (atom.low, atom.high)]
        bounds = min(corners), max(corners)
    return make("product", INDEX, tuple(sorted(atoms, key=_serial)), None, bounds)


def _accumulate(terms: Terms, value: Expr, scale: int) -> int:
    """Add `scale` times `value` to `terms`, and give the constant part that is left over."""
    if value.op == "constant":
        return value.low * scale
    if value.op != "sum":
        terms[value] = terms.get(value, 0) + scale
        return 0
    offset, factors = value.data
    for term, factor in zip(value.args, factors):
        terms[term] = terms.get(term, 0) + factor * scale
    return offset * scale


def combine(offset: int, parts: list[tuple[Expr, int]]) -> Expr:
    """The sum of scaled indices, with `x // d * d + x % d` put together again as `x`."""
    terms: Terms = {}
    for value, scale in parts:
        offset += _accumulate(terms, value, scale)
    if len(terms) > 1:
        for term, factor in terms.items():
            for remainder in _atoms(term) if term.args else ():
                if (
                    factor
                    and remainder.op == "modulo"
                    and (whole := _rejoined(offset, terms, term, remainder))
                ):
                    return combine(0, whole)
    return join(offset, terms)


def _rejoined(offset: int, terms: Terms, term: Expr, remainder: Expr) -> list[tuple[Expr, int]] | None:
    """The parts of the sum with one remainder written out, if that cancels the matching quotient."""
    dividend, divisor = remainder.args
    quotient = floor_divide(dividend, divisor)
    rest = list(_atoms(term))
    rest.remove(remainder)
    scale = _product(tuple(rest))
    multiple = multiply(multiply(quotient, divisor), scale)
    wanted = {part: factor for part, factor in split(multiple)[1].items() if part.variables}
    if not wanted or any(terms.get(part) != factor * terms[term] for part, factor in wanted.items()):
        return None
    others = join(offset, {**terms, term: 0})
    return [(others, 1), (multiply(dividend, scale), terms[term]), (multiple, -terms[term])]


def multiply(left: Expr, right: Expr) -> Expr:
    if "constant" in (left.op, right.op):
        return scaled(left, right.low) if right.op == "constant" else scaled(right, left.low)
    (left_offset, left_terms), (right_offset, right_terms) = split(left), split(right)
    terms = {term: factor * right_offset for term, factor in left_terms.items()}
    for term, factor in right_terms.items():
        terms[term] = terms.get(term, 0) + factor * left_offset
        for other, other_factor in left_terms.items():
            both = _product(_atoms(term) + _atoms(other))
            terms[both] = terms.get(both, 0) + factor * other_factor
    return join(left_offset * right_offset, terms)


def is_below(value: Expr, limit: Expr) -> bool:
    """Whether `value` < `limit` always holds, given the ranges and the extents of variables."""
    if value.high < limit.low:
        return True
    if value.low >= limit.high:
        return False
    terms: Terms = {}
    offset = _accumulate(terms, value, 1) + _accumulate(terms, limit, -1)
    if join(offset, terms).high < 0:
        return True
    largest: Terms = {}
    for term, factor in terms.items():
        if factor > 0 and all(atom.low >= 0 for atom in _atoms(term)):
            bound = constant(1)
            for atom in _atoms(term):
                bound = multiply(bound, _largest(atom))
            term = bound
        offset += _accumulate(largest, term, factor)
    return join(offset, largest).high < 0


def _largest(atom: Expr) -> Expr:
    extent = atom.data.extent if atom.op == "variable" else atom.args[1] if atom.op == "modulo" else None
    # Where an extent is less than 1, its loop does not run.
    return atom if extent is None else combine(-1, [(extent, 1)])


def _whole_part(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """A quotient and a rest, with value = quotient * divisor + rest, taking whole terms only."""
    offset, terms = split(value)
    if divisor.is_constant:
        size = divisor.low
        whole = {term: factor // size for term, factor in terms.items() if factor % size == 0}
        rest = {term: factor for term, factor in terms.items() if factor % size}
        return join(offset // size, whole), join(offset % size, rest)
    leading, size = max(split(divisor)[1].items(), key=lambda item: (len(_atoms(item[0])), item[0].serial))
    parts = []
    for term, factor in terms.items():
        atoms = list(_atoms(term))
        if factor % size == 0 and all(
            atoms.count(atom) >= _atoms(leading).count(atom) for atom in _atoms(leading)
        ):
            for atom in _atoms(leading):
                atoms.remove(atom)
            parts.append((_product(tuple(atoms)), factor // size))
    quotient = combine(0, parts)
    remainder = combine(0, [(value, 1), (multiply(quotient, divisor), -1)])
    return (quotient, remainder) if remainder.low >= 0 else (constant(0), value)


def _coarse_part(value: Expr, size: int) -> tuple[Expr, int, Expr] | None:
    """Write value as coarse * step + fine, where step divides `size` and fine lies in [0, step)."""
    for step in sorted({math.gcd(factor, size) for factor in split(value)[1].values()} - {1}, reverse=True):
        coarse, fine = _whole_part(value, constant(step))
        if fine.low >= 0 and fine.high < step:
            return coarse, step, fine
    return None


def _is_a_count(divisor: Expr) -> bool:
    """A size that may be 0 counts as positive: an empty axis has no position to divide."""
    return divisor.low >= 0 and divisor.high > 0


def floor_divide(value: Expr, divisor: Expr) -> Expr:
    if divisor == 1:
        return value
    if not _is_a_count(divisor):
        if divisor.high < 0:
            return floor_divide(combine(0, [(value, -1)]), combine(0, [(divisor, -1)]))
        if divisor == 0:
            return constant(0)
        # The size after a window, such as n - 2, may be negative for all that its range tells.
        quotient, rest = _whole_part(value, divisor)
        return quotient if rest == 0 else make("floor_divide", INDEX, (value, divisor))
    quotient, rest = _whole_part(value, divisor)
    return combine(0, [(quotient, 1), (_divide_rest(rest, divisor), 1)])


def _divide_rest(rest: Expr, divisor: Expr) -> Expr:
    if not divisor.is_constant:
        if rest.low >= 0 and (rest == 0 or is_below(rest, divisor)):
            return constant(0)
        return make("floor_divide", INDEX, (rest, divisor), None, (min(rest.low, 0), max(rest.high, 0)))
    size = divisor.low
    if rest.low // size == rest.high // size:
        return constant(rest.low // size)
    if found := _coarse_part(rest, size):
        return floor_divide(found[0], constant(size // found[1]))
    offset, terms = split(rest)
    for term, factor in terms.items():
        if factor == 1 and term.op == "floor_divide" and term.args[1].is_constant:
            # (x // a + y) // b is (x + a * y) // (a * b): one form for sizes reached by different strides.
            inner, inner_size = term.args[0], term.args[1].low
            if len(terms) == 1:
                return floor_divide(combine(offset * inner_size, [(inner, 1)]), constant(inner_size * size))
    return make("floor_divide", INDEX, (rest, divisor), None, (rest.low // size, rest.high // size))


def modulo(value: Expr, divisor: Expr) -> Expr:
    if divisor == 1:
        return constant(0)
    if not _is_a_count(divisor):
        return combine(0, [(value, 1), (multiply(floor_divide(value, divisor), divisor), -1)])
    rest = _whole_part(value, divisor)[1]
    if not divisor.is_constant:
        if rest.low >= 0 and is_below(rest, divisor):
            return rest
    elif rest.low // divisor.low == rest.high // divisor.low:
        return combine(-(rest.low // divisor.low) * divisor.low, [(rest, 1)])
    elif found := _coarse_part(rest, divisor.low):
        coarse, step, fine = found
        return combine(0, [(modulo(coarse, constant(divisor.low // step)), step), (fine, 1)])
    elif rest.op == "modulo" and rest.args[1].is_constant and rest.args[1].low % divisor.low == 0:
        return modulo(rest.args[0], divisor)
    return make("modulo", INDEX, (rest, divisor), None, (0, divisor.high - 1))
