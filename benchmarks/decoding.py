"""One decoding step of examples/generate.py on random weights: where its time goes, and its rate on CUDA.

    python -m benchmarks.decoding cpu cuda

`cpu` times each pass of a 135M step. `cuda` decodes a 1B Llama in int4, checks its logits against the CPU's,
and times PyTorch's bfloat16 beside it. Each job compiles in a process of its own, and they are timed in turn.
"""

import argparse
import collections
import ctypes
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numba
import numpy as np

import numgemm as ng
from benchmarks.parts.examples import example
from numgemm.core.problems import Product, Rows
from numgemm.cpu import backend
from numgemm.cpu.runtime import threads
from peers.gguf_files import SHAPES

SMOL = 576, 1536, 30, 9, 3, 49152  # in the order of `SHAPES`
CACHED, STEPS, CHECKED, ROUNDS = 64, 128, 8, 5
CONTEXT = CACHED + STEPS
TOKENS = np.arange(100, 100 + 7 * CONTEXT, 7)
MOST_ERROR = 0.02  # of the logits' norm. Both sides round activations to float16, after sums in other orders

# A job prepares until its first `yield`. It then has the machine to itself, and yields its findings.
Job = Callable[[], Iterator[Any]]


def model_of(shape: tuple[int, ...], dtype: str, group_size: int, device: str) -> Any:
    """Its layers have equal weights, each in memory of its own. The embeddings keep 8 bits."""
    (width, hidden, depth, heads, groups, vocabulary), generator = shape, np.random.default_rng(0)
    generate, parts, size = example("generate"), example("parts.checkpoints"), width // heads

    def matrix(k: int, n: int, kind: str = dtype, group: int = group_size) -> ng.Quantized:
        x = generator.standard_normal((k, n), np.float32) / k**0.5
        return ng.quantize(x, kind, per="column", group_size=group)

    layer = {name: matrix(width, width) for name in ("attn_q", "attn_output")}
    layer |= {name: matrix(width, groups * size) for name in ("attn_k", "attn_v")}
    layer |= {name: matrix(width, hidden) for name in ("ffn_gate", "ffn_up")}
    weights = {"token_embd": matrix(width, vocabulary, "int8", 32), "output_norm": np.ones(width, np.float32)}
    layer["ffn_down"] = matrix(hidden, width)
    for index in range(depth):
        norms = {name: np.ones(width, np.float32) for name in ("attn_norm", "ffn_norm")}
        weights |= {f"blk.{index}.{name}": x for name, x in (layer | norms).items()}
    architecture = parts.Architecture(depth, heads, groups, 1e-5, parts.rotation_speeds(10_000, size))
    return generate.Model(parts.Checkpoint(architecture, weights), CONTEXT, device)


def decoder(model: Any, cache: Any) -> Callable[[Callable[[Any], Any]], float]:
    """What gives the seconds of a step. Its argument gets each token. Every step has a new position."""
    on_host, first = example("generate").on_host, model.step(model.move(TOKENS[:CACHED]), cache, 0)

    def decode(use: Callable[[Any], Any]) -> float:
        token, start = first, time.perf_counter()
        for position in range(CACHED, CONTEXT):
            use(token := model.step(token, cache, position))
        on_host(token)
        return (time.perf_counter() - start) / STEPS

    decode(on_host)
    return decode


# Where the time goes on the CPU.


def stamping(stamps: np.ndarray) -> Any:
    """A worker that notes when each pass starts, at that pass's offset in its job."""
    word, base = ctypes.c_int64, stamps.ctypes.data
    work = ctypes.CFUNCTYPE(word, word, ctypes.c_void_p, word)(threads.worker())
    clock, monotonic = (
        ctypes.CFUNCTYPE(word, word, word)(("clock_gettime", ctypes.CDLL(None))),
        time.CLOCK_MONOTONIC,
    )

    @numba.cfunc("int64(int64, voidptr, int64)")
    def worker(thread: int, brief: Any, pass_address: int) -> int:
        if thread == 0:
            clock(monotonic, base + pass_address - numba.carray(brief, 1, np.int64)[0])
        return work(thread, brief, pass_address)

    return worker


def kinds_of_passes(model: Any, cache: Any) -> list[str]:
    call = type(model).step._describe((model, TOKENS[:1], cache, CACHED), {})
    problems, kinds = [work.problem for work in call.program().work], []
    for problem, following in zip(problems, [*problems[1:], None], strict=True):
        command, kind = backend.prepare(problem), type(problem).__name__.lower()
        if type(problem) is Rows and type(following) is Product:
            kind = "quantising a"
        is_shared = command.is_parallel or command.joins_a_team
        kinds += [kind] * len(command.divide(ng.get_num_threads() if is_shared else 1))
    return kinds


def shares(dtype: str, thread_count: int) -> Iterator[Any]:
    ng.set_num_threads(thread_count)
    model, stamps = model_of(SMOL, dtype, 32, "cpu"), np.zeros(2**18, np.int64)
    worker, cache = stamping(stamps), model.new_cache()
    with mock.patch.object(threads, "worker", lambda: worker.address):
        decode, kinds = decoder(model, cache), kinds_of_passes(model, cache)
        yield None
        rate = 1 / min(decode(id) for _ in range(ROUNDS))
        stamps.fill(0)
        model.step(TOKENS[:1], cache, CACHED)
        places, steps = np.flatnonzero(stamps)[::2], []  # Each stamp is seconds and nanoseconds.
        for position in [*range(CACHED, CONTEXT)] * ROUNDS:
            start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            model.step(TOKENS[position : position + 1], cache, position)
            end = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            steps.append(np.diff([start, *(stamps[places] * 10**9 + stamps[places + 1]), end]))
    times = collections.Counter[str]()
    for kind, median in zip(["host", *kinds], np.median(steps, axis=0) / 1000, strict=True):
        times[kind] += median
    outside = 1 - times["product"] / times.total()
    yield (
        f"{rate:.0f} tokens a second; {outside:.1%} of a step is outside products, "
        f"or {outside - times['quantising a'] / times.total():.1%} with the quantising of a as theirs\n    "
        + ", ".join(f"{kind} {total:.0f} us" for kind, total in times.most_common())
    )


# A 1B Llama on a GPU.


def last_logits(model: Any) -> np.ndarray:
    """After a prompt, and then some steps that are patched into one program."""
    cache, tokens = model.new_cache(), model.move(TOKENS)
    found = [model.logits(tokens[:CACHED], cache, 0)]
    found += [model.logits(tokens[at : at + 1], cache, at) for at in range(CACHED, CACHED + CHECKED)]
    return np.concatenate([*map(example("generate").on_host, found)])


def expected_logits(shape: tuple[int, ...], group_size: int) -> Iterator[Any]:
    ng.set_num_threads(4)
    model = model_of(shape, "int4", group_size, "cpu")
    model.precision = example("generate").QUANTISED["gpu"]
    logits = last_logits(model)
    yield None
    yield logits


def on_device(shape: tuple[int, ...], group_size: int, device: str) -> Iterator[Any]:
    ng.set_num_threads(4)
    model, on_host = model_of(shape, "int4", group_size, device), example("generate").on_host
    logits, decode = last_logits(model), decoder(model, cache := model.new_cache())
    token = model.step(model.move(TOKENS[:CACHED]), cache, 0)
    agrees = on_host(token).item() == logits[0].argmax()
    yield None
    waiting, ahead = (1 / min(decode(use) for _ in range(ROUNDS)) for use in (on_host, id))
    start = time.perf_counter()
    for position in range(CACHED, CACHED + 4):  # too few to fill the queue
        token = model.step(token, cache, position)
    host = (time.perf_counter() - start) / 4
    yield {"logits": logits, "agrees": agrees, "waiting": waiting, "ahead": ahead, "host": host}


def in_pytorch(shape: tuple[int, ...], device: str) -> Iterator[Any]:
    """Each layer is compiled as one function, which they share. On CUDA, the whole step is then one graph."""
    import torch
    from torch.nn import functional

    (width, hidden, depth, heads, groups, vocabulary), size = shape, shape[0] // shape[3]
    torch.set_grad_enabled(False)

    def weight(*sizes: int) -> Any:
        return torch.randn(sizes, device=device, dtype=torch.bfloat16) / sizes[-1] ** 0.5

    def project(x: Any, norm: Any, matrix: Any) -> Any:
        return functional.linear(functional.rms_norm(x, (width,), norm, 1e-5), matrix)

    @torch.compile(fullgraph=True, dynamic=False)
    def layer(x: Any, position: Any, turns: Any, mask: Any, own: list[Any]) -> Any:
        first_norm, query_key_value, out, second_norm, gate_up, down, keys, values = own
        q, k, v = (
            project(x, first_norm, query_key_value).view(1, -1, 1, size).split([heads, groups, groups], 1)
        )
        q, k = (z * turns[0] + z.roll(size // 2, -1) * turns[1] for z in (q, k))
        keys[:, :, position], values[:, :, position] = k, v
        attended = functional.scaled_dot_product_attention(q.view(1, groups, -1, size), keys, values, mask)
        x = x + functional.linear(attended.reshape(1, width), out)
        gate, up = project(x, second_norm, gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, down)

    sizes = [(width,), (width + 2 * groups * size, width), (width, width), (width,), (2 * hidden, width)]
    sizes += [(width, hidden), *[(1, groups, CONTEXT, size)] * 2]
    layers = [[weight(*x) for x in sizes] for _ in range(depth)]
    embeddings, norm, angles = weight(vocabulary, width), weight(width), weight(CONTEXT, 2, size)
    token, position = (torch.full((1,), CACHED, device=device) for _ in range(2))
    places = torch.arange(CONTEXT, device=device).view(1, 1, 1, -1)

    def step() -> None:
        x, turns, mask = embeddings[token], angles[position][0], places <= position
        for own in layers:
            x = layer(x, position, turns, mask, own)
        token.copy_(project(x, norm, embeddings).argmax(1))
        position.add_(1)

    for _ in range(3):
        step()
    replay = step
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        replay = graph.replay

    def decode(use: Callable[[Any], Any]) -> float:
        position.fill_(CACHED).item()
        start = time.perf_counter()
        for _ in range(STEPS):
            replay()
            use(token)
        token.item()
        return (time.perf_counter() - start) / STEPS

    yield None
    waiting, ahead = (1 / min(decode(use) for _ in range(ROUNDS)) for use in (torch.Tensor.item, id))
    yield {"waiting": waiting, "ahead": ahead}


def describe(ours: dict[str, Any], expected: np.ndarray | None, theirs: dict[str, float] | None) -> str:
    rates = [
        f"{ours[way]:.0f} tokens a second {words}" + (f" ({ours[way] / theirs[way]:.2f}x)" if theirs else "")
        for way, words in (("waiting", "reading each"), ("ahead", "running ahead"))
    ]
    check = "NOT CHECKED"
    if expected is not None:
        error = (np.linalg.norm(ours["logits"] - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        same = (ours["logits"].argmax(1) == expected.argmax(1)).sum()
        verdict = "right" if error <= MOST_ERROR and ours["agrees"] else "WRONG"
        check = (
            f"{verdict}: logits within {error:.1e} of the CPU's, and {same} of {len(expected)} tokens equal"
        )
    return f"{', '.join(rates)}; {ours['host'] * 1e6:.0f} us on the host\n    {check}"


def serve(job: Job, pipe: Any) -> None:
    try:
        for finding in job():
            pipe.send(finding)
            pipe.recv()
    except EOFError:
        pass
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc(-12)))


def run_all(jobs: dict[str, Job], patience: float) -> Iterator[tuple[str, Any]]:
    """A job that is not ready in time, or that fails, is reported and left out."""
    context, start, started = multiprocessing.get_context("spawn"), time.monotonic(), {}

    def answer(name: str, pipe: Any, seconds: float) -> Any:
        try:
            found = pipe.recv() if pipe.poll(max(seconds, 0)) else RuntimeError("it took too long")
        except EOFError:
            found = RuntimeError("its process ended")
        if isinstance(found, Exception):
            print(f"{name} failed after {time.monotonic() - start:.0f} s: {found}", flush=True)
            started.pop(name)[0].kill()
        return found

    for name, job in jobs.items():
        ours, theirs = context.Pipe()
        (process := context.Process(target=serve, args=(job, theirs))).start()
        started[name] = process, ours
        theirs.close()
    for name, (_, pipe) in [*started.items()]:
        answer(name, pipe, start + patience - time.monotonic())
    print(f"Ready after {time.monotonic() - start:.0f} s.", flush=True)
    for name, (process, pipe) in [*started.items()]:
        pipe.send(None)
        if not isinstance(found := answer(name, pipe, patience), Exception):
            process.kill()
            yield name, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("devices", nargs="+", choices=["cpu", "cuda", "sycl"])
    parser.add_argument("--threads", type=int, default=ng.get_num_threads(), help="for the cpu")
    parser.add_argument(
        "--patience", type=float, default=600, help="seconds that a job may take to get ready"
    )
    parser.add_argument(
        "--small", action="store_true", help="two narrow layers in place of the 1B, as a trial"
    )
    options, jobs = parser.parse_args(), dict[str, Job]()
    shape = (256, 512, 2, 4, 2, 4096) if options.small else SHAPES["1B"]
    for device in sorted({*options.devices} - {"cpu"}):
        jobs["PyTorch"] = partial(in_pytorch, shape, "cuda" if device == "cuda" else "cpu")
        for group_size in (128, 32):
            name = f"int4 in groups of {group_size} on {device}"
            jobs[f"the check of {name}"] = partial(expected_logits, shape, group_size)
            jobs[name] = partial(on_device, shape, group_size, device)
    for dtype in ("int8", "int4") * ("cpu" in options.devices):
        jobs[f"135M in {dtype} on {options.threads} threads"] = partial(shares, dtype, options.threads)

    found: dict[str, Any] = {}
    for name, x in run_all(jobs, options.patience):
        found[name] = x
        if name == "PyTorch":
            x = f"{x['waiting']:.0f} tokens a second reading each, {x['ahead']:.0f} running ahead"
        elif isinstance(x, dict):
            x = describe(x, found.get(f"the check of {name}"), found.get("PyTorch"))
        if isinstance(x, str):
            print(f"{name}: {x}", flush=True)


if __name__ == "__main__":
    main()
