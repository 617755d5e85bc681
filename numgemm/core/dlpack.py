"""Host arrays that offer only DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import ELEMENTS, DType

# Where each kind of capsule has the code of its element type.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UNSIGNED = 1
_REFUSED = {element.dlpack_code: dtype for dtype, element in ELEMENTS.items() if element.dlpack_code}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exporter:
    """NumPy refuses bfloat16 and 8-bit floats, so this hands them over as unsigned integers."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.hidden: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._value.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])
        if code.value in _REFUSED:
            self.hidden, code.value = _REFUSED[code.value], _UNSIGNED
        return capsule


def offers_only_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not hasattr(value, "__array__")


def view(name: str, value: Any) -> HostArray:
    exporter = _Exporter(value)
    try:
        array = np.from_dlpack(exporter)  # type: ignore[arg-type]
    except (BufferError, KeyError, RuntimeError, ValueError) as error:
        raise TypeError(
            f"{name} offers only DLPack, through which numgemm reads real arrays in host memory: {error}"
        ) from error
    return array if exporter.hidden is None else array.view(exporter.hidden)
