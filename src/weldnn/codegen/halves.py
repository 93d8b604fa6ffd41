"""Conversions of 16-bit floats in integer arithmetic, for devices with no instruction for them."""

from __future__ import annotations

from weldnn.expr import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT16, DType, Expr, bitcast, cast, equal, select


def convert_half(value: Expr, dtype: DType) -> Expr:
    """Widen to float32, or narrow from it with ties to even."""
    if dtype is FLOAT32:
        bits = cast(bitcast(value, UINT16), INT32)
        return bitcast(bits << 16 if value.dtype is BFLOAT16 else _widen(bits), FLOAT32)
    bits = bitcast(value, INT32)
    if dtype is FLOAT16:
        return bitcast(cast(_narrow(bits), UINT16), FLOAT16)
    rounded = select(equal(value, value), bits + (bits >> 16 & 1) + 0x7FFF >> 16, 0x7FC0)
    return bitcast(cast(rounded, UINT16), BFLOAT16)


def _widen(bits: Expr) -> Expr:
    magnitude = bits & 0x7FFF
    # The exponent's bias grows by 112. Infinity and NaN move twice as far, to an exponent of all ones.
    normal = (magnitude << 13) + select(magnitude < 0x7C00, cast(112 << 23, INT32), 224 << 23)
    denormal = bitcast(cast(magnitude, FLOAT32) * 2.0**-24, INT32)
    return select(magnitude < 0x400, denormal, normal) | (bits & 0x8000) << 16


def _narrow(bits: Expr) -> Expr:
    magnitude = bits & 0x7FFFFFFF
    normal = magnitude - (112 << 23) + (magnitude >> 13 & 1) + 0xFFF >> 13
    # Adding 0.5 makes the last bit worth 2**-24, as in a float16 denormal, so the addition does the rounding.
    denormal = bitcast(bitcast(magnitude, FLOAT32) + 0.5, INT32) - (126 << 23)
    nan_or_infinity = select(magnitude > 0x7F800000, cast(0x7E00, INT32), 0x7C00)
    unsigned = select(magnitude < 113 << 23, denormal, select(magnitude < 143 << 23, normal, nan_or_infinity))
    return unsigned | bits >> 16 & 0x8000
