"""Resizing along any axes.

Every coordinate convention maps an output position to a ratio of integers, so the choice of source pixels is
exact and the same on every device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from weldnn import expr
from weldnn.errors import UnsupportedModelError
from weldnn.expr import (
    FLOAT64,
    INDEX,
    INT64,
    UINT64,
    Dim,
    DType,
    Expr,
    as_dim,
    as_expr,
    cast,
    clamp,
    float_type,
    maximum,
    polynomial,
    select,
)
from weldnn.graph import Index, Operand, Pattern, Shape, Tensor, TensorType, ceil_divide, replaced, require
from weldnn.ops.movement import Resampling
from weldnn.ops.quantization import saturate

MODES = ("nearest", "linear", "cubic")
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def as_fraction(value: float | Fraction) -> Fraction:
    """The simple ratio that a float32 stands for: 0.6 is 3/5."""
    if isinstance(value, Fraction):
        return value
    require(abs(value) < 2**24, f"a resize has a scale or a bound of {value}, wanted less than {2**24}")
    for bits in range(4, 29, 4):
        ratio = Fraction(float(value)).limit_denominator(1 << bits)
        if np.float32(float(ratio)) == np.float32(value):
            break
    return ratio


def scaled_size(length: Dim, scale: float | Fraction) -> Dim:
    """floor(length * scale), the size that a scale factor gives."""
    ratio = as_fraction(scale)
    require(ratio > 0, f"a resize has a scale of {scale}, wanted a positive number")
    # A product with a long numerator could overflow a device's indices.
    return as_dim((length if ratio.numerator < 2**12 else int(length)) * ratio.numerator // ratio.denominator)


@dataclass(frozen=True)
class _Position:
    """A place on an input axis: `numerator` / `denominator` pixels. Both are indices, or both int64."""

    numerator: Expr
    denominator: Expr

    def rounded(self, rounding: str) -> Expr:
        unit = self.denominator
        shifts: dict[str, Dim] = {
            "floor": 0,
            "ceil": unit - 1,
            "round_prefer_ceil": unit // 2,
            "round_prefer_floor": (unit - 1) // 2,
        }
        return cast((self.numerator + shifts[rounding]) // unit, INDEX)

    def fraction(self, dtype: DType) -> Expr:
        """How far this lies past the pixel before it."""
        return cast(self.numerator % self.denominator, dtype) * (1.0 / cast(self.denominator, dtype))


@dataclass(frozen=True)
class Resize(Resampling):
    """Gives each of `axes` its entry of `sizes`. The other attributes have the names and meanings of ONNX's.

    `scales` has one factor for each of `axes`, where that is not simply the ratio of the sizes, and `region`
    one (start, end) for tf_crop_and_resize. Integers are interpolated in float32, then rounded and saturated.

    TFLite's default is "asymmetric". Its nearest neighbour rounds by "floor", on "tf_half_pixel_for_nn" for
    half-pixel centres, but by "round_prefer_ceil" on "align_corners".
    """

    per_axis_fields = ()
    axes: tuple[int, ...]
    sizes: Shape
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    scales: tuple[float | Fraction, ...] | None = None
    antialias: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    region: tuple[tuple[float, float], ...] | None = None
    extrapolation_value: float = 0.0

    @property
    def name(self) -> str:
        return f"resize_{self.mode}"

    @property
    def pattern(self) -> Pattern:  # type: ignore[override]
        if self.mode == "nearest":
            return Pattern.SAMPLING if self._crops else Pattern.MOVEMENT
        return Pattern.REDUCTION if self.antialias or self.mode == "cubic" else Pattern.SAMPLING

    @property
    def interpolates(self) -> bool:
        return self.mode != "nearest" and not self._crops

    def selects_from(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs if self.pattern is Pattern.MOVEMENT else ()

    @property
    def _crops(self) -> bool:
        return self.coordinates == "tf_crop_and_resize"

    def infer(self, source: Tensor) -> TensorType:
        for name, choices in (("mode", MODES), ("coordinates", COORDINATES), ("rounding", ROUNDINGS)):
            value = getattr(self, name)
            require(value in choices, f"{name} is {value!r}, wanted one of {', '.join(choices)}")
        require(
            len(set(self.axes) & set(range(source.rank))) == len(self.axes),
            f"axes are {list(self.axes)}, wanted distinct axes of rank {source.rank}",
        )
        for name in ("sizes", "scales", "region"):
            if (values := getattr(self, name)) is not None:
                message = f"{name} is {list(values)}, wanted {len(self.axes)} entries"
                require(len(values) == len(self.axes), message)
        for scale in self.scales or ():
            require(as_fraction(scale) > 0, f"a resize has a scale of {scale}, wanted a positive number")
        require(
            self.mode == "nearest" or source.dtype is not expr.BOOL,
            f"a {self.mode} resize has an input of type bool, wanted a number",
        )
        # Integers are blended in float32, and the bounds of a crop are taken to that precision.
        if self.mode != "nearest" and (source.dtype is UINT64 or (source.dtype is FLOAT64 and self._crops)):
            raise UnsupportedModelError(f"{self.mode} {self.coordinates} interpolation of {source.dtype}")
        shape = source.shape
        if self._crops:
            # A crop's mapping needs static sizes. Asking for them now makes the runtime compile for each.
            for entry, axis in enumerate(self.axes):
                self._mapping(entry, shape[axis])
        for axis, size in zip(self.axes, self.sizes):
            message = f"cannot resize the empty axis {axis} of {list(source.shape)} to {size}"
            require((shape[axis] > 0) | (size <= 0), message)
            shape = replaced(shape, axis, size)
        return TensorType(shape, source.dtype)

    def _scale(self, entry: int, length: Dim) -> tuple[Dim, Dim]:
        """The scale of one axis, as output pixels and the input pixels that they cover."""
        size = self.sizes[entry]
        if self.scales is not None:
            return as_fraction(self.scales[entry]).as_integer_ratio()
        # Free sizes often differ by a constant factor, which saves the kernel a division.
        terms = [polynomial.split(as_expr(value)) for value in (size, length)]
        first, second = (math.gcd(offset, *factors.values()) for offset, factors in terms)
        if first and second and as_dim(size * second) == as_dim(length * first):
            return Fraction(first, second).as_integer_ratio()
        return size, length

    def _mapping(self, entry: int, length: Dim) -> tuple[Dim, Dim, Dim]:
        """(step, offset, unit), such that output x lies at (step * x + offset) / unit in the input."""
        size = self.sizes[entry]
        if self._crops:
            start, end = map(as_fraction, self.region[entry] if self.region else (0.0, 1.0))
            last, gaps = int(length) - 1, int(size) - 1
            slope = (end - start) * last / gaps if gaps else Fraction(0)
            origin = (start if gaps else (start + end) / 2) * last
            unit = math.lcm(slope.denominator, origin.denominator)
            # Bounds that are not simple ratios are rounded, by far less than float32's precision.
            unit = min(unit, 2**36)
            return math.trunc(slope * unit), math.trunc(origin * unit), unit
        if self.coordinates == "align_corners":
            return (1, 0, 1) if size == length else (length - 1, 0, maximum(size - 1, 1))
        outputs, inputs = self._scale(entry, length)
        if self.coordinates == "asymmetric" or (outputs == inputs and size == length):
            return inputs, 0, outputs
        offset = inputs if self.coordinates == "tf_half_pixel_for_nn" else inputs - outputs
        if self.coordinates == "half_pixel_symmetric":
            offset += length * outputs - size * inputs
        if self.coordinates == "pytorch_half_pixel":
            offset = select(size > 1, offset, 0)
        return 2 * inputs, offset, 2 * outputs

    def _positions(self, index: Index, shape: Shape) -> dict[int, _Position]:
        """Where the output at `index` lies in the input, on each axis that changes."""
        positions = {}
        for entry, axis in enumerate(self.axes):
            step, offset, unit = map(as_expr, self._mapping(entry, shape[axis]))
            if step == unit and offset == 0 and self.sizes[entry] == shape[axis]:
                continue
            # Indices have 32 bits on some devices. A free axis is taken to stay under 2**28 pixels.
            largest = max(step.high, -step.low) * min(index[axis].high, 2**28) + abs(offset.low) + unit.high
            dtype = INDEX if largest < 2**31 else INT64
            numerator = cast(index[axis], dtype) * cast(step, dtype) + cast(offset, dtype)
            positions[axis] = _Position(numerator, cast(unit, dtype))
        return positions

    def compute(self, index: Index, source: Operand) -> Expr:
        positions = self._positions(index, source.shape)
        if self.mode == "nearest" or not positions:
            value = _read(source, index, {axis: at.rounded(self.rounding) for axis, at in positions.items()})
        else:
            interpolate = self._filtered if self.antialias or self.mode == "cubic" else _linear
            value = interpolate(source, index, positions)
            if source.dtype.is_integer:
                low, high = max(source.dtype.low, expr.INT32.low), min(source.dtype.high, expr.INT32.high)
                value = cast(saturate(value, 0, low, high), source.dtype)
        if not self._crops:
            return value
        inside = expr.all_of(
            (at.numerator >= 0) & (at.rounded("ceil") < source.shape[axis]) for axis, at in positions.items()
        )
        return select(inside, value, expr.constant(self.extrapolation_value, value.dtype))

    def _weight(self, distance: Expr) -> Expr:
        """The filter: a triangle, or Keys's cubic."""
        if self.mode == "linear":
            return maximum(1.0 - distance, 0.0)
        return cubic_weight(distance, self.cubic_coefficient)

    def _filtered(self, source: Operand, index: Index, positions: dict[int, _Position]) -> Expr:
        """A weighted mean over the filter's support, which antialiasing widens on the axes that shrink."""
        radius = 2 if self.mode == "cubic" else 1
        radii, filter_scales, real = {}, {}, float_type(source.dtype)
        for axis in positions:
            entry = self.axes.index(axis)
            outputs, inputs = self._scale(entry, source.shape[axis]) if self.antialias else (1, 1)
            radii[axis] = as_dim(maximum(ceil_divide(radius * inputs, outputs), radius))
            filter_scales[axis] = expr.minimum(cast(outputs, real) / cast(inputs, real), 1.0)

        def pixel(axis: int, tap: Expr) -> Expr:
            return positions[axis].rounded("floor") + tap + 1 - radii[axis]

        def weight(axis: int, tap: Expr) -> Expr:
            distance = expr.absolute(cast(tap + 1 - radii[axis], real) - positions[axis].fraction(real))
            inside = (pixel(axis, tap) >= 0) & (pixel(axis, tap) < source.shape[axis])
            return select(
                inside | (not self.exclude_outside), self._weight(distance * filter_scales[axis]), 0.0
            )

        def total(axes: Sequence[int], pixels: dict[int, Expr]) -> Expr:
            if not axes:
                return cast(_read(source, index, pixels), real)
            axis, rest, taps = axes[0], axes[1:], (2 * radii[axes[0]],)
            result = expr.reduce(
                "sum", taps, lambda tap: total(rest, pixels | {axis: pixel(axis, tap)}) * weight(axis, tap)
            )
            if self.antialias or self.exclude_outside:
                result /= expr.reduce("sum", taps, lambda tap: weight(axis, tap))
            return result

        return total(list(positions), {})


def cubic_weight(distance: Expr, slope: float) -> Expr:
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1.0
    far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * slope
    return select(distance <= 1.0, near, select(distance < 2.0, far, 0.0))


def _read(source: Operand, index: Index, pixels: dict[int, Expr]) -> Expr:
    """The element at `index`, but at `pixels` on their axes, where the border repeats outwards."""
    clamped = {axis: clamp(pixel, 0, source.shape[axis] - 1) for axis, pixel in pixels.items()}
    return source[[clamped.get(axis, position) for axis, position in enumerate(index)]]


def _linear(source: Operand, index: Index, positions: dict[int, _Position]) -> Expr:
    real = float_type(source.dtype)

    # No `multiply_add`: every device must round alike, as a quantised resize comes through here.
    def blend(axes: Sequence[int], pixels: dict[int, Expr]) -> Expr:
        if not axes:
            return cast(_read(source, index, pixels), real)
        at = positions[axes[0]]
        before, after = (blend(axes[1:], pixels | {axes[0]: at.rounded("floor") + side}) for side in (0, 1))
        return before if at.fraction(real) == 0 else before + (after - before) * at.fraction(real)

    return blend(list(positions), {})
