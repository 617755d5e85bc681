"""The interface between the shared front end and a back end."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from numgemm.core.arrays import Array, HostArray
from numgemm.core.compact import Compact
from numgemm.core.dtypes import DType
from numgemm.core.problems import Problem, Spacing
from numgemm.core.script import Replay, Script, Template
from numgemm.core.strides import Shape, Strides


class Columns(NamedTuple):
    """Where a packed matrix keeps each column: in words that lie in a grid, in the order of K.

    A word of nibbles has its first elements in the low halves of its bytes, and the rest in the high ones.
    """

    word_bytes: int
    shape: Shape
    strides: Strides
    spacing: Spacing  # of the columns
    compact: Compact | None = None  # Then the grid is of blocks, and the spacing finds a column's panel.


class Site(ABC):
    """One array library on one device: it owns the memory, orders the work and compiles the kernels.

    Sites are long-lived and compare by identity, since launches are cached by site. Two sites with
    the same `device` can use each other's arrays and packed matrices.
    """

    device: str  # as `devices()` spells it
    # A GPU's read-only arrays have a site of their own, so that no shortcut for a writable `out` serves them.
    writable = True

    def is_capturing(self) -> bool:
        """Whether work is now recorded in a graph, to run later or never."""
        return False

    def joined_by(self, other: Site) -> Site:
        """The site for a call's new arrays, once it has an operand at `other` too."""
        return self

    def keep(self, array: Array) -> Array:
        """A new array as a constant, which later calls may read from any thread or stream."""
        return array

    @property
    def has_float64(self) -> bool:
        return True

    @abstractmethod
    def view(self, name: str, value: Any) -> Array:
        """Describe the library's array without copying it. Errors call it `name`."""

    @abstractmethod
    def export(self, array: Array) -> Any:
        """The library's array for one that `empty` or `upload` made."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array:
        """A new C-ordered array, of any supported type, even one that `export` would refuse."""

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """Makes such arrays again and again. Only launches, `export` and `download` need take them."""
        return functools.partial(self.empty, shape, dtype)

    @abstractmethod
    def upload(self, array: HostArray) -> Array:
        """A C-ordered array here, with the values of a host array."""

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """A host array with the values of any array here, once the work on it is done."""

    def on_host(self, array: Array) -> HostArray | None:
        """A host array over the same memory, once the work on it is done, if the host can reach that."""
        return None

    @abstractmethod
    def compile(self, script: Script) -> Replay:
        """Choose the kernels for a script's problems, and compile those that are new."""

    def template(self, script: Script) -> Template | None:
        """`compile` for a script whose sizes are recorded, as in `core/sizes.py`. None if it cannot."""
        return None

    def circumstances(self) -> Hashable:
        """All beside a script that its template depends on, and that may change from call to call."""
        return None

    @abstractmethod
    def implementation(self, problem: Problem) -> str:
        """Names the device, the instruction set and the kernel that `compile` would choose."""

    @abstractmethod
    def prepare_all(self, problem: Problem) -> None:
        """Compile all that `compile` could choose for these types and formulas.

        That covers any sizes, strides and alignment, and a `b` that is plain or packed.
        """

    @abstractmethod
    def pack(self, b: Array, group_size: int | None = None) -> tuple[Array, Hashable]:
        """Copy a 2-D array, maybe empty, into the layout that suits products: (data, `b_layout`).

        The matrices of a 3-D stack share the layout, and lie along the first axis of the data.
        The layout has a method `columns(k, n, dtype)`, which gives its `Columns`.
        A product with a `group_sum` needs a `b` that was packed for its group size.
        """

    @abstractmethod
    def unpack(self, data: Array, layout: Hashable, shape: Shape, dtype: DType) -> Array:
        """The inverse of `pack`, as a new C-ordered array."""
