"""Where the elements of a layer's original weight lie in the rows that are packed, one for each output."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from numgemm.core.strides import Shape


class Arrangement(NamedTuple):
    """The outputs are the `order` of a matrix or a stack of them, or the first axis of "filters".

    The rows of a weight that serves several products are cut into equal `pieces`, of which this is one.
    """

    shape: Shape
    order: Literal["rows", "columns", "filters"] = "rows"
    pieces: int = 1
    piece: int = 0

    def rows(self, original: Tensor) -> Tensor:
        if self.order == "filters":
            original = original.movedim(1, -1).flatten(1)
        return self.cut(original.mT if self.order == "columns" else original)

    def rows_shape(self) -> Shape:
        """Of all the pieces."""
        return tuple(self._replace(pieces=1).rows(torch.empty(self.shape, device="meta")).shape)

    def cut(self, rows: Tensor) -> Tensor:
        return rows if self.pieces == 1 else rows.tensor_split(self.pieces)[self.piece]

    def original(self, rows: Tensor) -> Tensor:
        """From the rows of all the pieces."""
        if self.order == "filters":
            rows = rows.unflatten(1, (*self.shape[2:], self.shape[1])).movedim(-1, 1)
        return (rows.mT if self.order == "columns" else rows).contiguous()

    def each_piece(self) -> list[Arrangement]:
        return [self._replace(piece=piece) for piece in range(self.pieces)]
