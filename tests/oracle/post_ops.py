"""The activations, the binary ops and the post-ops, in float64 forms that hold over the whole range."""

import math

import numpy as np

from tests import specs

from .bounds import STEP, Approx

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _logistic(x):
    small = np.exp(-abs(x))
    return np.where(x >= 0, 1.0, small) / (1 + small)


def _soft_relu(x, alpha):
    return np.where(alpha * x > 0, x, 0.0) + np.log1p(np.exp(-abs(alpha * x))) / alpha


def _hardsigmoid(x, alpha, beta):
    return np.clip(alpha * x + beta, 0, 1)


# name: (f(x, *parameters), the parameters' defaults)
ACTIVATIONS = {
    "relu": (lambda x, alpha: np.where(x > 0, x, alpha * x if alpha else 0.0), (0.0,)),
    "elu": (lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), (1.0,)),
    "linear": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "clip": (np.clip, (-np.inf, np.inf)),
    "pow": (lambda x, alpha, beta: alpha * np.power(x, np.full_like(x, beta)), (1.0, 1.0)),
    "soft_relu": (_soft_relu, (1.0,)),
    "logistic": (_logistic, ()),
    "swish": (lambda x, alpha: x * _logistic(alpha * x), (1.0,)),
    "mish": (lambda x: x * np.tanh(_soft_relu(x, 1.0)), ()),
    "hardsigmoid": (_hardsigmoid, (1 / 6, 0.5)),
    "hardswish": (lambda x, alpha, beta: x * _hardsigmoid(x, alpha, beta), (1 / 6, 0.5)),
    "gelu_erf": (lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)), ()),
    "gelu_tanh": (lambda x: x * _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)), ()),
    "round": (np.rint, ()),
    "abs": (np.abs, ()),
    "square": (np.square, ()),
    "sqrt": (np.sqrt, ()),
    "exp": (np.exp, ()),
    "log": (np.log, ()),
    "tanh": (np.tanh, ()),
}
ALIASES = {"softplus": "soft_relu", "sigmoid": "logistic", "silu": "swish", "gelu": "gelu_erf"}
# x times a gate that closes: at an infinity the formula gives inf * 0 and the limit gives 0.
GATED = ("swish", "mish", "hardswish", "gelu_erf", "gelu_tanh")

ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}
COMPARISONS = {
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
}
BINARY_OPS = ARITHMETIC | COMPARISONS


def documented_bound(name, real):
    """The (relative, absolute) error that the manual allows an activation."""
    if real == "float32":
        return (1e-5, 1e-5) if name == "pow" else (2e-6, 1e-6)
    return (1e-12, 1e-12) if name == "pow" else (1e-14, 1e-14)


def activate(x, op):
    name = ALIASES.get(op.name, op.name)
    function, defaults = ACTIVATIONS[name]
    parameters = [d if p is None else p for p, d in zip((op.alpha, op.beta), defaults, strict=False)]
    relative, absolute = (0.0, 0.0) if name in ("round", "abs") else documented_bound(name, x.real)
    y = x.apply(
        lambda v: np.where(np.isnan(v), np.nan, function(v, *parameters)),
        relative=relative,
        absolute=absolute,
    )
    if name in GATED:
        y.error = np.where(np.isinf(x.value) & np.isnan(y.value), np.inf, y.error)
    return y if op.scale == 1 else y.apply(np.multiply, op.scale)


def combine(op, x, y):
    """`x op y` for two Approx."""
    if op in ARITHMETIC:
        # GPUs divide to within two units in the last place.
        steps = {"min": 0, "max": 0, "div": 2}.get(op, 1)
        return x.apply(ARITHMETIC[op], y, relative=steps * STEP[x.real])
    result = x.apply(lambda p, q: np.asarray(COMPARISONS[op](p, q), np.float64), y, relative=0.0)
    doubt = x.error + y.error
    result.error = np.where((doubt > 0) & (abs(x.value - y.value) <= doubt), 1.0, result.error)
    return result


def _elementwise(function):
    """A user's function over arrays, with IEEE's answer where Python's math would raise."""

    def one(x):
        try:
            return function(float(x))
        except ValueError:
            return math.nan

    return np.vectorize(one, otypes=[np.float64])


def apply_post_ops(x, post_ops, old_out):
    for op in post_ops:
        match op:
            case str():
                x = activate(x, specs.Eltwise(op))
            case specs.Eltwise():
                x = activate(x, op)
            case specs.Binary():
                x = combine(op.op, x, Approx.of(op.operand, x.real))
            case specs.Prelu():
                x = x.apply(lambda v, slope: np.where(v >= 0, v, slope * v), op.slope)
            case specs.Accumulate(scale=0):
                pass
            case specs.Accumulate():
                old = Approx.of(old_out, x.real).apply(np.subtract, op.zero_point)
                x = x.apply(np.add, old.apply(np.multiply, op.scale))
            case _:
                # The tests' functions are a few well-conditioned steps, so the activations' bound fits.
                relative, absolute = documented_bound("function", x.real)
                x = x.apply(_elementwise(op), relative=relative, absolute=absolute)
    return x
