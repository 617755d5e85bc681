"""Has Numba name what `@njit` cannot take, where it would only say that it knows no such thing."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NoReturn

from numba import types
from numba.core.errors import TypingError
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, models, overload, register_model, typeof_impl


class _Instance(types.Opaque):
    """The type of one of our objects. It gets as far as matmul, which names the argument."""


register_model(_Instance)(models.OpaqueModel)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _Instance

    def generic_resolve(self, instance: _Instance, name: str) -> NoReturn:  # type: ignore[override]
        """A call comes here too, for `__call__`."""
        raise _unsupported(instance.name)


@overload(operator.matmul)
def _operator(a: Any, b: Any) -> None:
    if isinstance(b, _Instance):
        raise _unsupported(b.name)


def _unsupported(name: str) -> TypingError:
    return TypingError(f"inside @njit, {name} is not supported: only matmul is")


def refuse_instances(kind: type, name: str) -> None:
    typeof_impl.register(kind, lambda value, context: _Instance(name))


def refuse(package: str, public: Iterable[Any]) -> None:
    for x in public:
        if callable(x) and not (isinstance(x, type) and issubclass(x, Exception)):
            _refuse_calls(x, name := f"{package}.{x.__name__}")
            if isinstance(x, type):
                refuse_instances(x, f"a {name}")


def _refuse_calls(function: Any, name: str) -> None:
    @overload(function)
    def unsupported(*arguments: Any, **keywords: Any) -> NoReturn:
        raise _unsupported(name)
