"""Whole models under `accelerate` and the back end of `torch.compile`, beside ONNX Runtime and OpenVINO."""

import copy
import functools
import importlib.util
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import numgemm as ng
from benchmarks.harness import machine
from benchmarks.harness.case import Case, Contender
from peers import runtimes

CHECKPOINTS = {
    "BERT": "google-bert/bert-base-uncased",
    "ViT": "google/vit-base-patch16-224",
    "Whisper": "openai/whisper-tiny",
    "ResNet-50": "microsoft/resnet-50",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
TOKENS = {"BERT": 128, "MiniLM": 16}
INT8 = {"weights": "int8", "activations": "int8"}
CALIBRATION_INPUTS = 8


def inputs_for(name: str, seed: int = 0) -> tuple[Any, ...]:
    """Some of Python's language reference, or noise with a picture's or a voice's smoothness."""
    import torch
    import transformers

    if name in TOKENS:
        text = " ".join(topics["execmodel"].split()[100 * seed :])
        tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS[name])
        found = tokenizer(text, truncation=True, max_length=TOKENS[name], return_tensors="pt")
        return found.input_ids, found.attention_mask
    generator = torch.Generator().manual_seed(seed)
    channels, *sizes = (1, 80, 3000) if name == "Whisper" else (3, 224, 224)
    coarse = [
        torch.randn(1, channels, *[n // step for n in sizes], generator=generator) for step in (2, 8, 32)
    ]
    picture = sum(torch.nn.functional.interpolate(x, sizes, mode="bilinear") for x in coarse) / 3
    return (picture[0] if name == "Whisper" else picture,)


def _mobilenet() -> Any:
    """It has random weights, and norms that have seen one input, so that no layer's values die away."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(tf_padding=False)).train()
    for norm in model.modules():
        norm.momentum = None
    with torch.no_grad():
        model(*inputs_for("MobileNetV2", 1))
    return model


@functools.lru_cache(1)
def original(name: str) -> Any:
    """It gives the last hidden state."""
    import torch
    import transformers

    class Body(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs)[0]

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModel.from_pretrained(CHECKPOINTS[name]) if name in CHECKPOINTS else _mobilenet()
    return Body(model.encoder if name == "Whisper" else model).eval()


def ours(name: str, is_int8: bool) -> Callable[[], np.ndarray]:
    import torch

    from numgemm.torch import accelerate

    torch.compiler.reset()
    model = accelerate(copy.deepcopy(original(name)), **(INT8 if is_int8 else {}))
    fast, inputs = torch.inference_mode()(torch.compile(model, backend="numgemm")), inputs_for(name)
    return lambda: fast(*inputs).numpy()


def runners(name: str, is_int8: bool, has_peers: bool) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    yield "numgemm", ours(name, is_int8)
    if not has_peers or not all(
        map(importlib.util.find_spec, ("onnxruntime", "onnxscript", "openvino", "nncf"))
    ):
        return
    path, threads = runtimes.exported(name, original(name), inputs_for(name)), ng.get_num_threads()
    first, *others = (
        [x.numpy() for x in inputs_for(name, i)] for i in range(1 + CALIBRATION_INPUTS * is_int8)
    )
    yield (
        "ONNX Runtime",
        runtimes.onnx_runtime(path, first, threads, 7 + machine.has_vnni() if is_int8 else None),
    )
    if name != "MiniLM":
        yield "OpenVINO", runtimes.openvino(path, first, threads, others or None)


def error_of(name: str) -> Callable[[np.ndarray], float]:
    """The root mean square, over that of eager PyTorch's result in float32."""
    import torch

    with torch.inference_mode():
        expected = original(name)(*inputs_for(name)).numpy()
    return lambda found: math.sqrt(np.square(found - expected).sum() / np.square(expected).sum())


def contenders(name: str, is_int8: bool, peers: frozenset[str]) -> Iterator[Contender]:
    error, allowance = error_of(name), 0.85 if is_int8 and not machine.has_vnni() else 1.0
    for title, call in runners(name, is_int8, bool(peers)):
        most = 1e-3 if not is_int8 else 0.25 if title == "numgemm" else math.inf
        yield Contender(title, call, lambda call=call, most=most: error(call()) < most, allowance)


def first_call(backend: str) -> float:
    """The seconds that BERT takes to compile and run once."""
    import torch

    model, inputs = torch.compile(original("BERT"), backend=backend), inputs_for("BERT")
    start = time.perf_counter()
    with torch.inference_mode():
        model(*inputs)
    return time.perf_counter() - start


def compilers(peers: frozenset[str]) -> Iterator[Contender]:
    """Each call is a new process, which also imports and loads. The first one fills the caches on disk."""
    for backend in ["numgemm", *["inductor"] * ("torch" in peers)]:
        command = [sys.executable, "-c", f"from {__spec__.name} import first_call; first_call({backend!r})"]
        run = functools.partial(subprocess.run, command, check=True, cwd=Path(__file__).parents[3])
        yield Contender(backend, run, lambda: True)


def _case(name: str, is_int8: bool, series: str, target: float) -> Case:
    title = f"{name} {'int8' if is_int8 else 'float32'}"
    return Case("compiled", title, functools.partial(contenders, name, is_int8), series, target)


CASES = [
    *[_case(name, False, "float32", 0.9) for name in ("BERT", "ViT", "Whisper", "ResNet-50", "MobileNetV2")],
    *[_case(name, True, "int8", 1.2) for name in ("BERT", "ViT", "Whisper")],
    *[_case("MiniLM", is_int8, "one short sentence", 1.0) for is_int8 in (False, True)],
    Case("compiling", "a process that compiles BERT, with warm caches", compilers, target=1.0),
]
