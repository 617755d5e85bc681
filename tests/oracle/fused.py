"""A fused function is its own oracle: NumPy runs it for the types, and on floats that carry error bounds."""

import contextlib
import math

import numpy as np

from . import dtypes
from .bounds import STEP, Approx, Expected

_ARITHMETIC = "add subtract multiply divide sqrt square reciprocal"
_EXACT = "negative positive conjugate absolute fabs minimum maximum fmin fmax"
# These jump, so they are tested on values that have no error, and in the type that a kernel works in.
_JUMPING = """floor ceil trunc rint sign copysign heaviside ldexp frexp modf fmod
    remainder floor_divide divmod"""
_STEPS = {**dict.fromkeys(_ARITHMETIC.split(), 1), **dict.fromkeys(_EXACT.split(), 0)}
_STEPS_OF_A_FUNCTION = 4


@contextlib.contextmanager
def numpy_2():
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        if np.__version__.startswith("1."):
            stack.callback(np._set_promotion_state, np._get_promotion_state())
            np._set_promotion_state("weak")
        yield


def _is_float(x):
    return x.dtype.name in dtypes.FLOATS


def _real(dtype):
    return "float64" if dtype == np.float64 else "float32"


def _plain(x):
    return x.plain if isinstance(x, Bounded) else x


def _wide(x):
    if not isinstance(x, Bounded):
        return x
    return x.approx.value.astype(x.approx.real) if x.approx else x.plain


def _approx(x, real):
    if isinstance(x, Bounded) and x.approx:
        return Approx(x.approx.value, x.approx.error, real)
    return Approx.of(_plain(x), real)


def _total(x, count):
    # No sum is deeper than a block's length and a tree of blocks, and roundings add up like a random walk.
    steps = min(count, 2 * math.sqrt(count)) + 2
    value = x.value.sum(-1, keepdims=True)
    error = (x.error + steps * STEP[x.real] * abs(x.value)).sum(-1, keepdims=True)
    return Approx(value, np.where(np.isfinite(value), error, 0.0), x.real)


def _reduce(name, x, ddof):
    count = x.value.shape[-1]
    if name in ("max", "min"):
        return Approx(getattr(x.value, name)(-1, keepdims=True), x.error.max(-1, keepdims=True), x.real)
    if name == "sum":
        return _total(x, count)
    mean = _total(x, count).apply(np.divide, count)
    if name == "mean":
        return mean
    variance = _total(x.apply(np.subtract, mean).apply(np.square), count).apply(
        np.divide, max(count - ddof, 0)
    )
    return variance if name == "var" else variance.apply(lambda v: np.sqrt(np.maximum(v, 0)))


def _reduction(name):
    def method(self, axis=None, keepdims=False, **options):
        plain = getattr(self.plain, name)(axis=axis, keepdims=keepdims, **options)
        if not _is_float(plain):
            return Bounded(getattr(_wide(self), name)(axis=axis, keepdims=keepdims, **options))
        x = _reduce(name, _approx(self, _real(plain.dtype)), options.get("ddof", 0))
        return Bounded(plain, Approx(x.value.reshape(plain.shape), x.error.reshape(plain.shape), x.real))

    return method


class Bounded(np.lib.mixins.NDArrayOperatorsMixin):
    """`plain` has NumPy's type and shape, and the value too unless it is a float."""

    def __init__(self, plain, approx=None):
        self.plain = np.asarray(plain)
        self.dtype, self.shape, self.ndim = self.plain.dtype, self.plain.shape, self.plain.ndim
        self.approx = approx or (Approx.of(plain, _real(self.dtype)) if _is_float(self.plain) else None)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        plain, name = ufunc(*map(_plain, inputs)), ufunc.__name__
        if name in ("nextafter", "spacing"):  # Narrow floats step through their own values.
            return Bounded(plain)
        if ufunc.nout == 2:
            return tuple(map(_keeping_type, plain, ufunc(*map(_wide, inputs))))
        if not _is_float(plain) or name in _JUMPING.split():
            result = _keeping_type(plain, ufunc(*map(_wide, inputs)))
        else:
            first, *others = (_approx(x, _real(plain.dtype)) for x in inputs)
            relative = _STEPS.get(name, _STEPS_OF_A_FUNCTION) * STEP[first.real]
            result = Bounded(plain, first.apply(ufunc, *others, relative=relative))
        if out is None:
            return result
        (target,) = out
        target.plain = result.plain.astype(target.dtype)
        target.approx = result.approx and _approx(result, _real(target.dtype)).apply(np.positive)
        return target

    def __array_function__(self, function, types, arguments, keywords):
        if function not in (np.where, np.clip):
            return getattr(arguments[0], function.__name__)(*arguments[1:], **keywords)
        given = [*map(_plain, arguments)]
        if np.__version__.startswith("1."):  # whose `where` and `clip` know no weak scalar
            dtype = np.result_type(*[x for x in given[function is np.where :] if x is not None])
            given = [dtype.type(x) if type(x) in (int, float) else x for x in given]
        plain = function(*given)
        if not _is_float(plain):
            return Bounded(plain)
        real = _real(plain.dtype)
        if function is np.where:
            x, y = (_approx(z, real) for z in arguments[1:])
            pick = _wide(arguments[0])
            return Bounded(
                plain, Approx(np.where(pick, x.value, y.value), np.where(pick, x.error, y.error), real)
            )
        x, low, high = (
            _approx(end if z is None else z, real)
            for z, end in zip(arguments, (0, -np.inf, np.inf), strict=True)
        )
        return Bounded(plain, x.apply(np.clip, low, high, relative=0))

    def astype(self, dtype):
        converted = _wide(self).astype(dtype)
        if self.approx and converted.dtype.name in STEP:
            return Bounded(converted, _approx(self, converted.dtype.name).apply(np.positive))
        return Bounded(converted)

    sum, mean, var, std, max, min, argmax, argmin = map(
        _reduction, "sum mean var std max min argmax argmin".split()
    )


def _keeping_type(plain, wide):
    if not _is_float(plain):
        return Bounded(wide)
    return Bounded(plain, Approx.of(wide, _real(plain.dtype)))


def results(function, *arguments, out_dtype=None, **named):
    """What each of the function's results may be."""

    def bounded(x):
        return Bounded(x) if isinstance(x, np.ndarray | np.generic) else x

    with numpy_2():
        returned = function(*map(bounded, arguments), **{name: bounded(x) for name, x in named.items()})
        listed = [
            x if isinstance(x, Bounded) else Bounded(x)
            for x in (returned if isinstance(returned, tuple) else [returned])
        ]
        wanted = out_dtype if isinstance(out_dtype, tuple) else [out_dtype] * len(listed)
        return [_stored(x, dtype or x.dtype.name) for x, dtype in zip(listed, wanted, strict=True)]


def _stored(x, dtype):
    if x.approx:
        return Expected.near(x.approx, dtype)
    return (
        Expected(dtype, x.plain, x.plain)
        if dtype == x.dtype.name
        else Expected.exactly(x.plain.astype(object), dtype)
    )
