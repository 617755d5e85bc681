"""The public surface, as type checkers, `help` and `inspect` see it."""

import inspect
import pickle
import pickletools
import re
import typing
from pathlib import Path

import numpy as np
import pytest

import numgemm as ng
from numgemm.calls import post_ops

PROGRAM = """
from typing import Any, assert_type
import numpy as np
import numgemm as ng

class Tensor:
    shape = (2, 2)
    def data_ptr(self) -> int: return 0

x, t = np.ones((2, 2)), Tensor()
assert_type(ng.matmul(t, x, post_ops=["relu", ng.Binary("add", x), lambda v: v + 1]), Tensor)
assert_type(ng.binary("add", x, 1.0, out=t), Tensor)
assert_type(ng.sum([t, t], out_dtype=np.float32), Tensor)
assert_type(ng.quantize(x, per="row"), ng.Quantized)
ng.binary("plus", x, x)  # rejected
ng.quantize(x, per="rows")  # rejected
ng.matmul(x, x, post_ops=["rleu"])  # rejected
ng.binary("add", x, x, post_ops=["rleu"])  # rejected
ng.Eltwise("rleu")  # rejected
ng.Binary("plus", x)  # rejected
ng.matmul(x, x, biass=x)  # rejected
ng.matmul(x, x, device=3)  # rejected
ng.gemm("N", "X", 1, 1, 1, x, 1, x, 1, x, 1)  # rejected
ng.matmul([[1.0]], [[1.0]]).no_such_method()  # rejected
"""


def test_mypy_rejects_wrong_names_and_knows_the_results(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("MYPYPATH", str(Path(ng.__file__).parents[1]))
    report = mypy.run([str(tmp_path / "program.py"), "--follow-imports=silent", "--ignore-missing-imports"])[
        0
    ]
    rejected = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("rejected")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", report))) == rejected, report


def test_help_lists_the_choices():
    activations, ops = map(typing.get_args, (post_ops.Activation, post_ops.BinaryOp))
    assert set(activations) == {*post_ops._DEFAULTS, *post_ops._ALIASES}
    for thing, names in [
        *((x, activations) for x in (ng.matmul, ng.Eltwise)),
        *((x, ops) for x in (ng.binary, ng.Binary)),
        (ng.quantize, ("tensor", "row", "column", "int8", "uint4")),
    ]:
        assert set(names) <= set(re.findall(r"\w+", thing.__doc__))


def test_the_source_of_each_public_name_is_found():
    for name in set(ng.__all__) - {"RUNTIME"}:
        assert re.search(rf"^(class|def) {name}\b", inspect.getsource(getattr(ng, name)), re.MULTILINE)
    assert re.fullmatch(r"\d+\.\d+\.\d+", ng.__version__)


def test_pickles_name_no_module_behind_numgemm():
    weights = ng.Quantized(np.ones((4, 4), np.int8), 0.5)
    described = ng.TensorDesc((ng.RUNTIME, 4), "float32")
    things = [weights, ng.pack(weights), described, ng.Eltwise("relu"), ng.Accumulate(), ng.Prelu(0.5)]
    names = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(things))}
    assert {name for name in names if name.startswith("numgemm")} == {"numgemm"}
    assert [type(x) for x in pickle.loads(pickle.dumps(things))] == [type(x) for x in things]
