"""A layer's packed matrix as it changes: by loading, or with the table that it is tied to."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor, nn

from numgemm.containers import packed
from numgemm.containers.packed import PackedMatrix
from numgemm.torch import stored
from numgemm.torch.stored import Format


class Tie(NamedTuple):
    """A parameter that the matrix is a copy of. The tie does not keep it alive."""

    table: weakref.ref[nn.Parameter]
    is_transposed: bool
    version: int | None  # when it was copied


def version_of(tensor: Tensor) -> int | None:
    """A tensor from inference mode does not count its changes."""
    return None if tensor.is_inference() else tensor._version


class Contents:
    """On the meta device it has no matrix."""

    def __init__(self, form: Format, matrix: PackedMatrix | None, tie: Tie | None = None) -> None:
        self.form, self._matrix, self.tie = form, matrix, tie
        self.exported: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()

    @property
    def table(self) -> nn.Parameter | None:
        return None if self.tie is None else self.tie.table()

    def tie_to(self, table: nn.Parameter, is_transposed: bool) -> None:
        """The matrix stands for the table as that is now."""
        self.tie = Tie(weakref.ref(table), is_transposed, version_of(table))

    def current(self) -> PackedMatrix | None:
        if (tie := self.tie) is not None and (table := tie.table()) is not None:
            if version_of(table) != tie.version:
                self._copy_table()
        return self._matrix

    def follow_loaded_table(self) -> None:
        """At once, since a CUDA graph's replay runs no check. A table that cannot tell counts as changed."""
        if self.tie is not None and self.tie.version is None:
            self._copy_table()
        self.current()

    def _copy_table(self) -> None:
        if self.tie is not None and (table := self.table) is not None and self._matrix is not None:
            rows = table.detach().T if self.tie.is_transposed else table.detach()
            self.overwrite(stored.from_floats(self.form, rows.to(self._matrix.device)))

    def overwrite(self, matrix: PackedMatrix | None) -> None:
        """On CUDA the values go into the old memory, whose addresses a graph may have recorded."""
        if matrix is None or self._matrix is None or matrix.device == "cpu":
            self._matrix = matrix
        else:
            packed.overwrite(self._matrix, matrix)
        self.exported.clear()
        if self.tie is not None and (table := self.table) is not None:
            self.tie_to(table, self.tie.is_transposed)

    def copy(self) -> Contents:
        """On the CPU a matrix is never written to, so both can hold the same one."""
        matrix = self.current()
        is_shared = matrix is None or matrix.device == "cpu"
        return Contents(self.form, matrix if is_shared else PackedMatrix(matrix), self.tie)
