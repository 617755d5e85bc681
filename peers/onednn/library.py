"""oneDNN's C interface: its constants (from dnnl_types.h), status codes and handles."""

import ctypes
import functools
import os
from typing import Any

LIBRARY_VARIABLE = "ONEDNN_LIBRARY"

DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
FORMAT_TAGS = {"any": 1, "aBc8b": 69, "ABcd16a16b": 75, "aBcd16b": 78, "aBcd8b": 102, "aBcde16b": 121}
ELTWISE_ALGORITHMS = {
    "relu": 32,
    "tanh": 33,
    "elu": 34,
    "square": 35,
    "abs": 36,
    "sqrt": 37,
    "linear": 38,
    "soft_relu": 39,
    "hardsigmoid": 40,
    "logistic": 41,
    "exp": 42,
    "gelu_tanh": 43,
    "swish": 44,
    "log": 45,
    "clip": 46,
    "pow": 48,
    "gelu_erf": 49,
    "round": 50,
    "mish": 51,
    "hardswish": 52,
}
BINARY_ALGORITHMS = {
    op: code for code, op in enumerate("add mul max min div sub ge gt le lt eq ne".split(), start=0x1FFF0)
}

FORWARD_INFERENCE = 96
CONVOLUTION_DIRECT = 1

ARG_SRC = 1
ARG_SRC_1 = 2
ARG_DST = 17
ARG_WEIGHTS = 33
ARG_BIAS = 41
ARG_MULTIPLE_SRC = 1024
ARG_SCALES = 4096
ARG_ZERO_POINTS = 8192
ARG_POST_OP = 32768

QUERY_IMPLEMENTATION = 8
QUERY_WEIGHTS = 131

_CPU_ENGINE = 1
_IN_ORDER_STREAM = 1
_STATUS_UNIMPLEMENTED = 3

Dims = ctypes.c_int64 * 12


class Unimplemented(RuntimeError):
    """oneDNN has no kernel for this problem on this processor."""


class ExecArg(ctypes.Structure):
    _fields_ = [("arg", ctypes.c_int), ("memory", ctypes.c_void_p)]


@functools.cache
def library() -> ctypes.CDLL:
    dnnl = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
    dnnl.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    dnnl.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
    dnnl.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return dnnl


def version() -> str:
    return ".".join(map(str, library().dnnl_version().contents))


def call(function: str, *arguments: Any) -> None:
    status = getattr(library(), f"dnnl_{function}")(*arguments)
    if status:
        error = Unimplemented if status == _STATUS_UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{function} returned status {status}")


class Handle:
    """Owns the object that ``dnnl_<constructor>`` makes, and stands for it in calls."""

    def __init__(self, kind: str, constructor: str, *arguments: Any) -> None:
        self._destroy = getattr(library(), f"dnnl_{kind}_destroy")
        self._as_parameter_ = ctypes.c_void_p()
        call(constructor, ctypes.byref(self._as_parameter_), *arguments)
        # An object must not outlive the ones it was made from, such as its engine.
        self._parents = arguments

    @property
    def address(self) -> int:
        return self._as_parameter_.value

    def __del__(self) -> None:
        if self.address:
            self._destroy(self._as_parameter_)


@functools.cache
def engine() -> Handle:
    return Handle("engine", "engine_create", _CPU_ENGINE, ctypes.c_size_t(0))


@functools.cache
def stream() -> Handle:
    return Handle("stream", "stream_create", engine(), _IN_ORDER_STREAM)
