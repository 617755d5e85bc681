"""A layer's only copy of its weight: immutable, packed for one device, and replaced to change it."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from numgemm.api.functions import quantize
from numgemm.containers.packed import PackedMatrix
from numgemm.torch import operators, stored
from numgemm.torch.stored import Format, Parts

# PyTorch 2.11's exporter passes only constants to a function that it does not trace.
_by_label: weakref.WeakValueDictionary[str, PackedWeight] = weakref.WeakValueDictionary()


class PackedWeight:
    """`dtype` is the float type that it shows. On the meta device it has no `matrix`."""

    def __init__(
        self, form: Format, matrix: PackedMatrix | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.form, self.form_text, self.matrix, self.dtype = form, form.text(), matrix, dtype
        self.handle = operators.new_handle(matrix, device, dtype)
        self.device = self.handle.device
        self._exported: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._label = str(id(self))
        _by_label[self._label] = self

    @classmethod
    def of_floats(cls, rows: Tensor, quantized_to: str | None, group_size: int | None) -> PackedWeight:
        """`rows` is `(out_features, in_features)`."""
        name = quantized_to or stored.type_name("weight", rows.dtype)
        form = Format(name, quantized_to is not None, rows.shape[0], rows.shape[1], group_size)
        if rows.is_meta:
            return cls(form, None, rows.device, rows.dtype)
        b: Any = rows.detach().T
        b = quantize(b, name, per="column", group_size=group_size) if form.is_quantized else b
        return cls(form, PackedMatrix(b), rows.device, rows.dtype)

    @classmethod
    def of_parts(cls, form: Format, parts: Parts, device: torch.device, dtype: torch.dtype) -> PackedWeight:
        return cls(
            form, None if device.type == "meta" else stored.from_parts(form, parts, device), device, dtype
        )

    def parts(self, device: torch.device | None = None) -> Parts:
        """New tensors. A weight from the meta device gives zeros."""
        device = device or self.device
        if self.matrix is not None:
            return stored.to_parts(self.matrix, device)
        return {
            part: torch.zeros(shape, dtype=dtype, device=device)
            for part, (shape, dtype) in stored.layout(self.form).items()
        }

    def to(self, device: torch.device, dtype: torch.dtype) -> PackedWeight:
        """Quantised values and their scales stay as they are."""
        if (device, dtype) == (self.device, self.dtype):
            return self
        if not self.form.is_quantized:
            return self.of_floats(self.parts(device)["values"].to(dtype), None, None)
        if device == self.device:
            return PackedWeight(self.form, self.matrix, device, dtype)
        return self.of_parts(self.form, self.parts(torch.device("cpu")), device, dtype)

    def for_operators(self) -> list[Tensor]:
        if not torch.compiler._is_exporting_flag:  # to PyTorch 2.11's compiler, `is_exporting()` always holds
            return [self.handle]
        return [_exported_part(self._label, index) for index in range(_count_parts(self.form_text))]

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Tensors, so that `torch.load`'s `map_location` moves it. PyTorch cannot unpickle 8-bit floats."""
        parts = {part: x.view(torch.uint8) if x.itemsize == 1 else x for part, x in self.parts().items()}
        return _reopen, (stored.format_as_tensor(self.form), parts, self.dtype)


@torch.compiler.assume_constant_result
def _count_parts(form: str) -> int:
    return len(stored.layout(stored.read_format(form)))


@torch.compiler.assume_constant_result
def _exported_part(label: str, index: int) -> Tensor:
    """A real tensor, made out of the exporter's sight. Every use in a program gets the same one."""
    weight, part = _by_label[label], stored.PARTS[index]
    if (found := weight._exported.get(part)) is None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            found = weight._exported[part] = weight.parts()[part]
    return found


def _reopen(described: Tensor, raw: Parts, dtype: torch.dtype) -> PackedWeight:
    try:
        form = stored.format_in_tensor(described)
    except ValueError as error:
        error.add_note("torch.save's old format, without zip files, cannot hold a numgemm.torch.Linear.")
        raise
    parts = {part: raw[part].view(kind) for part, (_, kind) in stored.layout(form).items()}
    return PackedWeight.of_parts(form, parts, parts["values"].device, dtype)


_reopen.__module__ = "numgemm.torch"
