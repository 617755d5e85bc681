"""The arrays and scalars that a fused function holds. They behave as real ones would, or refuse the trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from numgemm.calls.fusing import reductions, ufuncs
from numgemm.calls.fusing.graph import DEFAULT_TYPES, Graph, Node
from numgemm.calls.fusing.reductions import REDUCTIONS
from numgemm.core.dtypes import BOOL, DType

tracing: ContextVar[Graph | None] = ContextVar("tracing", default=None)

_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_ONE_WAY = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}
# Were these missing, Python's own TypeError could be caught unseen.
_REFUSALS = {
    "bool": "it tests an argument's value with if, while, and, or, not, min or max: use np.where",
    "float int complex": "it makes a Python number of an argument, as float(), int() and math's functions do",
    "round floor ceil trunc": "it uses round(), or math's floor, ceil or trunc: use np.rint or np.floor",
    "index": "it uses an argument as an index, a count or an axis",
    "hash": "it looks an argument up in a set or a dict",
    "getitem setitem": "it is indexing or slicing an array",
    "iter contains reversed": "it iterates over an array",
    "len": "it takes the len of an array: only shape[-1] is known",
    "matmul rmatmul imatmul": "it uses matmul (@), which is not elementwise",
    "array dlpack": "it makes a real array of an argument, as np.asarray and np.array do",
    "reduce_ex": "it copies or pickles an argument",
}


def value_of(graph: Graph, x: Any) -> Node:
    if not isinstance(x, Symbol):
        return graph.literal(x)
    if x._graph is not graph:
        graph.refuse("it uses a value that belongs to another call")
    return x._value


def symbol(graph: Graph, value: Node, is_argument: bool = False) -> Symbol:
    return (Symbol if value.weak else ArraySymbol)(graph, value, is_argument)


def _graph_of(x: Symbol) -> Graph:
    if (graph := tracing.get()) is None:
        raise TypeError(f"a value from inside {x._graph.name} was kept after it had been traced")
    return graph


def _python_power(x: Any, y: Any) -> Any:
    """Its type was settled before the values were known."""
    if type(x) is not float and type(y) is int and y < 0:
        raise ValueError(f"the integer {x} cannot be raised to the negative power {y}: make either a float")
    if isinstance(result := x**y, complex):
        raise ValueError(f"{x} to the power {y} is complex")
    return result


def on_scalars(graph: Graph, function: Callable[..., Any], *operands: Node) -> Symbol:
    """A function of Python's, which will run on the host at each call."""
    if function is operator.__pow__:
        if (graph.known(operands[1].term) or 0) < 0:
            operands = on_scalars(graph, float, operands[0])._value, operands[1]
        function = _python_power
    try:
        kind = type(function(*[(x.weak or float)(1) for x in operands]))
    except (ArithmeticError, ValueError):
        kind = float
    if kind not in DEFAULT_TYPES:
        graph.refuse(f"it uses {function.__name__}, which does not give one number")
    term = graph.python(function, *[x.term for x in operands])
    return Symbol(graph, Node(term, DEFAULT_TYPES[kind], weak=kind))


def _operator(name: str, ufunc: Any) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        graph = _graph_of(next(x for x in operands if isinstance(x, Symbol)))
        values = [value_of(graph, x) for x in operands]
        if len(values) > ufunc.nin:
            graph.refuse("it uses pow with a modulus")
        if all(x.weak for x in values):
            return on_scalars(graph, getattr(operator, f"__{name}__"), *values)
        if name == "pow" and values[0].dtype == BOOL and values[0].rank and values[1].weak is int:
            if graph.known(values[1].term) == 2:  # NumPy's shortcut, which has another type
                return symbol(graph, ufuncs.apply(graph, np.square, values[0])[0])
        return symbol(graph, ufuncs.apply(graph, ufunc, *values)[0])

    return method


def _reflected(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: method(other, self)


def _in_place(method: Callable[..., Any]) -> Callable[..., Any]:
    """A value with no axes is one of NumPy's scalars, which never change."""
    return lambda self, other: self._store(method(self, other)) if self._value.rank else method(self, other)


def _refusing(reason: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: _graph_of(self).refuse(reason)


class Symbol:
    """Stands for a Python scalar."""

    __slots__ = ("_graph", "_is_argument", "_value")

    def __init__(self, graph: Graph, value: Node, is_argument: bool = False) -> None:
        self._graph, self._value, self._is_argument = graph, value, is_argument

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this."""
        return self._value.weak or (np.ndarray if self._value.rank else self._value.dtype.type)

    def __repr__(self) -> str:
        return f"<traced {self._value.dtype} with {self._value.rank} dimensions>"

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(self.__class__, name):
            _graph_of(self).refuse(f"it uses {self.__class__.__name__}.{name}")
        raise AttributeError(f"'{self.__class__.__name__}' object has no attribute '{name}'")

    def _store(self, result: Symbol) -> Symbol:
        graph = _graph_of(self)
        if self._is_argument:
            graph.refuse("it changes an argument in place: return the new value, and pass the array as out")
        self._value = ufuncs.store_in_place(graph, result._value, self._value)
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        graph, (out, *_) = _graph_of(self), keywords.get("out", [None])
        if method != "__call__":
            graph.refuse(f"it uses {ufunc.__name__}.{method}")
        in_place = ufunc.nout == 1 and type(out) is ArraySymbol and any(out is x for x in inputs)
        if others := [name for name in keywords if not (name == "out" and in_place)]:
            graph.refuse(f"it calls {ufunc.__name__} with {others[0]}=")
        results = [
            symbol(graph, x) for x in ufuncs.apply(graph, ufunc, *[value_of(graph, x) for x in inputs])
        ]
        return out._store(results[0]) if in_place else results[0] if ufunc.nout == 1 else tuple(results)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        graph, name = _graph_of(self), function.__name__
        if getattr(np, name, None) is not function or name not in _FUNCTIONS:
            graph.refuse(f"it uses {function.__module__}.{name}")
        return _FUNCTIONS[name](graph, *arguments, **keywords)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(other, self), operator.mod(other, self)


class ArraySymbol(Symbol):
    """Stands for one of NumPy's arrays or scalars."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self._graph.own_types.get(self._value.dtype, self._value.dtype)

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def shape(self) -> Any:
        return _Shape(self) if self.ndim else ()


class _Shape:
    def __init__(self, x: ArraySymbol) -> None:
        self._x = x

    def __len__(self) -> int:
        return self._x.ndim

    def __getitem__(self, axis: Any) -> Symbol:
        graph = _graph_of(self._x)
        if isinstance(axis, slice) or operator.index(axis) not in (-1, len(self) - 1):
            graph.refuse(f"it reads shape[{axis}]: only shape[-1] is known")
        return Symbol(graph, Node(graph.length(value_of(graph, self._x)), DEFAULT_TYPES[int], weak=int))

    def _refuse(self, *arguments: Any) -> NoReturn:
        _graph_of(self._x).refuse("it uses a whole shape: only shape[-1] is known")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse  # type: ignore[assignment]
    __iter__ = __add__ = __radd__ = __hash__ = __index__ = _refuse  # type: ignore[assignment]


def _bind(graph: Graph, name: str, parameters: str, arguments: Any, keywords: Any) -> dict[str, Any]:
    """The arguments that are not None, by name. Those of `parameters` are supported, but for `out`."""
    names = parameters.split()
    if len(arguments) > len(names):
        graph.refuse(f"it calls {name} with more than {len(names)} arguments")
    given = {key: x for key, x in (*zip(names, arguments, strict=False), *keywords.items()) if x is not None}
    for key in given:
        if key == "out" or key not in names:
            graph.refuse(f"it calls {name} with {key}=")
    return given


def _reduction(name: str) -> Callable[..., Any]:
    def function(graph: Graph, /, *arguments: Any, **keywords: Any) -> Symbol:
        keywords = {"ddof" if key == "correction" else key: x for key, x in keywords.items()}
        options = _bind(graph, name, f"a {REDUCTIONS[name][1]}", arguments, keywords)
        if (ddof := options.get("ddof")) is not None:
            options["ddof"] = value_of(graph, ddof.item() if issubclass(type(ddof), np.generic) else ddof)
        return symbol(graph, reductions.reduce(graph, name, value_of(graph, options.pop("a")), **options))

    return function


def _where(graph: Graph, *arguments: Any) -> Symbol:
    if len(arguments) != 3:
        graph.refuse("it calls where with a condition alone")
    return symbol(graph, ufuncs.where(graph, *[value_of(graph, x) for x in arguments]))


def _clip(graph: Graph, /, *arguments: Any, **keywords: Any) -> Symbol:
    keywords = {key.removeprefix("a_"): x for key, x in keywords.items()}
    given = {
        key: value_of(graph, x)
        for key, x in _bind(graph, "clip", "a min max out", arguments, keywords).items()
    }
    return symbol(graph, ufuncs.clip(graph, given["a"], given.get("min"), given.get("max")))


def _astype(graph: Graph, /, *arguments: Any, copy: bool = True, **keywords: Any) -> Symbol:
    given = _bind(graph, "astype", "x dtype", arguments, keywords)
    x = graph.strong(value_of(graph, given["x"]))
    result = ufuncs.astype(graph, x, given.get("dtype"))
    return given["x"] if not copy and result == x else symbol(graph, result)


_METHODS = {**{name: _reduction(name) for name in REDUCTIONS}, "clip": _clip, "astype": _astype}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_METHODS,
    **{"amax": _METHODS["max"], "amin": _METHODS["min"], "where": _where},
    "ndim": lambda graph, a: value_of(graph, a).rank,
    "shape": lambda graph, a: getattr(a, "shape", ()),
}


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: function(_graph_of(self), self, *arguments, **keywords)


def _add_methods() -> None:
    for name, ufunc in (_ARITHMETIC | _ONE_WAY).items():
        setattr(Symbol, f"__{name}__", method := _operator(name, ufunc))
        if name in _ARITHMETIC:
            setattr(Symbol, f"__r{name}__", _reflected(method))
            setattr(ArraySymbol, f"__i{name}__", _in_place(method))
    for names, reason in _REFUSALS.items():
        for name in names.split():
            setattr(Symbol, f"__{name}__", _refusing(reason))
    for name, function in _METHODS.items():
        setattr(ArraySymbol, name, _method(function))


_add_methods()


def accepting_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of `math`'s functions, extended to traced Python scalars."""

    def extended(*arguments: Any, **keywords: Any) -> Any:
        graph = tracing.get()
        if graph is None or not any(isinstance(x, Symbol) for x in arguments):
            return function(*arguments, **keywords)
        values = [value_of(graph, x) for x in arguments]
        if keywords or not all(x.weak for x in values) or function in (math.fsum, math.prod, math.dist):
            graph.refuse(
                f"it uses math.{function.__name__}, which is for Python's scalars: use NumPy's ufunc"
            )
        return on_scalars(graph, function, *values)

    return extended
