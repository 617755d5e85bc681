"""The operators, methods and protocols of symbols. They behave as real values would, or refuse the trace."""

from __future__ import annotations

import collections
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from numgemm.capture import host, library, reals, scalars
from numgemm.capture.compounds import Complex, Selected, plain_arrays_in
from numgemm.capture.dispatch import FUNCTIONS, SELECTED, NotPlain, as_any, call, dispatch
from numgemm.capture.functions import elementwise, selections, weights
from numgemm.capture.leaves import Numbers, Weights
from numgemm.capture.recorder import current
from numgemm.capture.scalars import PYTHON_NUMBERS, on_numbers, real_value
from numgemm.capture.symbols import Array, Block, Number, number, term_of
from numgemm.containers.packed import PackedMatrix
from numgemm.core.dtypes import BOOL, FLOATS
from numgemm.graph import views
from numgemm.graph.terms import settle

_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "lshift": np.left_shift, "rshift": np.right_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "matmul": np.matmul},
}
_COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
# Methods that are NumPy's functions of the same name.
_FUNCTIONS = """sum prod mean var std max min argmax argmin any all cumsum cumprod clip astype round ravel
    squeeze swapaxes diagonal trace take dot repeat conj conjugate"""
_BRANCH = "it tests an array's elements with if, while, and, or, not, min or max: use np.where"


def _define(kind: type, **members: Any) -> None:
    for name, member in members.items():
        setattr(kind, name, member)


def _special(kind: type, **members: Any) -> None:
    _define(kind, **{f"__{name}__": member for name, member in members.items()})


def _refusing(reason: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: current().refuse(reason)


def _is_python(x: Any) -> bool:
    return type(x) in PYTHON_NUMBERS or (type(x) in (Array, Complex) and x._weak is not None)


def _operator(name: str, ufunc: Any) -> Callable[..., Any]:
    real = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def form(*operands: Any) -> Any:
        if (
            name == "pow"
            and type(operands[0]) is Block
            and operands[0]._dtype == BOOL
            and type(operands[1]) is int
            and operands[1] == 2
        ):
            return np.square(operands[0])  # NumPy's shortcut has another type.
        if all(map(_is_python, operands)):
            return reals.operate(name, real, ufunc, *operands)
        return elementwise.call_ufunc(ufunc, *operands)

    def method(*operands: Any) -> Any:
        if len(operands) > ufunc.nin:
            current().refuse("it uses pow with a modulus")
        if all([type(x) in PYTHON_NUMBERS for x in operands]):
            if name == "divmod":
                return operands[0] // operands[1], operands[0] % operands[1]
            return (scalars.arithmetic if len(operands) == 2 else on_numbers)(real, *operands)
        if any(_leaves_it_to(x, operands, name) for x in operands):
            return NotImplemented
        if any(map(_is_python, operands)):
            operands = tuple([float(x) if type(x) is Fraction else x for x in operands])
        return dispatch(ufunc.__name__, real, form, operands, {})

    return method


def _leaves_it_to(x: Any, operands: tuple[Any, ...], name: str) -> bool:
    """Python repeats a sequence, and compares a number with anything, by itself."""
    if type(x) in (Number, Array, Block, Complex, Selected, Numbers, Weights):
        return False
    has_number = any(
        type(y) is Number or (name in ("eq", "ne") and type(y) is Array and y._weak) for y in operands
    )
    if has_number:
        return not isinstance(x, np.ndarray | np.generic | int | float | complex)
    return name in ("eq", "ne") and (x is None or isinstance(x, str))


def _reflected(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: method(other, self)


def _in_place(name: str, ufunc: Any) -> Callable[..., Any]:
    def form(x: Any, y: Any) -> Any:
        return elementwise.call_ufunc(ufunc, x, y, out=x)

    def method(x: Any, y: Any) -> Any:
        if x.__class__ is not np.ndarray:  # Python then makes a new scalar.
            return NotImplemented
        return dispatch(ufunc.__name__, getattr(operator, f"__i{name}__"), form, (x, y), {})

    return method


def _method(name: str, form: Callable[..., Any] | None) -> Callable[..., Any]:
    def real(x: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(x, name)(*arguments, **keywords)

    def method(x: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _may_be_pytorchs(name, arguments, keywords) and host.comes_of_tensors(x):
            current().refuse(
                f"it calls .{name} on a tensor that it closes over, which PyTorch and NumPy define "
                f"differently: call np.{name}"
            )
        return dispatch(name, real, form, (x, *arguments), keywords)

    return method


def _may_be_pytorchs(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a tensor would take this call of a method too, and give something else."""
    return (
        (name in ("std", "var") and "ddof" not in keywords)
        or (name in ("max", "min") and bool(arguments or "axis" in keywords))
        or (name == "transpose" and arguments == (0, 1))
        or (name == "repeat" and not keywords)
    )


def _attribute(name: str, function: str) -> property:
    return property(
        lambda self: dispatch(name, operator.attrgetter(name), FUNCTIONS.get(function), (self,), {})
    )


def _part(name: str) -> property:
    return _attribute(name, name).setter(
        lambda self, value: operator.setitem(getattr(self, name), ..., value)
    )


def _spread(name: str) -> Callable[..., Any]:
    """The method takes a tuple, or its items."""
    return lambda x, *sizes, **keywords: FUNCTIONS[name](
        x, sizes[0] if len(sizes) == 1 else sizes or None, **keywords
    )


def _iterate(x: Any) -> Iterator[Any]:
    return (x[i] for i in range(_length(x)))


def _length(x: Any) -> int:
    if not x._shape:
        raise TypeError("len() of unsized object")
    return settle(x._shape[0])


def _item(x: Any, *index: Any) -> Any:
    key = index[0] if len(index) == 1 else index
    element = x.ravel()[key] if isinstance(key, int) else x[key] if index else x.reshape(())[()]
    if x._dtype == BOOL:
        return bool(element) if host.recipe_of(None, (x,)) else element
    if type(x) is Complex:
        return scalars.to_complex(element)
    return (scalars.to_float if x._dtype in FLOATS else scalars.to_int)(element)


def _round(x: Any, digits: Any = None) -> Any:
    if digits is None:
        return scalars.of_elements(round, x)
    return dispatch("round", round, reals.round_to, (x, digits), {}) if x._weak else np.round(x, digits)


def _as_real_array(x: Any, dtype: Any = None, copy: Any = None) -> Any:
    """A constant may go to any library."""
    recipe = host.recipe_of(np.array, (x, dtype))
    if recipe is None or not recipe.is_constant:
        current().refuse("it hands an array to code that cannot be followed, which makes a real array of it")
    for part in plain_arrays_in(x):
        part._storage.root.is_detached = True
    return host.protected(host.Plan(recipe, current().owners).run(current().pool))


def _missing(x: Any, name: str) -> Any:
    if not name.startswith("_") and hasattr(x.__class__, name):
        if callable(getattr(x.__class__, name)):
            return functools.partial(_method(name, FUNCTIONS.get(f"ndarray.{name}")), x)
        current().refuse(f"it uses {x.__class__.__name__}.{name}")
    raise AttributeError(f"'{x.__class__.__name__}' object has no attribute '{name}'")


def _add_protocols(kind: type) -> None:
    _special(
        kind,
        array_ufunc=lambda self, ufunc, method, *inputs, **keywords: library.apply_ufunc(
            ufunc, method, inputs, keywords
        ),
        array_function=lambda self, function, types, arguments, keywords: library.apply_function(
            function, arguments, keywords
        ),
        reduce_ex=_refusing("it pickles a traced value"),
    )


def _add_operators(kind: type) -> None:
    for name, ufunc in (_ARITHMETIC | _COMPARISONS | _UNARY | {"divmod": np.divmod}).items():
        _special(kind, **{name: (method := _operator(name, ufunc))})
        if name in _ARITHMETIC or name == "divmod":
            _special(kind, **{f"r{name}": _reflected(method)})


def _add_to_numbers() -> None:
    def real(convert: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *arguments, **keywords: convert(settle(term_of(self)), *arguments, **keywords)

    def attribute(x: Number, name: str) -> Any:
        found = getattr(x._term.hint, name) if not name.startswith("_") else _missing(x, name)
        return (
            functools.partial(on_numbers, getattr(x.__class__, name), x)
            if callable(found)
            else on_numbers(getattr, x, name)
        )

    _special(
        Number,
        **{x.__name__: real(x) for x in (float, int, complex, hash, str, repr, format, operator.index)},
    )
    _special(
        Number,
        **{
            x.__name__: functools.partialmethod(lambda self, f, *rest: on_numbers(f, self, *rest), x)
            for x in (round, math.floor, math.ceil, math.trunc)
        },
    )
    _special(
        Number,
        bool=lambda self: self != 0,
        getattr=attribute,
        array=lambda self, dtype=None, copy=None: np.array(settle(term_of(self)), dtype),
        copy=lambda self: self,
        deepcopy=lambda self, memo: self,
    )


def _add_to_arrays(scalar: type, array: type) -> None:
    _define(scalar, **{name: _method(name, FUNCTIONS.get(name)) for name in _FUNCTIONS.split()})
    _define(
        scalar,
        dtype=property(lambda self: current().own_types.get(self._dtype, self._dtype)),
        ndim=property(lambda self: len(self._shape)),
        shape=property(lambda self: tuple(map(number, self._shape))),
        size=property(lambda self: number(views.count(self._shape))),
        itemsize=property(lambda self: self._dtype.itemsize),
        nbytes=property(lambda self: self.size * self.itemsize),
        device="cpu",
        T=_attribute("T", "transpose"),
        mT=property(lambda self: self.swapaxes(-1, -2)),
        real=_part("real"),
        imag=_part("imag"),
        reshape=_method("reshape", _spread("reshape")),
        transpose=_method("transpose", _spread("transpose")),
        copy=_method("copy", lambda x, order="C": FUNCTIONS["astype"](x, x.dtype)),
        flatten=_method("flatten", lambda x, order="C": FUNCTIONS["ravel"](FUNCTIONS["copy"](x), order)),
        fill=_method("fill", lambda x, value: call("setitem", call("getitem", x, ...), ..., value)),
        item=_item,
    )
    conversions: dict[Any, str] = {
        bool: _BRANCH,
        operator.index: "it uses an array's element as a count, a size, an axis or a list's index",
        **{
            x: f"it hands an array's element to a function with no fused form, as a real {x.__name__}"
            for x in (float, int, complex)
        },
    }
    for convert, reason in conversions.items():
        _special(scalar, **{convert.__name__: functools.partialmethod(real_value, convert, reason)})
    _special(
        scalar,
        getattr=_missing,
        getitem=lambda self, key: dispatch("indexing", operator.getitem, selections.getitem, (self, key), {}),
        hash=lambda self: hash(
            real_value(self.item(), lambda x: x, "it looks an array's element up in a set or a dict")
        ),
        format=lambda self, spec: (
            real_value(self, functools.partial(_formatted, spec=spec), "it makes text of an array's elements")
            if spec
            else scalars.text(self, format)
        ),
        round=_round,
        **{
            x.__name__: lambda self, x=x: scalars.of_elements(x, self)
            for x in (math.floor, math.ceil, math.trunc)
        },
        array=_as_real_array,
        array_namespace=lambda self, api_version=None: library.namespace(),
        copy=lambda self: self.copy(),
        deepcopy=lambda self, memo: self.copy(),
    )
    _special(
        array,
        setitem=lambda self, key, value: dispatch(
            "assignment", operator.setitem, selections.setitem, (self, key, value), {}
        ),
        len=_length,
        iter=_iterate,
        reversed=lambda self: _iterate(self[::-1]),
        contains=lambda self, x: bool((self == x).any()),
        hash=None,
        **{f"i{name}": _in_place(name, ufunc) for name, ufunc in _ARITHMETIC.items()},
    )


def _add_to_selections() -> None:
    """What is not overridden here asks for a shape, or for the array itself, and is refused there."""
    _define(
        Selected,
        _dtype=property(lambda self: self._values._dtype),
        _shape=property(lambda self: current().refuse(str(NotPlain(SELECTED)))),
        ndim=property(lambda self: len(self.shape)),
        shape=property(selections.shape_of),
        size=property(lambda self: math.prod(self.shape)),
    )


def _formatted(x: Any, spec: str) -> str:
    return x if isinstance(x, str) else format(x, spec)


def _as_python(x: Any) -> Any:
    if type(x) is not Numbers:
        return x
    return collections.deque(x._as_items()) if x._kind is collections.deque else x._as_items()


def _sequence_operator(name: str, on_arrays: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    """Joining or repeating lists gives one that is still undecided."""
    real = getattr(operator, name)

    def method(x: Numbers, y: Any) -> Any:
        is_list = isinstance(y, tuple | list)
        is_no_array = is_list or y is None or isinstance(y, str | range | collections.deque)
        if name in _COMPARISONS and is_no_array:
            return real(_as_python(x), _as_python(y))
        if not (name == "add" and is_list or name == "mul" and isinstance(y, int) and type(y) is not Array):
            return on_arrays(x, y)

        def as_items() -> Any:
            pair = x._as_items(), y._as_items() if type(y) is Numbers else y
            return real(*pair[:: -1 if is_reflected else 1])

        return Numbers(
            x._kind, functools.cache(lambda: on_arrays(as_any(x), y)), functools.cache(as_items), None
        )

    return method


def _add_to_lists() -> None:
    Sequence.register(Numbers)  # `match` asks the real type, and not `__class__`.
    for name in ("add", "mul", "radd", "rmul", *_COMPARISONS):
        _special(
            Numbers,
            **{
                name: _sequence_operator(
                    name.removeprefix("r"), getattr(Numbers, f"__{name}__"), name[0] == "r"
                )
            },
        )

    def attribute(x: Numbers, name: str) -> Any:
        if name in ("index", "count"):
            return getattr(x._as_items(), name)
        return (
            _missing(x, name)
            if name.startswith("_")
            else getattr(as_any(x), name)
            if hasattr(np.ndarray, name) and name != "sort"
            else _refusing(change)(x)
            if hasattr(list, name)
            else _missing(x, name)
        )

    def getitem(x: Numbers, key: Any) -> Any:
        return x._as_items()[key] if isinstance(key, int | slice) else as_any(x)[key]

    change = "it changes a list that it was given, which is a change to Python state"
    _special(
        Numbers,
        getattr=attribute,
        getitem=getitem,
        len=lambda self: len(self._as_items()),
        iter=lambda self: iter(self._as_items()),
        hash=lambda self: hash(self._as_items()),
        array=lambda self, dtype=None, copy=None: np.array(self._as_items(), dtype),
        **dict.fromkeys(("setitem", "delitem"), _refusing(change)),
        **{
            f"i{name}": lambda self, other, name=name: (
                _refusing(change)(self) if self._kind is list else getattr(self, f"__{name}__")(other)
            )
            for name in ("add", "mul")
        },
    )


def _add_to_weights() -> None:
    def part(index: int) -> property:
        return property(
            lambda self: (
                self._parts[index] if self.__class__ is not PackedMatrix else _missing(self, "values")
            )
        )

    def fused(name: str, form: Callable[..., Any], kind: Callable[[type], bool]) -> property:
        def method(x: Weights, *arguments: Any) -> Any:
            return dispatch(name, None, form, (x, *arguments), {})

        return property(
            lambda self: functools.partial(method, self) if kind(self.__class__) else _missing(self, name)
        )

    _define(
        Weights,
        shape=property(lambda self: self._parts[0].shape),
        dtype=property(lambda self: self._parts[0]._dtype),
        group_size=property(lambda self: self._leaf.format.group_size),
        scale=part(2),
        zero_point=part(3),
        offset=part(4),
        take=fused("take", weights.take, lambda kind: kind is PackedMatrix),
        dequantize=fused("dequantize", weights.dequantize, lambda kind: kind is not PackedMatrix),
    )
    _special(
        Weights,
        getattr=_missing,
        array_ufunc=None,
        rmatmul=lambda self, a: sys.modules["numgemm"].matmul(a, self),
    )


def install() -> None:
    for kind in (Number, Array, Complex, Selected, Numbers):
        _add_operators(kind)
        _add_protocols(kind)
    for shown in (Array, Complex, Selected, Numbers, Weights):
        _special(shown, **{x.__name__: functools.partialmethod(scalars.text, x) for x in (str, repr)})
    _add_to_numbers()
    for kinds in ((Array, Block), (Complex, Complex), (Selected, Selected)):
        _add_to_arrays(*kinds)
    _special(Array, iter=None)  # Python would otherwise iterate over a scalar by indexing it.
    _add_to_selections()
    _define(Array, **{name: reals.Member(name, x) for name, x in vars(Array).items() if name[0] != "_"})
    _add_to_lists()
    _add_to_weights()
