"""A fused function does what the plain one does: to its results, to its arguments, and to nothing else."""

import contextlib
import dataclasses
import importlib
import re
import traceback
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.capture import gathering
from numgemm.graph import costs
from tests import specs
from tests.backends import Backend, leaves
from tests.capture.random_programs import ERRORS, Program
from tests.harness import tiers
from tests.lowering.interpreter import interpreting
from tests.oracle.fused import numpy_2

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@contextlib.contextmanager
def as_if_large(seed):
    """For every other seed, small arrays get slabs, unrolled folds and dense copies."""
    with contextlib.ExitStack() as stack:
        if seed % 2:
            slab = (4, 24, 64)[seed % 3]
            stack.enter_context(mock.patch.multiple(gathering, _CPU_SLAB_BYTES=slab, _GPU_SLAB_BYTES=slab))
            stack.enter_context(mock.patch.object(costs, "LARGE", 8))
        yield


def outcome(program, values, run):
    program.scope.update(w=values["w"], q=values["q"])
    try:
        return run(*[values[name] for name in "abcdijx"])
    except ERRORS as error:
        return error


def may_be_refused(program, error):
    if isinstance(error, TypeError):
        return re.search(
            "line .*(reshape|has picked|complex|True or False|out= name)|read from a copy", str(error)
        )
    return "read-only" in str(error) and re.search("reshape|ravel", program.source)  # NumPy writes to a copy.


def may_be_left_out(program, error):
    """A gather, or one of numgemm's functions, does not run if nothing needs its result."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, IndexError) and program.gathers or modules[-1].startswith("numgemm.")


def check_call(backend, program, fused, call, has_out):
    """Gives whether there were results to compare."""
    expected = outcome(program, (plain := program.arguments(call))[1], program.function)
    has_out &= not isinstance(expected, Exception) and not program.is_nested
    extra = [(x.shape, x.dtype) for x in leaves(expected)] if has_out else []
    if has_out:
        expected = outcome(program, (plain := program.arguments(call, extra))[1], program.function)
        has_out = not isinstance(expected, Exception) and plain[1][0].flags.writeable
    buffers, values = program.arguments(call, extra)
    before, options = [x.copy() for x in buffers], {}
    if has_out:
        expected = [np.array(x) for x in leaves(expected)]
        for index, result in enumerate(expected):
            plain[1][index][...] = result
        outs = tuple(values[index] for index in range(len(extra)))
        options["out"] = outs[0] if program.is_single else outs

    def with_globals(*arguments, w, q, **keywords):
        if type(w).__module__ == "torch":  # NumPy's `w.max(0)` is refused on a closed-over tensor.
            w = importlib.import_module("cupy").from_dlpack(w)
        program.scope.update(w=w, q=ng.pack(q, device=keywords.get("device")) if program.packs else q)
        return fused(*arguments, **keywords)

    q = specs.Quantized(*[getattr(values["q"], x.name) for x in dataclasses.fields(specs.Quantized)])
    found = outcome(
        program, values, lambda *xs: backend.call(with_globals, *xs, w=values["w"], q=q, **options)
    )
    if isinstance(found, Exception):
        if not isinstance(expected, Exception) and not may_be_refused(program, found):
            raise found
        assert not isinstance(found, AttributeError) or isinstance(expected, AttributeError), found
        if "out of range" not in str(found):  # An array of indices is checked as it is read.
            assert all(map(np.array_equal, buffers, before)), "a call that raised has written"
        return False
    if isinstance(expected, Exception):
        assert may_be_left_out(program, expected), f"the plain function raised {expected!r}"
        return False
    others = [*buffers]
    for index, (x, y) in enumerate(zip(leaves(found), leaves(expected), strict=True)):
        if y is not None:
            y = y.astype(y.dtype.newbyteorder("="))
            np.testing.assert_array_equal(x := backend.to_host(x), y, f"result {index}", strict=True)
            assert has_out or (x.flags.c_contiguous and not any(np.may_share_memory(x, z) for z in others))
            others.append(x)
    for index, pair in enumerate(zip(buffers, plain[0], strict=True)):
        np.testing.assert_array_equal(*pair, f"buffer {index}")
    return True


def check_program(backend, seed, packs=False, **options):
    with numpy_2(), as_if_large(seed):
        program = Program(seed, **options)
        program.packs, fused, compared = packs, ng.fuse(program.function), 0
        for index, call in enumerate(program.calls):
            try:
                if program.is_exact(call):
                    compared += check_call(backend, program, fused, call, has_out=seed % 5 == 0)
            except Exception as error:
                values = program.arguments(call)[1]
                arrays = [f"{x}: {values[x].dtype} {values[x].shape} {values[x].strides}" for x in "abcdw"]
                numbers = {x: values[x] for x in "ijx"}
                error.add_note("\n".join([f"seed {seed}, call {index}, {numbers}", *arrays, program.source]))
                raise
    return compared


@pytest.mark.parametrize("batch", [0, *tiers(slow=range(1, 12), exhaustive=range(12, 200))])
def test_interpreted(batch):
    with interpreting() as patched:
        compared = sum(check_program(Backend("cpu"), seed) for seed in range(40 * batch, 40 * batch + 40))
    assert compared > 200 and len(patched) > 10


@pytest.mark.parametrize("seed", tiers((), range(2), range(400), slow=range(10)))
def test_compiled(backend, seed):
    """Its sizes reach past one vector."""
    assert check_program(backend, 10_000 + seed, packs=seed % 4 < 2, most_statements=6, scale=1 + seed % 3)
