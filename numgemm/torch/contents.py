"""A layer's packed matrix as it changes: by loading, with a state dict, or with a tied table."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from numgemm.containers import packed
from numgemm.containers.packed import PackedMatrix
from numgemm.torch import stored
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.loans import Loan
from numgemm.torch.stored import Format, Parts
from numgemm.torch.ties import Tie, tie, version_of


class Contents:
    """On the meta device it has no matrix."""

    def __init__(self, form: Format, matrix: PackedMatrix | None, tie: Tie | None = None) -> None:
        self.form, self._matrix, self.tie = form, matrix, tie
        self.exported: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._loans: list[Loan] = []

    @property
    def table(self) -> nn.Parameter | None:
        return None if self.tie is None else self.tie.table()

    def tie_to(self, table: nn.Parameter, arrangement: Arrangement) -> None:
        """The matrix stands for the table as that is now."""
        self.tie = tie(table, arrangement)

    def untied(self) -> Contents:
        """The matrix as it was last packed, for reading."""
        return Contents(self.form, self._matrix)

    def current(self) -> PackedMatrix | None:
        if (tie := self.tie) is not None and (table := tie.table()) is not None:
            if version_of(table) != tie.version:
                self._copy_table()
        if self._loans:
            for loan in self._loans.copy():
                loan.settle(self._take)
        return self._matrix

    def follow(self, parts: Parts, lent: Parts, arrangement: Arrangement) -> None:
        """The matrix takes what is written into `lent`, which share the memory of its copy in `parts`."""
        Loan(parts, lent, arrangement, self._loans)

    def _take(self, written: Loan) -> None:
        own = written.arrangement.cut if self.form.is_quantized else written.arrangement.rows
        parts = {part: own(x) for part, x in written.parts.items()}
        self._write(stored.from_parts(self.form, parts, parts["values"].device))
        for loan in self._loans.copy():
            if loan is not written:  # or a later write into it would undo this one
                loan.copy_from(written)

    def follow_loaded_table(self) -> None:
        """At once, since a CUDA graph's replay runs no check. A table that cannot tell counts as changed."""
        if self.tie is not None and self.tie.version is None:
            self._copy_table()
        self.current()

    def _copy_table(self) -> None:
        if self.tie is not None and (table := self.table) is not None and self._matrix is not None:
            rows = self.tie.arrangement.rows(table.detach())
            self.overwrite(stored.from_floats(self.form, rows.to(self._matrix.device)))

    def overwrite(self, matrix: PackedMatrix | None, sources: Iterable[object] = ()) -> None:
        """State dicts keep the old values and part from the layer, unless they are among the `sources`."""
        self._loans[:] = [loan for loan in self._loans if any(map(loan.holds, sources))]
        self._write(matrix)

    def _write(self, matrix: PackedMatrix | None) -> None:
        """On CUDA the values go into the old memory, whose addresses a graph may have recorded."""
        if matrix is None or self._matrix is None or matrix.device == "cpu":
            self._matrix = matrix
        else:
            packed.overwrite(self._matrix, matrix)
        self.exported.clear()
        if self.tie is not None and (table := self.table) is not None:
            self.tie_to(table, self.tie.arrangement)

    def copy(self) -> Contents:
        """On the CPU a matrix is never written to, so both can hold the same one."""
        matrix = self.current()
        is_shared = matrix is None or matrix.device == "cpu"
        return Contents(self.form, matrix if is_shared else PackedMatrix(matrix), self.tie)
