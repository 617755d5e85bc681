"""The number that a traced function holds. It behaves as the real one would, or refuses the trace."""

from __future__ import annotations

import dis
import functools
import itertools
import math
import numbers
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from numgemm.calls.tracing import faults
from numgemm.calls.tracing.paths import PROBES, Path, Tracer
from numgemm.calls.tracing.terms import FORMS, Term, lift
from numgemm.core.dtypes import FLOAT64
from numgemm.core.formula import COMPARISONS

_BOOLS = (bool, np.bool_)
_HANDLER = dis.opmap["PUSH_EXC_INFO"]  # begins each `except`, `finally` and `with`
_NUMPY_NAMES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "power": "pow"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "equal": "eq"},
    **{"not_equal": "ne", "absolute": "fabs", "minimum": "min", "maximum": "max", "rint": "round"},
}


def argument(path: Path) -> Symbol:
    builder = path.tracer.builder
    return Symbol(path, Term(builder, builder.add("input", FLOAT64)), float, list(PROBES))


def operand(value: Any, path: Path) -> Any:
    """`value` as a real number, or as a symbol of the run in progress."""
    if type(value) is np.ndarray and value.ndim == 0:
        value = value[()]
    if type(value) is Symbol:
        if value.path is not path.tracer.path:
            path.tracer.refuse("it keeps a value from one call for the next")
    elif not isinstance(value, float | int | numbers.Real | np.bool_):
        path.tracer.refuse(f"a {type(value).__name__} is not a real number")
    return value


def on_symbols(symbolic: Callable[..., Any], ordinary: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `symbolic(path, *values)` if any value is a symbol."""

    def either(*values: Any, **keywords: Any) -> Any:
        for value in values:
            if type(value) is Symbol:
                return symbolic(value.path, *values, **keywords)
        return ordinary(*values, **keywords)

    return either


def fused(form: str, ordinary: Callable[..., Any], raises: faults.Faults | None = None) -> Callable[..., Any]:
    """`ordinary`, extended to symbols."""
    return on_symbols(functools.partial(_apply, form, ordinary, raises), ordinary)


def extreme(form: str, ordinary: Callable[..., Any]) -> Callable[..., Any]:
    """`min` or `max`, whose result has the type of whichever argument wins."""

    def choose(path: Path, *values: Any, **keywords: Any) -> Any:
        if keywords or path.tracer.eager or len(values) == 1:
            return ordinary(*values, **keywords)
        result = _apply(form, ordinary, None, path, *values)
        if len(set(map(_kind_of, values))) > 1:
            result.known_kind = None
        return result

    return on_symbols(choose, ordinary)


def _apply(
    form: str,
    ordinary: Callable[..., Any],
    raises: faults.Faults | None,
    path: Path,
    *given: Any,
    **named: Any,
) -> Any:
    tracer, builder = path.tracer, path.tracer.builder
    if named:
        tracer.refuse(f"{ordinary.__name__} has no fused form with {', '.join(named)}=")
    values = [operand(value, path) for value in given]
    terms = [x.term if type(x) is Symbol else x if type(x) in (int, bool) else float(x) for x in values]
    kind = _result_kind(ordinary, *map(_kind_of, values))
    if raises and _may_be_handled():
        for exception, condition in raises(*terms).items():
            path.raise_where(condition, exception)
    try:
        term = FORMS[form](*terms)
    except Exception as error:
        tracer.refuse(str(error))
    if not isinstance(term, Term):
        term = Term(builder, lift(builder, term))
    if kind in _BOOLS:
        term = Term(builder, term.truth())
    result = Symbol(path, term, kind, _sample(ordinary, values, path))
    return kind(bool(result)) if tracer.eager and kind in _BOOLS else result


def _kind_of(value: Any) -> Any:
    return value.known_kind if type(value) is Symbol else type(value)


@functools.lru_cache(maxsize=1024)
def _result_kind(ordinary: Callable[..., Any], *kinds: Any) -> Any:
    """Python's and NumPy's own rules of promotion, by example."""
    if None in kinds:
        return None
    try:
        example = ordinary(*(kind(1) for kind in kinds))
    except (ArithmeticError, ValueError, TypeError):
        return float
    return example.dtype.type if isinstance(example, np.ndarray) else type(example)


def _sample(ordinary: Callable[..., Any], values: Sequence[Any], path: Path) -> list[Any]:
    """The operation at each probe. One at which it raises is dropped."""
    samples: list[Any] = [math.nan] * len(PROBES)
    if path.probes:
        columns: list[Any] = [x.samples if type(x) is Symbol else itertools.repeat(x) for x in values]
        for place, arguments in enumerate(zip(*columns, strict=False)):
            try:
                samples[place] = ordinary(*arguments)
            except Exception:
                path.probes.pop(place, None)
    return samples


def _may_be_handled() -> bool:
    """Whether any of the traced code that is now running has a handler for exceptions."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not Tracer._follow.__code__:
        if frame.f_code.co_exceptiontable and frame.f_globals is not globals():
            if _HANDLER in frame.f_code.co_code[::2]:
                return True
        frame = frame.f_back
    return False


def _refuse_numpy_faults(path: Path) -> None:
    if _may_be_handled() and "raise" in np.geterr().values():
        path.tracer.refuse("it has NumPy raise floating-point errors")


def _real_power(x: Any, y: Any) -> Any:
    """`x ** y`, unless that is complex, or an integer that would take long to compute."""
    if (isinstance(y, int) and y > 1024) or isinstance(result := x**y, complex):
        raise ArithmeticError
    return result


def _operator(form: str, ordinary: Callable[..., Any]) -> Callable[..., Any]:
    def method(*values: Any) -> Any:
        path = (values[0] if type(values[0]) is Symbol else values[1]).path
        if form in COMPARISONS and isinstance(values[1], str | bytes | tuple | list | types.NoneType):
            return NotImplemented
        raises = faults.OF_OPERATORS[form] if form in faults.OF_OPERATORS and _may_be_handled() else None
        if raises and any(isinstance(x, np.generic | np.ndarray) for x in values):
            _refuse_numpy_faults(path)
            raises = None
        return _apply(form, ordinary, raises, path, *values)

    return method


def _both_ways(form: str, ordinary: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    method = _operator(form, ordinary)
    return method, lambda self, other: method(other, self)


def _refusing(reason: str) -> Callable[..., Any]:
    return lambda self, *arguments: self.path.tracer.refuse(reason)


class Symbol:
    """Stands for a float, or for a number or bool that was computed from one."""

    __slots__ = ("known_kind", "path", "samples", "term")

    def __init__(self, path: Path, term: Term, kind: Any, samples: list[Any]) -> None:
        self.path, self.term = path, term
        self.known_kind = kind  # the real value's type, or None if that depends on the argument
        self.samples = samples  # the real value at each probe

    def kind(self) -> type:
        if self.known_kind is None:
            self.path.tracer.must_be_eager = True
        return self.known_kind or float

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` and `match` believe this, in any code."""
        return STAND_INS.get(self.kind(), self.kind())

    def __getattr__(self, name: str) -> NoReturn:
        # NumPy's functions look for a method first, and do without.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if not name.startswith("_") and asker.partition(".")[0] != "numpy" and hasattr(self.kind(), name):
            self.path.tracer.refuse(f"{self.kind().__name__}.{name} has no fused form")
        raise AttributeError(f"'{(self.known_kind or float).__name__}' object has no attribute '{name}'")

    def __bool__(self) -> bool:
        return self.path.branch(operand(self, self.path).term, self.samples)

    def __repr__(self) -> str:
        """It does not raise, as debuggers and tracebacks call it too."""
        self.path.tracer.refusal = self.path.tracer.refusal or "it turns its argument into text"
        return "<traced number>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__
        form = _NUMPY_NAMES.get(name, name.replace("arc", "a"))
        genuine = any(getattr(home, name, None) is ufunc for home in (np, sys.modules.get("scipy.special")))
        if method != "__call__" or form not in FORMS or not genuine:
            self.path.tracer.refuse(f"np.{name} has no fused form")
        _refuse_numpy_faults(self.path)
        values = (x.flat[0] if type(x) is np.ndarray and x.size == 1 else x for x in inputs)
        return _apply(form, ufunc, None, self.path, *values, **keywords)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return _apply("round", round, faults.to_integer, self.path, self)
        return _apply("round_to_digits", round, None, self.path, self, digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self if self.known_kind is float else _apply("same", operator.pos, None, self.path, self)

    conjugate, real, imag = __pos__, property(__pos__), 0.0
    is_integer = fused("is_integer", lambda x: float(x).is_integer())
    __floor__, __ceil__, __trunc__ = (
        fused(name, getattr(math, name), faults.to_integer) for name in ("floor", "ceil", "trunc")
    )
    __add__, __radd__ = _both_ways("add", operator.add)
    __sub__, __rsub__ = _both_ways("sub", operator.sub)
    __mul__, __rmul__ = _both_ways("mul", operator.mul)
    __truediv__, __rtruediv__ = _both_ways("div", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("floordiv", operator.floordiv)
    __mod__, __rmod__ = _both_ways("mod", operator.mod)
    __pow__, __rpow__ = _both_ways("pow", _real_power)
    __and__, __rand__ = _both_ways("and", operator.and_)
    __or__, __ror__ = _both_ways("or", operator.or_)
    __xor__, __rxor__ = _both_ways("xor", operator.xor)
    __ge__, __gt__, __le__, __lt__, __eq__, __ne__ = (
        _operator(op, getattr(operator, op)) for op in COMPARISONS
    )
    __neg__, __abs__ = _operator("neg", operator.neg), _operator("fabs", abs)

    # Were these missing, Python's own TypeError could be caught unseen.
    __float__ = __int__ = __complex__ = _refusing(
        "it hands its argument to a function that has no fused form"
    )
    __index__ = _refusing("it uses its argument as an index or a count")
    __hash__ = _refusing("it looks its argument up in a set or a dict")
    __invert__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusing(
        "it works on a number's bits"
    )


class StandIn(type):
    """Replaces a class in traced code. It passes for the original, but calling it accepts symbols."""

    original: type
    convert: Callable[..., Any]

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls.convert(*arguments, **keywords)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.original)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.original)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)


def _stand_in(original: type, convert: Callable[..., Any]) -> StandIn:
    members = {"original": original, "convert": staticmethod(convert), "__module__": original.__module__}
    return StandIn(original.__name__, (original,), members | {"dtype": np.dtype(original)})


def _type(*arguments: Any) -> type:
    kind = arguments[0].kind() if type(arguments[0]) is Symbol else type(*arguments)
    return STAND_INS.get(kind, kind)


def _float(path: Path, x: Symbol) -> Any:
    return x if x.known_kind is float else _apply("same", float, None, path, x)


STAND_INS: dict[type, type] = {
    original: _stand_in(original, convert)
    for original, convert in {
        type: _type,
        float: on_symbols(_float, float),
        int: fused("trunc", int, faults.to_integer),
        np.float64: fused("same", np.float64),
        np.float32: fused("to_float32", np.float32),
    }.items()
}
