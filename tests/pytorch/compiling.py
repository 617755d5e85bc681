"""Runs a function under the back end and in eager PyTorch, and watches what PyTorch is left to do."""

import contextlib
import copy
import logging
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from numgemm.torch.backend import compile_graph

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# These compute no array. `lift_fresh` and `to` are how PyTorch hands a graph one of Python's floats.
_VIEWS = """_reshape_alias _unsafe_view alias as_strided detach expand narrow permute reshape select slice
    split split_with_sizes squeeze t transpose unbind unsqueeze view"""
_FREE = {*_VIEWS.split(), "_assert_async", "empty", "item", "_local_scalar_dense", "lift_fresh", "to"}


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, fullgraph=True, **options)


def watched(function, *arguments, **keywords):
    """The result, and the operators that PyTorch's profiler saw compute."""
    with torch.autograd.profiler.profile() as profile:
        result = function(*arguments, **keywords)
    outermost = [
        x for x in profile.function_events if not getattr(x.cpu_parent, "name", "").startswith("aten")
    ]
    names = {x.name for x in outermost if x.name.startswith(("aten::", "numgemm::"))}
    return result, {name.removeprefix("aten::") for name in names} - _FREE


def as_traced(x):
    """For the few results whose strides on CUDA are not those that PyTorch's own tracing gives."""
    return x.contiguous() if x.is_cuda else x


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def assert_alike(found, expected, tolerance=None):
    """Floats are compared beside the largest finite one."""
    for place, (x, y) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        if not isinstance(y, torch.Tensor):
            assert x == y
            continue
        assert _strides(x) == _strides(y), f"result {place}"
        relative = (tolerance or TOLERANCES[y.dtype]) if y.dtype in TOLERANCES else 0
        largest = y.nan_to_num(0, 0, 0).abs().max().item() if relative and y.numel() else 0
        torch.testing.assert_close(
            x,
            y,
            rtol=0,
            atol=relative * largest,
            equal_nan=True,
            msg=lambda text, i=place: f"result {i}: {text}",
        )


@torch.no_grad()
def check(function, *calls, left=(), tolerance=None, **options):
    """Each call is a tuple of arguments, or a dict. PyTorch must run just the operators in `left`."""
    fast = compiled(function, **options)
    for call in calls:
        arguments, keywords = ((), call) if isinstance(call, dict) else (call, {})
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = function(*arguments, **copy.copy(keywords))
            assert_alike(fast(*arguments, **keywords), expected, tolerance)
            again, operators = watched(fast, *arguments, **keywords)
        assert_alike(again, expected, tolerance)
        assert operators == set(left), f"PyTorch ran {operators}"
    return fast


@contextlib.contextmanager
def launches():
    """For each program that is traced meanwhile, it gets the bytes that each launch stores."""
    programs, log = [], logging.getLogger("numgemm.torch.backend")

    def note(record):
        if record.levelno == logging.DEBUG:
            rows = record.getMessage().splitlines()[2:]
            programs.append([int(row.split()[-1].replace(",", "")) for row in rows])
        return True

    with mock.patch.object(log, "filters", [note]):
        level = log.level
        log.setLevel(logging.DEBUG)
        try:
            yield programs
        finally:
            log.setLevel(level)
