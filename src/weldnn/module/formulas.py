"""Sizes in terms of free dimensions, which the runtime evaluates without loading the compiler."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

FUNCTIONS: dict[str, Callable[..., int]] = {
    "product": lambda *factors: math.prod(factors),
    "floor_divide": lambda value, divisor: divisor and value // divisor,
    "modulo": lambda value, divisor: divisor and value % divisor,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "cast": int,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "guard": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
# Those that compiled formulas need not call.
_OPERATORS = {
    "product": " * ",
    "less": " < ",
    "less_equal": " <= ",
    "equal": " == ",
    "and": " & ",
    "or": " | ",
}


class Term(msgspec.Struct, array_like=True):
    """One of `FUNCTIONS` of earlier values, or "sum": `offset` plus each of them times its factor."""

    function: str
    arguments: tuple[int, ...]
    factors: tuple[int, ...] = ()
    offset: int = 0


class Formulas(msgspec.Struct):
    """Values are numbered: the symbols' sizes first, then one for each term. `results` picks among them."""

    symbols: list[str]
    terms: list[Term]
    results: list[int]

    @staticmethod
    def joined(symbols: list[str], parts: Sequence["Formulas"]) -> "Formulas":
        """The results of each part in turn, from these symbols."""
        whole = Formulas(symbols, [], [])
        for part in parts:
            places = [*map(symbols.index, part.symbols)]
            for term in part.terms:
                arguments = tuple(places[place] for place in term.arguments)
                places.append(len(symbols) + len(whole.terms))
                whole.terms.append(msgspec.structs.replace(term, arguments=arguments))
            whole.results += [places[place] for place in part.results]
        return whole

    def evaluate(self, sizes: Sequence[int]) -> list[int]:
        values = list(sizes)
        for term in self.terms:
            arguments = [values[place] for place in term.arguments]
            if term.function == "sum":
                values.append(sum(map(operator.mul, arguments, term.factors), term.offset))
            else:
                values.append(FUNCTIONS[term.function](*arguments))
        return [values[place] for place in self.results]

    def compiled(self) -> Callable[[Sequence[int]], list[int]]:
        """`evaluate` as one Python function, which is many times faster but takes a while to make.

        Only numbers enter its text: no name of a symbol, nor of a function.
        """
        names: dict[str, Any] = {}
        lines = ["def evaluate(sizes):", f"[{_variables(range(len(self.symbols)))}] = sizes"]
        for place, term in enumerate(self.terms, len(self.symbols)):
            if term.function == "sum":
                products = (f"v{each:d} * {factor:d}" for each, factor in zip(term.arguments, term.factors))
                value = " + ".join([*products, f"{term.offset:d}"])
            elif term.function in _OPERATORS:
                value = _variables(term.arguments, _OPERATORS[term.function])
            else:
                names[f"f{place}"] = FUNCTIONS[term.function]
                value = f"f{place}({_variables(term.arguments)})"
            lines.append(f"v{place} = {value}")
        exec("\n ".join([*lines, f"return [{_variables(self.results)}]"]), names)
        return names.pop("evaluate")


def _variables(places: Sequence[int], separator: str = ", ") -> str:
    return separator.join(f"v{place:d}" for place in places)
