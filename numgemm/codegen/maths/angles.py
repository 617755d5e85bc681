"""Takes the quarter turns out of an angle of any size."""

from __future__ import annotations

import math

from numgemm.codegen.control import Variable, any_lane, when
from numgemm.codegen.maths.floats import FORMATS, bits, fma, nearest_integer
from numgemm.codegen.maths.precise import PI, in_parts
from numgemm.codegen.values import Value, multiply_add, select, unify
from numgemm.core.dtypes import FLOAT32, FLOAT64, raw_type

# The greatest angle that is left. A rounded 2 / pi takes it a little past an eighth of a turn.
REDUCED = 1.01 * math.pi / 4

# Up to 2 to this power, three floats hold enough of pi.
_NEAR = {FLOAT32: 17, FLOAT64: 40}


def reduce(x: Value) -> tuple[Value, Value]:
    """`(n, r)` with `x = n pi / 2 + r`, for `x >= 0`. Only the last two bits of the integer `n` count."""
    n, shifted = nearest_integer(x, float(2 / PI))
    r = x
    for part in in_parts(PI / 2, x.dtype, 3):
        r = fma(n, -part, r)
    turns, angle = Variable(bits(shifted) - FORMATS[x.dtype].bias), Variable(r)
    is_far = x > 2.0 ** _NEAR[x.dtype]
    with when(any_lane(is_far), likely=False):
        far_turns, far_angle = _reduce_far(x)
        turns.value = select(is_far, far_turns, turns.value)
        angle.value = select(is_far, select(x < math.inf, far_angle, math.nan), r)
    return turns.value, angle.value


def _high_product(x: Value, y: Value) -> Value:
    half = 4 * x.dtype.itemsize
    mask = (1 << half) - 1
    middle = (x >> half) * (y & mask) + (((x & mask) * (y & mask)) >> half)
    return (
        (x >> half) * (y >> half) + (middle >> half) + (((x & mask) * (y >> half) + (middle & mask)) >> half)
    )


def _turns_per_unit(x: Value) -> list[Value]:
    """Three words of the fraction of a turn that one unit in the last place of `x` makes, highest first."""
    _, mantissa, bias = FORMATS[x.dtype]
    width = 8 * x.dtype.itemsize
    # The table starts with a word of zeros, for the units that are less than 1.
    place = (x.view(raw_type(x.dtype)) >> mantissa) - (bias + mantissa - width)
    starts = (bias - mantissa + width) // width + 1
    table = [int(2 ** (width * word) / (2 * PI)) % 2**width for word in range(starts + 3)]
    words = unify(place, *table[:4])[1:]
    for start in range(1, starts):
        is_reached = place >= start * width
        words = [select(is_reached, table[start + i], word) for i, word in enumerate(words)]
    shift = place & (width - 1)
    return [(words[i] << shift) | ((words[i + 1] >> 1) >> (width - 1 - shift)) for i in range(3)]


def _reduce_far(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: in integers, where whole turns overflow and vanish."""
    raw, mantissa, bias = FORMATS[x.dtype]
    width, half = 8 * x.dtype.itemsize, 4 * x.dtype.itemsize
    units = (x.view(raw_type(x.dtype)) & ((1 << mantissa) - 1)) | (1 << mantissa)
    first, second, third = _turns_per_unit(x)
    low = units * second + _high_product(units, third)
    high = units * first + _high_product(units, second) + (1 << (width - 3))  # rounds to a quarter
    high = select(low < units * second, high + 1, high)

    def as_float(digit: Value, place: int) -> Value:
        unit = 2.0 ** (2 - half * place)  # in quarter turns
        anchor = (bias + mantissa + 2 - half * place) << mantissa
        return ((digit & ((1 << half) - 1)) | anchor).view(x.dtype) - unit * 2.0**mantissa

    total, lost = as_float((high << 2) >> (half + 2), 1) - 0.5, unify(x, 0.0)[1]
    for place, digit in enumerate((high, low >> half, low), 2):
        term = as_float(digit, place)
        total, lost = total + term, lost + ((total - (total + term)) + term)
    quarter, quarter_low = in_parts(PI / 2, x.dtype)
    angle = fma(total, quarter, multiply_add(total, quarter_low, lost * quarter))
    return (high >> (width - 2)).view(raw), angle
