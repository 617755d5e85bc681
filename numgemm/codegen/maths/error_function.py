"""The error function, its complement, and the normal distribution."""

from __future__ import annotations

import math
from decimal import Decimal

from numgemm.codegen.maths import precise
from numgemm.codegen.maths.exponentials import LOG2_E, ln2_parts, quick_exp2, small_expm1
from numgemm.codegen.maths.floats import flip_sign, fma, nearest_integer, scale
from numgemm.codegen.maths.polynomials import Fit, polynomial
from numgemm.codegen.values import Value, minimum, multiply_add, select
from numgemm.core.dtypes import FLOAT32, FLOAT64

# A limit, and log2 of the normal distribution's upper tail up to it: weighted least-squares fits in 50-digit
# arithmetic. The tail's error, times max(t, 1), is 9e-8 in float32 and 3e-16 in float64.
# fmt: off
_NORMAL_TAILS = {
    FLOAT32: (
        6.0,
        (-0.9999998219325307, -1.151114971280212, -0.4591202735073874, -0.05278474327414129,
         0.007508342461965126, -0.0004947432169750487, -3.2469609714165214e-05, 6.118364502789464e-06),
    ),
    FLOAT64: (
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

# From here on, erf rounds to 1 and erfc to 0.
_ERF_LIMITS = {FLOAT32: 4.0, FLOAT64: 6.0}
_ERFC_LIMITS = {FLOAT32: 10.25, FLOAT64: 27.5}

_POLE = 1.5  # erfc is smooth in u = x / (x + _POLE), which is bounded


def _erfc_exponent(centred: Decimal) -> Decimal:
    """`erfc(x) = e**(u P(u - 1/2) - x**2) / (1 + 2 x)`."""
    u = centred + Decimal("0.5")
    x = Decimal(_POLE) * u / (1 - u)
    return ((precise.erfc(x) * (1 + 2 * x)).ln() + x * x) / u


_ERF_NEAR = Fit(lambda z: (1 - precise.erfc(z.sqrt())) / z.sqrt() - 1, lambda z: Decimal(1), 0, 1, (7, 12))
_ERF_FAR = {
    dtype: Fit(
        lambda t: precise.erfc(t + 1).ln() / Decimal(2).ln(),
        lambda t: precise.erfc(t + 1),
        0,
        limit - 1,
        (7, 17),
    )
    for dtype, limit in _ERF_LIMITS.items()
}
_ERFC = {
    dtype: Fit(_erfc_exponent, lambda c: 2 * c + 1, -0.5, limit / (limit + _POLE) - 0.5, (11, 28))
    for dtype, limit in _ERFC_LIMITS.items()
}


def normal_tail(t: Value) -> tuple[Value, Value]:
    """For t >= 0: `erfc(t / sqrt(2)) / 2` in absolute terms, and `t` limited to where that is not 0."""
    limit, log2_tail = _NORMAL_TAILS[t.dtype]
    near = minimum(t, limit)
    return select(t > limit, 0.0, quick_exp2(polynomial(near, log2_tail), bounded=True)), near


def erf(x: Value) -> Value:
    size = minimum(abs(x), _ERF_LIMITS[x.dtype])
    far = 1.0 - quick_exp2(_ERF_FAR[x.dtype](size - 1.0), bounded=True)
    return flip_sign(select(size < 1.0, multiply_add(size, _ERF_NEAR(size * size), size), far), x)


def _tail(size: Value, x: Value, y: Value, halvings: int) -> Value:
    """`erfc(size) / 2**halvings`, where `x * y` is exactly the square that a rounded `size` stands for."""
    u, square, divisor = size / (size + _POLE), x * y, multiply_add(size, 2.0, 1.0)
    # What the square and the divisor lost to rounding joins the exponent.
    lost = fma(-x, y, square) + multiply_add(size, -2.0, divisor - 1.0) / divisor
    small = multiply_add(u, _ERFC[x.dtype](u - 0.5), lost)
    n, _ = nearest_integer(small - square, LOG2_E)
    high, low = ln2_parts(x.dtype)
    r = multiply_add(n, -high, -square) + multiply_add(n, -low, small)
    return scale((small_expm1(r) + 1.0) / divisor, n - halvings if halvings else n)


def erfc(x: Value) -> Value:
    size = minimum(abs(x), _ERFC_LIMITS[x.dtype])
    tail = _tail(size, size, size, 0)
    return select(x < 0.0, 2.0 - tail, tail)


def ndtr(x: Value) -> Value:
    size = minimum(abs(x), _ERFC_LIMITS[x.dtype] * math.sqrt(2))
    tail = _tail(size * math.sqrt(0.5), size, size * 0.5, 1)
    return select(x > 0.0, 1.0 - tail, tail)
