"""all-MiniLM-L6-v2 as examples/embed.py runs it, beside ONNX Runtime: from token ids to final states."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import numgemm as ng
from benchmarks.harness import machine
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.examples import example
from peers.gguf_files import FOLDER


def onnx_runtime(mode: str, ids: np.ndarray) -> Callable[[], np.ndarray]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic

    path = source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if mode == "int8" and not (path := FOLDER / "minilm-int8.onnx").exists():
        FOLDER.mkdir(exist_ok=True)
        quantize_dynamic(source, path, per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ng.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return lambda: session.run(None, inputs)[0]


def encoders(mode: str, sentences: int, tokens: int, peers: frozenset[str]) -> Iterator[Contender]:
    embed = example("embed")
    tensors = embed.real_tensors()
    layers = [embed.read_layer(tensors, index) for index in range(embed.DEPTH)]
    ids, mask = embed.tokenize([" ".join(embed.SENTENCES[i:] * 8) for i in range(sentences)], tokens)
    expected = embed.final_states(tensors, partial(embed.numpy_encoder, layers), ids[:1], mask[:1]).ravel()

    def contender(name: str, call: Callable[[], np.ndarray], allowance: float = 1.0) -> Contender:
        def is_right() -> bool:
            agreement = np.corrcoef(call()[0].astype(np.float32).ravel(), expected)[0, 1]
            return agreement > (0.99999 if mode == "float32" else 0.97)

        return Contender(name, call, is_right, allowance)

    encoder = embed.PackedEncoder(layers, embed.MODES[mode])
    yield contender("numgemm", partial(ng.fuse(embed.final_states), tensors, encoder, ids, mask))
    if peers and importlib.util.find_spec("onnxruntime"):
        allowance = 0.85 if mode == "int8" and not machine.has_vnni() else 1.0
        yield contender("ONNX Runtime", onnx_runtime(mode, ids.astype(np.int64)), allowance)


CASES = [
    Case(
        "encoder",
        f"MiniLM {mode}, {sentences} x {tokens}",
        partial(encoders, mode, sentences, tokens),
        target=target,
    )
    for mode in ("float32", "int8")
    for sentences, tokens, target in ((32, 32, 1.1), (8, 128, 1.1), (1, 16, 1.0))
]
