"""int64 as a pair of 32-bit words, the low one first, for OpenCL devices that have no 64-bit integers.

Even a model without int64 tensors may need them: to test an index, or to round in fixed point.
"""

from __future__ import annotations

from weldnn.expr import FLOAT32, INT64, UINT32, DType

PAIR = "uint2"
# The primitives that have a function `pair_NAME` below. C's own operators do for the bitwise ones and select.
OPERATIONS = (
    *("add", "subtract", "multiply", "quotient", "remainder", "shift_left", "shift_right"),
    *("less", "less_equal", "equal", "minimum", "maximum"),
)
PRELUDE = """\
static uint2 pair_of_int(int a) { return (uint2)((uint)a, (uint)(a >> 31)); }
static uint2 pair_add(uint2 a, uint2 b) { return (uint2)(a.x + b.x, a.y + b.y + (a.x + b.x < a.x)); }
static uint2 pair_subtract(uint2 a, uint2 b) { return (uint2)(a.x - b.x, a.y - b.y - (a.x < b.x)); }
static uint2 pair_multiply(uint2 a, uint2 b) {
  return (uint2)(a.x * b.x, mul_hi(a.x, b.x) + a.x * b.y + a.y * b.x);
}
static int pair_equal(uint2 a, uint2 b) { return (a.x == b.x) & (a.y == b.y); }
static int pair_less(uint2 a, uint2 b) { return a.y == b.y ? a.x < b.x : (int)a.y < (int)b.y; }
static int pair_less_equal(uint2 a, uint2 b) { return !pair_less(b, a); }
static uint2 pair_minimum(uint2 a, uint2 b) { return pair_less(a, b) ? a : b; }
static uint2 pair_maximum(uint2 a, uint2 b) { return pair_less(a, b) ? b : a; }
// OpenCL shifts a word by the count modulo 32. Two shifts in a row make one by 32 - count, even for 0.
static uint2 pair_shift_left(uint2 a, uint2 by) {
  uint low = a.x << by.x;
  return by.x & 32 ? (uint2)(0u, low) : (uint2)(low, a.y << by.x | a.x >> 1 >> ~by.x);
}
static uint2 pair_shift_right(uint2 a, uint2 by) {
  int high = (int)a.y >> by.x;
  return by.x & 32 ? pair_of_int(high) : (uint2)(a.x >> by.x | a.y << 1 << ~by.x, (uint)high);
}
static uint2 pair_negate_if(int is_negative, uint2 a) { return is_negative ? pair_subtract(0u, a) : a; }
static uint2 pair_magnitude(uint2 a) { return pair_negate_if(a.y >> 31, a); }
// Bit by bit. The dividend's bits move into the remainder, and the quotient's take their place.
static uint2 pair_quotient(uint2 a, uint2 b) {
  uint2 bits = pair_magnitude(a), divisor = pair_magnitude(b), rest = 0u;
  for (int step = 0; step < 64; step++) {
    rest = (uint2)(rest.x << 1 | bits.y >> 31, rest.y << 1 | rest.x >> 31);
    uint fits = rest.y == divisor.y ? rest.x >= divisor.x : rest.y > divisor.y;
    rest = fits ? pair_subtract(rest, divisor) : rest;
    bits = (uint2)(bits.x << 1 | fits, bits.y << 1 | bits.x >> 31);
  }
  return pair_negate_if((a.y ^ b.y) >> 31, bits);
}
static uint2 pair_remainder(uint2 a, uint2 b) {
  return pair_subtract(a, pair_multiply(pair_quotient(a, b), b));
}
// The top 32 bits, with the last set if any below them is, round as all 64 do.
static float pair_to_float(uint2 a) {
  uint2 size = pair_magnitude(a);
  uint zeros = clz(size.y);
  uint2 top = pair_shift_left(size, zeros);
  float rounded = (float)(top.y | (top.x != 0u)) * as_float((127u + 32u - zeros) << 23);
  return a.y >> 31 ? -rounded : rounded;
}
// It saturates, and takes NaN to 0, as convert_long_sat does.
static uint2 pair_of_float(float a) {
  float size = fabs(a), high = floor(size * 0x1p-32f);
  uint2 words = (uint2)(convert_uint_sat(size - high * 0x1p32f), convert_uint_sat(high));
  uint2 limit = a < 0.0f ? (uint2)(0u, 0x80000000u) : (uint2)(0xFFFFFFFFu, 0x7FFFFFFFu);
  return size >= 0x1p63f ? limit : pair_negate_if(a < 0.0f, words);
}
"""


def literal(value: int) -> str:
    return f"(({PAIR})({value & 0xFFFFFFFF}u, {value >> 32 & 0xFFFFFFFF}u))"


def cast(text: str, source: DType, target: DType) -> str | None:
    """A conversion that passes through 64 bits, or None for any other."""
    if source is INT64:
        return f"pair_to_float({text})" if target.is_float else f"{text}.x"
    if source is FLOAT32:
        return {INT64: f"pair_of_float({text})", UINT32: f"pair_of_float({text}).x"}.get(target)
    if target is INT64:
        return f"({PAIR})({text}, 0u)" if source is UINT32 else f"pair_of_int({text})"
    return None
