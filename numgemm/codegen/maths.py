"""Elementary functions as branch-free polynomials, in float32 and float64.

A call to libm for each element would cost more than the product before it. NaN passes through all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Context
from fractions import Fraction
from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.target import current
from numgemm.codegen.values import Operand, Value, maximum, minimum, multiply_add, select, unify
from numgemm.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType


class _Precision(NamedTuple):
    raw: DType  # the integer of the same width
    mantissa: int
    bias: int
    ln2_high: float  # short enough that any exponent times it is exact
    exp_degree: int  # of the Taylor series on |r| <= ln(2) / 2
    log_terms: int  # of the atanh series on |s| <= 0.172
    log1p_terms: int  # the same on s <= 1/3
    exp2: Sequence[float]  # 2**r on |r| <= 1/2
    tail_limit: float
    log2_tail: Sequence[float]  # log2 of the normal distribution's upper tail on [0, tail_limit]


_LN2 = math.log(2)
_LN2_LOW = {0.693359375: -2.1219444005469057e-4, 0.6931471803691238: 1.9082149292705877e-10}

# The fitted polynomials are weighted least-squares fits in 50-digit arithmetic. The tail's error,
# times max(t, 1), is 9e-8 in float32 and 3e-16 in float64; that of float32's 2**r is 8e-8, relative.
# fmt: off
_PRECISIONS = {
    FLOAT32: _Precision(
        INT32, 23, 127, 0.693359375, 6, 4, 6,
        (1.0000000716523745, 0.6931469669935338, 0.2402211973132709, 0.05550713389840963,
         0.009675541033711207, 0.0013276434380377759),
        6.0,
        (-0.9999998219325307, -1.151114971280212, -0.4591202735073874, -0.05278474327414129,
         0.007508342461965126, -0.0004947432169750487, -3.2469609714165214e-05, 6.118364502789464e-06),
    ),
    FLOAT64: _Precision(
        INT64, 52, 1023, 0.6931471803691238, 13, 10, 16,
        tuple(_LN2**power / math.factorial(power) for power in range(13)),
        9.0,
        (-0.9999999999999997, -1.1511040990722408, -0.4592240942605627, -0.052421193364565626,
         0.006899129139294835, 5.3351141907511476e-05, -0.000305887246466021, 7.525170711716471e-05,
         -2.3409117878745285e-06, -4.0923284621554076e-06, 1.3092849528848724e-06, -7.445967692359363e-08,
         -9.230273681079392e-08, 4.5997143741398285e-08, -1.3007739977823117e-08, 2.6097317749394293e-09,
         -3.9025273931987615e-10, 4.359047439746277e-11, -3.5471193362549098e-12, 1.9898115862219687e-13,
         -6.881183967049045e-15, 1.1049150940650936e-16),
    ),
}
# fmt: on


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(x, total, coefficient)
    return unify(x, total)[1]


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def copysign(size: Value, sign: Value) -> Value:
    raw = _PRECISIONS[size.dtype].raw
    sign_bit = 1 << (8 * raw.itemsize - 1)
    return (abs(size).view(raw) | (sign.view(raw) & sign_bit)).view(size.dtype)


def reciprocal(x: Value) -> Value:
    fast = current().fast("reciprocal", x)
    return 1.0 / x if fast is None else fast


def _nearest_integer(x: Value, factor: float) -> tuple[Value, Value]:
    """`x * factor` rounded: as a float, and as bits that end with the integer."""
    precision = _PRECISIONS[x.dtype]
    magic = 1.5 * 2.0**precision.mantissa
    shifted = x + magic if factor == 1 else multiply_add(x, factor, magic)
    return shifted - magic, shifted.view(precision.raw)


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    """0 just below the normal range and infinity just above it. High bits of `exponent` are ignored."""
    precision = _PRECISIONS[dtype]
    return ((exponent + precision.bias) << precision.mantissa).view(dtype)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """`(n, its bits, e**r - 1)` for `x = n ln(2) + r`."""
    precision = _PRECISIONS[x.dtype]
    n, raw = _nearest_integer(x, 1 / _LN2)
    r = multiply_add(n, -_LN2_LOW[precision.ln2_high], multiply_add(n, -precision.ln2_high, x))
    series = [1 / math.factorial(power) for power in range(2, precision.exp_degree + 1)]
    return n, raw, multiply_add(r * r, polynomial(r, series), r)


def exp(x: Value) -> Value:
    precision = _PRECISIONS[x.dtype]
    limit = (precision.bias + precision.mantissa + 3) * _LN2
    n, raw, excess = _reduce(clamp(x, -limit, limit))
    # Two factors reach the subnormals and the last binade, which one could not.
    _, half = _nearest_integer(n, 0.5)
    return (excess + 1.0) * _power_of_two(half, x.dtype) * _power_of_two(raw - half, x.dtype)


def exp2(x: Value, bounded: bool = False) -> Value:
    """Quicker than `exp`, but 0 for subnormal results and infinite from halfway up the last binade."""
    fast = current().fast("exp2", x)
    if fast is not None:
        return fast
    precision = _PRECISIONS[x.dtype]
    x = x if bounded else clamp(x, -precision.bias, precision.bias + 1)
    n, raw = _nearest_integer(x, 1)
    return polynomial(x - n, precision.exp2) * _power_of_two(raw, x.dtype)


def expm1_below(x: Value, limit: float) -> Value:
    """`e**min(x, limit) - 1`, for a limit far from overflow."""
    _, raw, excess = _reduce(clamp(x, -40.0, limit))
    scale = _power_of_two(raw, x.dtype)
    return multiply_add(scale, excess, scale - 1.0)


def tanh(x: Value) -> Value:
    grown = expm1_below(abs(x) * 2.0, 40.0)
    return copysign(grown / (grown + 2.0), x)


def _atanh_excess(s: Value, terms: int) -> Value:
    """`2 atanh(s) - 2 s`."""
    square = s * s
    return s * square * polynomial(square, [2 / (2 * term + 3) for term in range(terms)])


def log1p_unit(x: Value) -> Value:
    """`log(1 + x)` on [0, 1]."""
    s = x / (x + 2.0)
    return multiply_add(s, 2.0, _atanh_excess(s, _PRECISIONS[x.dtype].log1p_terms))


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """`(e, f)` with `x = 2**e (1 + f)` and `1 + f` within a factor of sqrt(2) of 1."""
    precision = _PRECISIONS[x.dtype]
    subnormal = x < 2.0 ** (1 - precision.bias)
    raw = select(subnormal, x * 2.0**precision.mantissa, x).view(precision.raw)
    root_half = int((precision.bias - 2 + math.sqrt(2)) * 2**precision.mantissa)
    exponent = (raw - root_half) >> precision.mantissa
    e = cast(cast(exponent, INT32), x.dtype)
    fraction = (raw - (exponent << precision.mantissa)).view(x.dtype) - 1.0
    return select(subnormal, e - precision.mantissa, e), fraction


def _log_limits(x: Value, ordinary: Value) -> Value:
    ends = select(x == 0.0, -math.inf, select(x > 0.0, x, math.nan))
    return select((x > 0.0) & (x < math.inf), ordinary, ends)


def log(x: Value) -> Value:
    e, f = _split_exponent(x)
    s = f / (f + 2.0)
    fraction = multiply_add(s, 2.0, _atanh_excess(s, _PRECISIONS[x.dtype].log_terms))
    return _log_limits(x, multiply_add(e, _LN2, fraction))


def _fma(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z`, rounded once on every machine."""
    return current().intrinsic("fma", *unify(x, y, z))


def _in_two_parts(number: Fraction, dtype: DType) -> tuple[float, float]:
    high = float(dtype.type(float(number)))
    return high, float(number - Fraction(high))


def _log_in_two_parts(x: Value) -> tuple[Value, Value]:
    """Their sum has about six bits more than one float."""
    precision = _PRECISIONS[x.dtype]
    e, f = _split_exponent(x)
    s = f / (f + 2.0)
    s_error = _fma(-s, f, f - 2.0 * s) / (f + 2.0)
    whole = e * precision.ln2_high
    head = whole + 2.0 * s
    small = multiply_add(e, _LN2_LOW[precision.ln2_high], s_error * multiply_add(s * s, 2.0, 2.0))
    rest = ((whole - head) + 2.0 * s) + (small + _atanh_excess(s, precision.log_terms + 1))
    high = head + rest
    return _log_limits(x, high), (head - high) + rest


def log_to_base(x: Value, base: int) -> Value:
    """Exact for the powers of `base`, since only the last rounding loses more than a fraction of a bit."""
    high, low = _log_in_two_parts(x)
    factor, excess = _in_two_parts(1 / Fraction(Context(prec=40).ln(base)), x.dtype)
    return _log_limits(x, _fma(high, factor, multiply_add(high, excess, low * factor)))


def _scaled_exp(high: Value, low: Value, factor: Operand) -> Value:
    """`factor * e**(high + low)`. The power is within half a unit in the last place before it is rounded."""
    precision = _PRECISIONS[high.dtype]
    bounded = clamp(high, -2 * precision.bias * _LN2, 2 * (precision.bias + 1) * _LN2)
    n, raw = _nearest_integer(bounded, 1 / _LN2)
    coarse = multiply_add(n, -precision.ln2_high, bounded)
    fine = multiply_add(n, -_LN2_LOW[precision.ln2_high], select(bounded == high, low, 0.0))
    r = coarse + fine
    head = r + 1.0
    lost = multiply_add((coarse - r) + fine, head, (1.0 - head) + r)
    series = [1 / math.factorial(power) for power in range(2, precision.exp_degree + 3)]
    mantissa = head + multiply_add(r * r, polynomial(r, series), lost)
    # In two steps, so that a small factor can bring back a power that would overflow.
    _, half = _nearest_integer(n, 0.5)
    return mantissa * _power_of_two(half, high.dtype) * factor * _power_of_two(raw - half, high.dtype)


def power(x: Value, y: Value, factor: Operand = 1) -> Value:
    """`factor` times C's `pow`, except that a NaN in `x` passes even when `y` is 0.

    A power that can be represented is exact. The float nearest to 1/3 counts as a third, for cube roots.
    """
    x, y = unify(x, y)
    # The exponent can reach 88, or 709, so a rounded logarithm would lose that many ulps.
    high, low = _log_in_two_parts(abs(x))
    exponent = y * high
    third, excess = _in_two_parts(Fraction(1, 3), x.dtype)
    y_low = select(abs(y) == third, y * (3 * excess), 0.0)
    error = multiply_add(y_low, high, multiply_add(y, low, _fma(y, high, -exponent)))
    is_one = ((y == 0.0) & (x == x)) | (abs(x) == 1.0)
    size = select(is_one, unify(x, factor)[1], _scaled_exp(exponent, error, factor))
    whole = current().intrinsic("rint", y) == y
    odd = whole & (current().intrinsic("rint", y * 0.5) != y * 0.5)
    return select(
        (x < 0.0) & (x > -math.inf) & ~whole,
        math.nan,
        select(odd, size * copysign(unify(x, 1.0)[1], x), size),
    )


def hypot(x: Value, y: Value) -> Value:
    """Exact where the result can be represented."""
    x, y = unify(abs(x), abs(y))
    long, short = select(x < y, y, x), select(x < y, x, y)
    # A power of two keeps the squares in range.
    far = 2.0 ** (_PRECISIONS[x.dtype].bias // 3)
    scale = select(long > far, far**-2, select(long < 1 / far, unify(x, far**2)[1], 1.0))
    a, b = long * scale, short * scale
    a_square, b_square = a * a, b * b
    total = a_square + b_square
    lost = ((a_square - total) + b_square) + (_fma(a, a, -a_square) + _fma(b, b, -b_square))
    root = current().intrinsic("sqrt", total)
    corrected = select(root > 0.0, root + (_fma(-root, root, total) + lost) / (2.0 * root), root)
    return select((x == math.inf) | (y == math.inf), math.inf, corrected / scale)


def normal_tail(t: Value) -> tuple[Value, Value]:
    """For t >= 0: `erfc(t / sqrt(2)) / 2` in absolute terms, and `t` limited to where that is not 0."""
    precision = _PRECISIONS[t.dtype]
    near = minimum(t, precision.tail_limit)
    tail = exp2(polynomial(near, precision.log2_tail), bounded=True)
    return select(t > precision.tail_limit, 0.0, tail), near


def erf(x: Value) -> Value:
    terms = range(_PRECISIONS[x.dtype].exp_degree)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    far = multiply_add(normal_tail(abs(x) * math.sqrt(2))[0], -2.0, 1.0)
    return select(abs(x) < 0.5, x * polynomial(x * x, series), copysign(far, x))
