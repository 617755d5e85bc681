"""The tensors that a layer has put in state dicts. They are copies, whose changes must reach the layer.

PyTorch counts no write through `.data` or NumPy, so a checksum decides. It is taken again at the layer's
next use, whenever PyTorch has counted a write, and when the last of the caller's tensors has gone.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils import dlpack

from numgemm.core.tensors import are_watched
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.stored import Parts


def borrowed(parts: Parts) -> Parts:
    """Each tensor has a storage of its own, whose end can be seen while a loan holds the memory."""

    def over(memory: Tensor) -> Tensor:
        raw = dlpack.from_dlpack(dlpack.to_dlpack(_bytes_of(memory)))
        return raw.view(memory.dtype).view(memory.shape).detach()

    with torch.inference_mode(False):  # whose tensors do not count their changes
        return {part: over(memory) for part, memory in parts.items()}


class Loan:
    """It adds itself to `loans`, and leaves them once nobody can write to it, unless it has been written."""

    def __init__(self, parts: Parts, lent: Parts, arrangement: Arrangement, loans: list[Loan]) -> None:
        self.parts, self.arrangement, self._loans = parts, arrangement, loans
        self._lent = [weakref.ref(tensor) for tensor in lent.values()]
        self._storages = len(lent)  # of the lent tensors, which their views keep alive
        self._checksum = self._summed()
        self._seen: object = None
        for tensor in lent.values():
            weakref.finalize(tensor.untyped_storage(), self._note_return).atexit = False
        loans.append(self)

    def holds(self, tensor: object) -> bool:
        return any(lent() is tensor for lent in self._lent)

    def settle(self, take: Callable[[Loan], None]) -> None:
        """Calls `take` if it has been written since the last time."""
        now = self._storages, [x if (x := lent()) is None else x._version for lent in self._lent]
        if now == self._seen or self._is_capturing():
            return
        if (checksum := self._summed()) != self._checksum:
            take(self)
        self._checksum, self._seen = checksum, now
        if not now[0]:
            self._end()

    def copy_from(self, other: Loan) -> None:
        for part, memory in self.parts.items():
            memory.data.copy_(other.parts[part])
        self._checksum = self._summed()

    def _note_return(self) -> None:
        self._storages -= 1
        if not self._storages and self in self._loans and not (self._is_capturing() or are_watched()):
            if self._summed() == self._checksum:
                self._end()

    def _end(self) -> None:
        self._loans[:] = [loan for loan in self._loans if loan is not self]

    def _is_capturing(self) -> bool:
        """A graph's capture forbids the copy to the host that a checksum needs."""
        return self.parts["values"].is_cuda and torch.cuda.is_current_stream_capturing()

    def _summed(self) -> list[int]:
        with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
            return [zlib.crc32(_bytes_of(x).cpu().numpy().data) for x in self.parts.values()]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
