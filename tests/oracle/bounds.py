"""Running error analysis: every value carries a bound on how far a correct kernel may be from it.

Tolerances therefore come from the arithmetic of each element, and no test chooses its own.
"""

import itertools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from . import dtypes

# The cost of one step: two roundings, since a kernel may regroup (x * s * t, x * (1 / s)). In float64 the
# oracle rounds as coarsely as the kernel, which doubles it.
STEP = {"float32": 2.0**-23, "float64": 2.0**-51}


def to_float64(array):
    array = np.asarray(array)
    # Older ml_dtypes convert their types to float64 only by way of a narrower type.
    if array.dtype.name in dtypes.BEYOND_NUMPY:
        array = array.astype(np.float32)
    return array.astype(np.float64)


@dataclass
class Approx:
    """`value` give or take `error`, computed in the float type `real`. An infinite error allows anything."""

    value: np.ndarray
    error: np.ndarray
    real: str

    @classmethod
    def of(cls, array, real):
        """An input, which a kernel rounds to `real` as it loads it."""
        value = to_float64(array)
        error = np.where(np.isfinite(value), abs(value - value.astype(real)), 0.0)
        return cls(value, error, real)

    @classmethod
    def dot(cls, a, b, magnitude, real):
        """`a @ b` summed in any order, where `magnitude` is the sum of the terms' absolute values."""
        k = a.shape[-1]
        # BLAS may skip zeros, and with them 0 * inf.
        finite = np.isfinite(a).all() and np.isfinite(b).all()
        value = a @ b if finite else np.einsum("...mk,...kn->...mn", a, b)
        # The worst case grows with K, but roundings of random data add up like sqrt(K) (Higham and Mary).
        steps = min(k, 2 * math.sqrt(k)) + 2
        return cls(value, np.where(np.isfinite(value), steps * STEP[real] * magnitude, 0.0), real)

    def apply(self, function, *others, relative=None, absolute=0.0):
        """`function` of this and `others`, itself computed to within `relative` and `absolute`."""
        inputs = [self, *(x if isinstance(x, Approx) else Approx.of(x, self.real) for x in others)]
        value = np.asarray(function(*(x.value for x in inputs)), np.float64)
        error = np.zeros(value.shape)
        ends = [(x.value - x.error, x.value + x.error) if np.any(x.error) else (x.value,) for x in inputs]
        for corner in itertools.product(*ends):
            moved = function(*corner)
            same = (moved == value) | (np.isnan(moved) & np.isnan(value))
            distance = np.where(same, 0.0, abs(moved - value))
            error = np.maximum(error, np.where(np.isnan(distance), np.inf, distance))
        relative = STEP[self.real] if relative is None else relative
        if relative:
            tiniest = float(np.finfo(self.real).smallest_subnormal)
            error = error + np.where(np.isfinite(value), relative * abs(value) + absolute + tiniest, 0.0)
        for x in inputs:
            error = np.where(np.isinf(x.error), np.inf, error)
        return Approx(value, error, self.real)._overflowed()

    def _overflowed(self):
        largest = float(np.finfo(self.real).max)
        surely = abs(self.value) - self.error > largest
        value = np.where(surely, np.copysign(np.inf, self.value), self.value)
        return Approx(value, np.where(surely, 0.0, self.error), self.real)


@dataclass
class Expected:
    """Each stored element lies in [low, high], is NaN where they are, and is anything where `free`."""

    dtype: str
    low: np.ndarray
    high: np.ndarray
    free: np.ndarray | bool = False

    @classmethod
    def exactly(cls, integers, dtype):
        """The store of exact integers: it saturates, once."""
        if dtype == "bool":
            stored = np.asarray(integers != 0, bool)
        elif dtype in dtypes.FLOATS:
            return cls.near(Approx.of(integers, "float64"), dtype)
        else:
            low, high = dtypes.limits(dtype)
            if integers.dtype != object:
                high = min(high, 2**63 - 1)
            stored = np.clip(integers.ravel(), low, high).astype(dtype).reshape(integers.shape)
        return cls(dtype, stored, stored)

    @classmethod
    def near(cls, x, dtype):
        """The store of a float. Rounding is monotonic, so the ends of the range give the bounds."""
        free = np.isinf(x.error)
        error = np.where(free, 0.0, x.error)
        low, high = x.value - error, x.value + error
        if dtype == "bool":
            return cls(dtype, (low > 0) | (high < 0), (low != 0) | (high != 0), free | np.isnan(x.value))
        return cls(dtype, _store(low, dtype, -1), _store(high, dtype, +1), free)

    @property
    def shape(self):
        return self.low.shape

    def map(self, function):
        """The same expectation with its elements rearranged."""
        free = np.broadcast_to(self.free, self.shape)
        return Expected(self.dtype, function(self.low), function(self.high), function(free))

    def check(self, result):
        result = np.asarray(result)
        assert result.dtype == dtypes.dtype(self.dtype), f"the result is {result.dtype}, not {self.dtype}"
        assert result.shape == self.shape, f"the result has the shape {result.shape}, not {self.shape}"
        assert result.size < 64 or np.mean(self.free) < 0.5, "these inputs leave the oracle little to check"
        if self.dtype == "bool":
            result = result.view(np.uint8)  # a byte other than 0 and 1 is a fault too
        with np.errstate(all="ignore"):
            got = to_float64(result) if self.low.dtype == np.float64 else result
        right = ((self.low <= got) & (got <= self.high)) | ((self.low != self.low) & (got != got)) | self.free
        if not right.all():
            wrong = [tuple(index) for index in np.argwhere(~right).tolist()]
            lines = [f"  {i}: {got[i]!r} not in [{self.low[i]!r}, {self.high[i]!r}]" for i in wrong[:5]]
            summary = (
                f"{len(wrong)} of {result.shape} {self.dtype} elements are wrong, the last at {wrong[-1]}:"
            )
            raise AssertionError("\n".join([summary, *lines]))


def _store(value, dtype, direction):
    if dtype in (*dtypes.FLOAT8S, dtypes.FLOAT4):
        value = np.where(np.isnan(value), 0.0, value) if dtype == dtypes.FLOAT4 else value
        return np.asarray(_round_to(np.clip(value, -dtypes.largest(dtype), dtypes.largest(dtype)), dtype))
    if dtype not in dtypes.FLOATS:
        low, high = dtypes.limits(dtype)
        return np.asarray(np.clip(np.rint(np.where(np.isnan(value), 0.0, value)), float(low), float(high)))
    if dtype == "float64":
        return np.asarray(value)
    stored = _round_to(value, dtype)
    # A float64 may reach a 16-bit type by way of float32, as it does in ml_dtypes.
    twice = _round_to(_round_to(value, "float32"), dtype)
    return np.asarray(np.minimum(stored, twice) if direction < 0 else np.maximum(stored, twice))


def _round_to(value, dtype):
    """float64 rounded half to even to a narrower float type, subnormals and overflow included."""
    info = ml_dtypes.finfo(dtypes.dtype(dtype))
    spacing = np.ldexp(1.0, np.maximum(np.frexp(value)[1] - 1, int(info.minexp)) - int(info.nmant))
    rounded = np.rint(value / spacing) * spacing
    return np.where(abs(rounded) > float(info.max), np.copysign(np.inf, value), rounded)
