"""Host arrays of other libraries are read as NumPy's."""

import ctypes

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import refused
from tests.operands import factors, place, poisoned, random, scales


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def as_jax(array):
    jax = pytest.importorskip("jax")
    return jax.device_put(array, jax.devices("cpu")[0])


@pytest.mark.parametrize("wrap", [OnlyDlpack, as_jax])
def test_as_every_operand(wrap):
    (a, b), bias, scale, residual = factors(5, 7, 9), random(7), scales((5, 1)), random((5, 7))
    for _ in range(2):
        post_ops = [ng.Binary("add", wrap(residual))]
        result = ng.matmul(
            wrap(a), wrap(place(b, "F")), bias=wrap(bias), a_scale=wrap(scale), post_ops=post_ops
        )
        assert type(result) is np.ndarray
        oracle.matmul(a, b, bias=bias + residual, a_scale=scale).check(result)
        oracle.binary("sub", residual, bias).check(ng.binary("sub", wrap(residual), wrap(bias)))
        oracle.sum([a, a], [1, 2]).check(ng.sum([wrap(a), wrap(a)], wrap(np.float32([1, 2]))))
    np.testing.assert_array_equal(ng.pack(wrap(b)).unpack(), b)
    quantized = ng.quantize(wrap(b), per="column")
    again = ng.Quantized(wrap(quantized.values), wrap(quantized.scale))
    assert again.shape == b.shape
    np.testing.assert_array_equal(again.dequantize(), quantized.dequantize())


def test_bfloat16():
    torch = pytest.importorskip("torch")
    a, b = factors(5, 7, 9, "bfloat16")
    tensor = torch.from_numpy(a.view(np.int16)).view(torch.bfloat16)
    oracle.matmul(a, b).check(ng.matmul(OnlyDlpack(tensor), as_jax(b)))


def test_an_immutable_out_is_refused():
    x = random((3, 3))
    with refused(TypeError, "out", "written"):
        ng.matmul(x, x, out=as_jax(x))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="NumPy reads DLPack as read-only")
def test_dlpack_as_out_is_written_in_place_unless_it_is_read_only():
    (a, b), out = factors(5, 7, 9), poisoned((5, 7), "float32", "padded")
    ng.matmul(a, b, out=OnlyDlpack(out))
    oracle.matmul(a, b).check(out)
    out.flags.writeable = False
    with refused(ValueError, "out", "read-only", out=out):
        ng.matmul(a, -b, out=OnlyDlpack(out))


def test_dlpack_of_another_device_is_refused():
    class Elsewhere:
        def __dlpack__(self):
            capsule = np.ones(3).__dlpack__()
            signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
            tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_int32.from_address(tensor + 8).value = 2  # kDLCUDA
            return capsule

    with refused(TypeError, "b", "DLPack", "host"):
        ng.matmul(np.ones(3), Elsewhere())


def test_a_frame_of_nullable_floats_is_refused_with_its_remedy():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame([[1.5, 2], [3, None]], dtype="Float64")
    with refused(TypeError, "a", "Float64", "nullable", "to_numpy"):
        ng.matmul(frame, np.ones(2))
    np.testing.assert_array_equal(
        ng.matmul(frame.to_numpy(dtype=float, na_value=np.nan), np.ones(2)), [3.5, np.nan]
    )


def test_a_sparse_array_is_refused():
    sparse = pytest.importorskip("scipy.sparse")
    with refused(TypeError, "a", "sparse"):
        ng.matmul(sparse.csr_array(np.eye(2)), np.eye(2))
