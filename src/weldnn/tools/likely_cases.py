"""Compiles the cases that runs are likely to meet, beyond the usual one. `graph/cases.py` explains cases.

It makes up inputs of a few sizes, and lets the guards say which of them need a program of their own.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator

import numpy as np

from weldnn.errors import InputError, ShapeMismatch, UnsupportedModelError
from weldnn.interface import Interface, TensorInfo
from weldnn.runtime.options import Shapes
from weldnn.runtime.variants import Variant, Variants

# A decoder's past, and the new tokens of one run. Its mask is as long as both.
_PAST, _LENGTH = 32, 64
_BATCHES, _PASTS, _LENGTHS = (1, 2), (0, _PAST, 1), (_LENGTH, 1, _PAST + _LENGTH, _PAST + 1)
_MOST_FLAGS, _MOST_COMBINATIONS = 2, 4096
# For each value of the flags: how many programs are compiled, and how many tries may fail.
_MOST_CASES = 6


def compile_likely_cases(variants: Variants, pinned: Shapes) -> None:
    """An empty past, a size of 1 that broadcasts, and each value of a flag such as `use_cache_branch`."""
    general = variants.general
    inputs = general.interface.inputs
    if any(info.is_sequence or pinned.get(info.name, info.shape) is None for info in inputs):
        return
    flags = [info.name for info in inputs if info.dtype == bool and info.shape in ((), (1,))][:_MOST_FLAGS]
    if general.program is None and general.needed_value not in flags:
        return
    for values in itertools.product((False, True), repeat=len(flags)):
        _compile_cases(variants, pinned, dict(zip(flags, values)))


def _compile_cases(variants: Variants, pinned: Shapes, flags: dict[str, bool]) -> None:
    interface = variants.general.interface
    # The first program for these flags, whose conditions tell which sizes go together.
    first = variants.general if variants.general.program and not flags else None
    found: set[Variant] = set()
    # The kinds of input that are not worth another try: what that program's guards find, and which are empty.
    given_up: set[Hashable] = set()
    for shapes in _likely_shapes(interface, pinned):
        # Where each size is a case, made-up ones are of no use.
        if max(len(found), len(given_up)) >= _MOST_CASES or (first and first.deferred):
            return
        arrays = {
            info.name: np.broadcast_to(np.array(flags.get(info.name, 1), info.dtype), shapes[info.name])
            for info in interface.inputs
        }
        findings = _findings(first, arrays) if first else ()
        case = findings, tuple(name for name, array in arrays.items() if not array.size)
        if findings is None or case in given_up:
            continue
        try:
            variant, _ = variants.walk(pinned, arrays)
        except (InputError, UnsupportedModelError):
            given_up.add(case)
            continue
        first = first or variant
        if variant.deferred:
            given_up.add(case)
        else:
            found.add(variant)


def _findings(variant: Variant, arrays: dict[str, np.ndarray]) -> Hashable | None:
    """What the program's guards find, or None if the sizes do not go together."""
    assert variant.program is not None
    sizes, findings = variant.guards.test(arrays)
    with contextlib.suppress(ShapeMismatch):
        if sizes.keys() >= set(variant.program.conditions.tests.symbols):
            variant.program.conditions.check(sizes)
        return findings
    return None


def _likely_shapes(interface: Interface, pinned: Shapes) -> Iterator[dict[str, list[int]]]:
    """Each combination of a few sizes for the free dimensions, the plainest first."""
    choices: dict[Hashable, tuple[int, ...]] = {}
    patterns: dict[str, list[Hashable]] = {}
    for info in interface.inputs:
        shape = pinned.get(info.name, info.shape) or ()
        may_be_past = len(interface.inputs) > 1 and any(_is_like(info, each) for each in interface.outputs)
        # Unnamed axes in the same place of like inputs count as one, or a decoder would have hundreds.
        patterns[info.name] = [(shape, axis) if size is None else size for axis, size in enumerate(shape)]
        for axis, key in enumerate(patterns[info.name]):
            if not isinstance(key, int):
                is_batch = axis == 0 and len(shape) > 1
                sizes = _BATCHES if is_batch else _PASTS if may_be_past else _LENGTHS
                # A dimension that an input of another kind also has is no past.
                if choices.setdefault(key, sizes) == _PASTS:
                    choices[key] = sizes
    combinations = itertools.islice(itertools.product(*choices.values()), _MOST_COMBINATIONS)
    for combination in sorted(combinations, key=lambda each: sum(map(tuple.index, choices.values(), each))):
        chosen = dict(zip(choices, combination))
        yield {
            name: [key if isinstance(key, int) else chosen[key] for key in pattern]
            for name, pattern in patterns.items()
        }


def _is_like(info: TensorInfo, output: TensorInfo) -> bool:
    """Whether the output could come back as this input."""
    ours, theirs = info.shape or (), output.shape or ()
    fixed = [(a, b) for a, b in zip(ours, theirs) if isinstance(a, int) and isinstance(b, int)]
    return info.dtype == output.dtype and len(ours) == len(theirs) and all(a == b for a, b in fixed)
