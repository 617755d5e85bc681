"""Buffers that the host, another stream or a graph's replay can touch after a call has returned.

Each call runs once before the stream is kept busy, since loading a kernel may wait for the device.
"""

import contextlib
import functools
import gc
import time
import types
import weakref

import numpy as np
import pytest

import numgemm as ng
from tests.gpu import devices
from tests.harness import refused

BUSY_CYCLES = 4 * 10**8
GLOBAL_CAPTURE = 0  # the strictest mode

libraries = pytest.mark.parametrize("library", ["torch", "cupy", "numba"])


class Gpu:
    """All three libraries, and streams that wait for no other."""

    def __init__(self):
        self.torch, self.cupy = map(pytest.importorskip, ("torch", "cupy"))
        self.cuda = pytest.importorskip("numba.cuda")
        self.streams = [self.cupy.cuda.Stream(non_blocking=True) for _ in range(3)]

    def finish(self):
        self.torch.cuda.synchronize()

    def array(self, library, values, stream):
        """`stream` is for the arrays that name their own."""
        there = self.cupy.asarray(values)
        self.finish()
        if library == "torch":
            return self.torch.as_tensor(there, device="cuda")
        if library == "numba":
            return self.cuda.as_cuda_array(there).bind(self.cuda.external_stream(stream.ptr))
        if library == "interface":
            described = there.__cuda_array_interface__ | {"stream": stream.ptr}
            return types.SimpleNamespace(__cuda_array_interface__=described, memory=there)
        return there

    @contextlib.contextmanager
    def on(self, stream, *libraries):
        with contextlib.ExitStack() as stack:
            if "torch" in libraries:
                stack.enter_context(self.torch.cuda.stream(self.torch.cuda.ExternalStream(stream.ptr)))
            if "cupy" in libraries:
                stack.enter_context(stream)
            yield

    def occupy(self, stream):
        with self.on(stream, "torch"):
            self.torch.cuda._sleep(BUSY_CYCLES)

    def _as_cupy(self, x):
        described = x.__cuda_array_interface__ | {"stream": None}
        return self.cupy.asarray(types.SimpleNamespace(__cuda_array_interface__=described, memory=x))

    def fill(self, x, value, stream):
        with stream:
            self._as_cupy(x).fill(value)

    def read(self, x, stream=None):
        """What `stream` sees, or else what is there when all have finished."""
        if stream is None:
            self.finish()
        with stream or self.streams[2]:
            return self._as_cupy(x).get()

    def capture(self, library, stream, call):
        """A function that replays the graph and keeps it alive, and the call's result."""
        self.finish()
        if library == "torch":
            graph = self.torch.cuda.CUDAGraph()
            with self.torch.cuda.graph(graph):
                result = call()
            return graph.replay, result
        with stream:
            stream.begin_capture(GLOBAL_CAPTURE)
            try:
                result = call()
            finally:
                graph = stream.end_capture()
        return lambda: graph.launch(stream), result

    def bystanders(self, library, stream):
        """Arrays of sevens, in whatever memory the library's allocator has free."""
        with self.on(stream, library):
            make = {
                "torch": lambda size: self.torch.empty(size, dtype=self.torch.uint8, device="cuda"),
                "cupy": lambda size: self.cupy.empty(size, "uint8"),
                "numba": lambda size: self.cuda.device_array(size, "uint8"),
            }[library]
            arrays = [make(2**shift) for shift in range(24, 8, -1) for _ in range(4)]
        for x in arrays:
            self.fill(x, 7, stream)
        return arrays


@pytest.fixture
def gpu(request):
    devices.opened(request, "cuda")
    gpu = Gpu()
    gc.collect()
    gpu.cupy.get_default_memory_pool().free_all_blocks()
    gpu.torch.cuda.empty_cache()
    gpu.cuda.current_context().memory_manager.deallocations.clear()
    for dtype in ("float32", "int8", "uint8"):
        gpu.fill(gpu.cupy.empty(4, dtype), 1, gpu.streams[0])
    gpu.torch.cuda._sleep(1)
    gpu.finish()
    yield gpu
    gpu.finish()


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


# The host operand's shape and type, a call with `a` of 64 x 64 int8 ones, and each element of its result.
HOST_OPERANDS = {
    "b": ((64, 64), "int8", lambda a, x: ng.matmul(a, x, device="cuda"), 64),
    "b_scale": ((64,), "float32", lambda a, x: ng.matmul(a, a, b_scale=x), 64),
    "zero_point": ((64, 1), "int8", lambda a, x: ng.matmul(a, a, a_zero_point=x), 0),
    "bias": ((64,), "int32", lambda a, x: ng.matmul(a, a, bias=x, device="cuda"), 65),
    "post_op": (
        (64, 64), "float32", lambda a, x: ng.matmul(a, a, post_ops=[ng.Binary("add", x)], device="cuda"), 65,
    ),
    "sum": ((64, 64), "int8", lambda a, x: ng.sum([a, x], device="cuda"), 2),
}  # fmt: skip


@pytest.mark.parametrize("operand", HOST_OPERANDS)
@pytest.mark.parametrize("memory", ["tensor", "view", "cupyx", "registered", "pageable"])
def test_host_memory_is_free_again_on_return(gpu, memory, operand):
    (shape, dtype, call, expected), stream = HOST_OPERANDS[operand], gpu.streams[0]
    with contextlib.ExitStack() as stack:
        x = ones(*shape, dtype=dtype)
        if memory == "registered":
            stack.enter_context(gpu.cuda.pinned(x))
        elif memory == "cupyx":
            x = pytest.importorskip("cupyx").empty_pinned(shape, dtype)
        elif memory != "pageable":
            x = gpu.torch.from_numpy(x).pin_memory()
            x = x.numpy() if memory == "view" else x
        x[...] = 1
        a = gpu.array("torch", ones(64, 64, dtype="int8"), stream)
        with gpu.on(stream, "torch"):
            call(a, x)
            gpu.occupy(stream)
            result = call(a, x)
        x[...] = 5
        assert not stream.done
        assert (gpu.read(result) == expected).all()


# The shapes and type of `a` and `b`, which hold ones, a call, and its result once `a` holds twos.
SCRATCH = {
    "repacked": ((2048, 2048, 2048), "int8", ng.matmul, 4096),
    "float32_parts": ((2048, 2048, 2048), "float32", ng.matmul, 4096),
    "split_k": ((64, 8192, 64), "float32", ng.matmul, 16384),
    "zero_points": ((64, 64, 64), "int8", lambda a, b: ng.matmul(a, b, a_zero_point=4, b_zero_point=3), 256),
    "quantize": ((512, 64, 1), "float32", lambda a, b: ng.quantize(a, "uint8", per="row").values, 255),
    "long_sum": ((64, 64, 64), "float32", lambda a, b: ng.sum([a] * 40), 80),
    "overlap": ((8, 8, 8), "float32", lambda a, b: ng.matmul(a, ng.binary("min", b, 1, out=b), out=b), 16),
    "host_scale": ((64, 64, 64), "float32", lambda a, b: ng.matmul(a, b, b_scale=3 * ones(64)), 384),
    "pack": ((64, 64, 64), "int8", lambda a, b: ng.matmul(b, ng.pack(a), a_zero_point=3), -256),
}  # fmt: skip


@libraries
@pytest.mark.parametrize("case", SCRATCH)
def test_a_graph_keeps_its_scratch_to_itself(gpu, library, case):
    ((m, k, n), dtype, call, expected), stream = SCRATCH[case], gpu.streams[0]
    a, b = (gpu.array(library, ones(*shape, dtype=dtype), stream) for shape in ((m, k), (k, n)))
    with gpu.on(stream, library):
        call(a, b)
    replay, result = gpu.capture(library, stream, lambda: call(a, b))
    gpu.cuda.current_context().memory_manager.deallocations.clear()
    others, host_memory = gpu.bystanders(library, stream), [9 * ones(64) for _ in range(100)]
    gpu.fill(a, 2, stream)
    gpu.finish()
    for _ in range(2):
        replay()
        assert (gpu.read(result) == expected).all()
    assert all((gpu.read(x) == 7).all() for x in others) and all((x == 9).all() for x in host_memory)


def test_a_graphs_scratch_is_shared_by_its_calls_and_goes_with_it(gpu):
    stream, allocated = gpu.streams[0], []
    a = gpu.array("cupy", ones(2048, 2048, dtype="int8"), stream)
    out = ng.matmul(a, a)

    class Counter(gpu.cupy.cuda.MemoryHook):
        def alloc_postprocess(self, mem_ptr, **others):
            allocated.append(mem_ptr)

    def is_allocated(address):
        return gpu.cupy.cuda.runtime.pointerGetAttributes(address).type != 0

    with Counter():
        replay, _ = gpu.capture("cupy", stream, lambda: [ng.matmul(a, a, out=out) for _ in range(10)])
    replay()
    ng.matmul(a, a)
    assert len(allocated) == 1 and is_allocated(allocated[0])
    del replay
    for _ in range(500):  # the driver reports a graph's end from a thread of its own
        gpu.finish()
        ng.matmul(a, a)
        if not is_allocated(allocated[0]):
            break
        time.sleep(0.01)
    assert not is_allocated(allocated[0])


@libraries
def test_a_result_outlives_its_graph(gpu, library):
    stream = gpu.streams[0]
    a = gpu.array(library, ones(1024, 1024), stream)
    ng.binary("add", a, 1)
    replay, result = gpu.capture(library, stream, lambda: ng.binary("add", a, 1))
    replay()
    gpu.finish()
    del replay
    gpu.capture(library, stream, lambda: ng.binary("add", a, 1))
    others = gpu.bystanders(library, stream)
    assert (gpu.read(result) == 2).all() and (gpu.read(others[0]) == 7).all()


@libraries
def test_a_capture_survives_a_refused_download_and_freed_weights(gpu, library):
    stream = gpu.streams[0]
    a = gpu.array(library, ones(64, 64), stream)
    weights = [ng.pack(ones(64, 64), device="cuda")]
    ng.matmul(a, weights[0])
    ng.matmul(a, a)

    def call():
        with refused(ng.DeviceError, "graph", "before"):
            ng.matmul(a, a, device="cpu")
        weights.clear()
        return ng.matmul(a, a)

    replay, result = gpu.capture(library, stream, call)
    replay()
    assert (gpu.read(result) == 64).all()


@libraries
@pytest.mark.parametrize("constant", ["packed", "plan"])
def test_a_graph_keeps_its_constants_until_it_goes(gpu, library, constant):
    stream = gpu.streams[0]
    a = gpu.array(library, ones(64, 64, dtype="int8"), stream)
    with gpu.on(stream, library):
        if constant == "packed":
            packed = ng.pack(ng.Quantized(a, 3 * ones(64), -ones(64, dtype="int8")))
            call, held = functools.partial(ng.matmul, a, packed, a_zero_point=3), packed._scale.array.owner
            expected, held = 64 * -2 * 2 * 3, weakref.ref(held)
            del packed
        else:
            square, result = ng.TensorDesc((64, 64), "int8"), ng.TensorDesc((64, 64), "float32")
            call = ng.MatmulPlan(square, square, result, b_scale=3 * ones(1, 64), device="cuda")
            call, expected, held = functools.partial(call, a, a), 64 * 3, lambda: None
        call()
    replay, result = gpu.capture(library, stream, call)
    del call
    gc.collect()
    gpu.cuda.current_context().memory_manager.deallocations.clear()
    others = gpu.bystanders(library, stream), [ng.pack(9 * ones(1, 64), device="cuda") for _ in range(50)]
    gpu.finish()
    replay()
    assert (gpu.read(result) == expected).all()
    del replay, others
    for _ in range(50):  # the driver reports a graph's end from a thread of its own
        gpu.finish()
        gc.collect()
        if held() is None:
            break
    assert held() is None


def _on_two_streams(gpu, library, values):
    return [(gpu.array(library, values, stream), stream) for stream in gpu.streams[:2]]


@libraries
@pytest.mark.parametrize("late", ["data", "scale", "column_sums"])
def test_a_packed_matrix_is_ready_for_any_stream(gpu, library, late):
    (first, busy), (second, idle) = _on_two_streams(gpu, library, ones(64, 64, dtype="int8"))

    def results(value, occupy):
        b = gpu.array(library, value * ones(64, 64, dtype="int8"), busy)
        with gpu.on(busy, library):
            occupy(late != "column_sums")
            packed = ng.pack(ng.Quantized(b, value * ones(64)) if late == "scale" else b)
            occupy(late == "column_sums")
            x = ng.matmul(first, packed, a_zero_point=3)
        with gpu.on(idle, library):
            y = ng.matmul(second, packed, a_zero_point=3)
        return gpu.read(x), gpu.read(y)

    results(1, lambda now: None)
    for result in results(5, lambda now: now and gpu.occupy(busy)):
        assert (result == -128 * (25 if late == "scale" else 5)).all()


@libraries
def test_column_sums_that_a_graph_makes_serve_no_other_call(gpu, library):
    stream = gpu.streams[0]
    a, b = (gpu.array(library, value * ones(64, 64, dtype="int8"), stream) for value in (1, 6))
    ng.matmul(a, ng.pack(a), a_zero_point=3)
    packed = ng.pack(b)
    replay, result = gpu.capture(library, stream, lambda: ng.matmul(a, packed, a_zero_point=3))
    assert (gpu.read(ng.matmul(a, packed, a_zero_point=3)) == -768).all()
    replay()
    assert (gpu.read(result) == -768).all()


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("constant", ["packed", "plan"])
def test_constants_may_be_dropped_while_another_stream_reads_them(gpu, library, constant):
    (b, home), (a, busy) = _on_two_streams(gpu, library, ones(64, 64))
    square = ng.TensorDesc((64, 64), "float32")

    def make():
        if constant == "plan":
            return ng.MatmulPlan(square, square, square, b_scale=ones(1, 64), device="cuda"), b
        with gpu.on(home, library):
            return ng.matmul, ng.pack(b)

    def overwrite_free_memory():
        with gpu.on(home, library):
            return [b * 9 for _ in range(100)]

    overwrite_free_memory()  # so that the pool need not grow, which may wait
    function, weights = make()
    with gpu.on(busy, library):
        function(a, weights)
        gpu.finish()
        gpu.occupy(busy)
        result = function(a, weights)
    assert not busy.done
    del function, weights
    others = overwrite_free_memory()
    assert (gpu.read(result) == 64).all() and (gpu.read(others[0]) == 9).all()


# Calls on `a` of 64 x 64 ones and on `x`, which holds twos in its stream's order, and their results.
OPERANDS = {
    "b": (lambda a, x: ng.matmul(a, x), 128),
    "bias": (lambda a, x: ng.matmul(a, a, bias=x), 66),
    "post_op": (lambda a, x: ng.matmul(a, a, post_ops=[ng.Binary("mul", x)]), 128),
    "sum": (lambda a, x: ng.sum([a, x]), 3),
}


@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.parametrize(
    ("library", "other"),
    [("torch", "interface"), ("cupy", "numba"), ("numba", "numba"), ("torch", "cupy"), ("cupy", "torch")],
)
def test_an_operands_own_stream_is_respected(gpu, library, other, operand):
    (call, expected), (ours, theirs, _) = OPERANDS[operand], gpu.streams
    a, x = gpu.array(library, ones(64, 64), ours), gpu.array(other, ones(64, 64), theirs)
    with gpu.on(ours, library), gpu.on(theirs, other):
        call(a, x)
        for busy in (theirs, ours):  # `x` is written late, or overwritten early
            gpu.finish()
            gpu.occupy(busy)
            gpu.fill(x, 2, theirs)
            result = call(a, x)
            gpu.fill(x, 9, theirs)
            assert not busy.done
            assert (gpu.read(result) == expected).all()


@pytest.mark.parametrize("door", ["matmul", "gemm", "from_host"])
def test_the_stream_of_out_sees_the_result(gpu, door):
    ours, theirs, _ = gpu.streams
    shape = (64 * 64,) if door == "gemm" else (64, 64)
    a, out = gpu.array("torch", ones(*shape), ours), gpu.array("interface", ones(*shape), theirs)
    call = {
        "matmul": lambda: ng.matmul(a, a, out=out),
        "gemm": lambda: ng.gemm("N", "N", 64, 64, 64, a, 64, a, 64, out, 64),
        "from_host": lambda: ng.matmul(ones(64, 64), a, out=out, device="cuda"),
    }[door]
    with gpu.on(ours, "torch"):
        call()
        for busy in (ours, theirs):
            gpu.finish()
            gpu.occupy(busy)
            gpu.fill(out, 9, theirs)
            call()
            assert (gpu.read(out, theirs) == 64).all()


@libraries
def test_a_4_bit_array_names_the_stream_that_makes_it(gpu, library):
    (x, busy), (a, idle) = _on_two_streams(gpu, library, ones(64, 64))

    def quantize():
        with gpu.on(busy, library):
            return ng.quantize(x, "int4", per="tensor").values

    earlier = quantize()
    with gpu.on(idle, library):
        ng.matmul(a, earlier)
    gpu.finish()
    gpu.occupy(busy)
    gpu.fill(x, -1, busy)
    values = quantize()
    with gpu.on(idle, library):
        described, result = values.__cuda_array_interface__, ng.matmul(a, values)
        assert (np.asarray(values).astype(int) == -7).all()
    assert (described["version"], described["stream"]) == (3, busy.ptr)
    assert (gpu.read(result) == -7 * 64).all()


def test_read_only_arrays_are_read_but_never_written(gpu):
    c = gpu.array("interface", ones(9), gpu.streams[0])
    ng.gemm("N", "N", 3, 3, 3, *[gpu.cupy.zeros(9, "float32"), 3] * 2, c, 3, beta=1)
    c.__cuda_array_interface__["data"] = c.memory.data.ptr, True
    with refused(ValueError, "c", "read-only"):
        ng.gemm("N", "N", 3, 3, 3, *[gpu.cupy.ones(9, "float32"), 3] * 2, c, 3)
    assert (gpu.read(c) == 1).all()
    result = ng.binary("add", c, 1, out_dtype="bfloat16")
    assert (np.asarray(ng.binary("add", c, 2, out=result)) == 3).all()
