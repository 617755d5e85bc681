"""Embeds sentences with all-MiniLM-L6-v2 in each of numgemm's modes, beside a plain NumPy forward pass.

Prints each mode's time and its agreement with NumPy's float32, and fails if an agreement is too low.
"""

import argparse
import itertools
import json
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from parts.arrays import mover, on_host
from parts.encoder import EPSILON, HEADS, MODES, Affine, Layer, PackedEncoder, numpy_encoder

import numgemm as ng

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEPTH = 6
# What the encoder takes for granted of a model's config.json.
ASSUMED = {
    "model_type": "bert",
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
    "layer_norm_eps": EPSILON,
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
}
# The least mean cosine with NumPy's embeddings: what each mode's rounding allows.
AGREEMENT = {"float32": 0.9999, "bfloat16": 0.9999, "int8-weights": 0.998, "int8": 0.995}

CLAUSES = [
    "the ferry left the harbour an hour late because of thick fog over the bay",
    "a compiler turns the program into instructions that the processor can run directly",
    "she kneaded the dough, let it rise overnight and baked it before sunrise",
    "the central bank raised interest rates for the third time this year to slow inflation",
    "bees tell each other where the flowers are by dancing inside the hive",
    "the goalkeeper saved two penalties and the visiting team won the cup",
    "astronomers found water vapour in the atmosphere of a small and distant planet",
    "the orchestra rehearsed the slow movement until the hall closed for the night",
]
SENTENCES = [f"{first}, and {second}." for first, second in itertools.permutations(CLAUSES, 2)][:32]

Tensors = dict[str, np.ndarray]


def require_assumed(config: dict) -> None:
    for key, value in ASSUMED.items():
        if config.get(key, value) != value:
            raise ValueError(f"this example runs models with {key} = {value!r}, and not {config[key]!r}")


def real_tensors() -> Tensors:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    require_assumed(json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text()))
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def random_tensors() -> Tensors:
    """With the model's names and shapes."""
    width, hidden, generator, tensors = 384, 1536, np.random.default_rng(0), {}
    layer = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    layer |= {
        "intermediate.dense": (hidden, width),
        "output.dense": (width, hidden),
        "output.LayerNorm": (width,),
    }
    shapes = {
        f"encoder.layer.{index}.{name}": shape for index in range(DEPTH) for name, shape in layer.items()
    }
    for name, rows in {"word": 30_522, "position": 512, "token_type": 2}.items():
        shapes[f"embeddings.{name}_embeddings"] = rows, width
    for name, shape in (shapes | {"embeddings.LayerNorm": (width,)}).items():
        weight, bias = (0.02 * generator.standard_normal(size, np.float32) for size in (shape, shape[0]))
        tensors |= {f"{name}.weight": weight + 1 if name.endswith("Norm") else weight, f"{name}.bias": bias}
    return tensors


def read_layer(tensors: Tensors, index: int) -> Layer:
    def affine(*names: str) -> Affine:
        """Side by side, and transposed from PyTorch's (outputs, inputs)."""
        weight, bias = (
            np.concatenate([tensors[f"encoder.layer.{index}.{name}.{part}"] for name in names])
            for part in ("weight", "bias")
        )
        return Affine(weight.T, bias)

    return Layer(
        query_key_value=affine("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out=affine("attention.output.dense"),
        up=affine("intermediate.dense"),
        down=affine("output.dense"),
        attention_norm=affine("attention.output.LayerNorm"),
        out_norm=affine("output.LayerNorm"),
    )


def tokenize(sentences: list[str], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The token ids, and which of them are not padding."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(length)
    encodings = tokenizer.encode_batch(sentences)
    return np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings], bool)


def as_bytes(sentences: list[str], length: int) -> tuple[np.ndarray, np.ndarray]:
    """`tokenize` for random weights."""
    ids = np.array([list(x.encode()[:length].ljust(length, b"\0")) for x in sentences])
    return ids, ids != 0


def final_states(tensors: Tensors, encoder: Callable, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    x = tensors["embeddings.word_embeddings.weight"][ids]
    places = tensors["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x += places + tensors["embeddings.token_type_embeddings.weight"][0]
    norm = Affine(tensors["embeddings.LayerNorm.weight"], tensors["embeddings.LayerNorm.bias"])
    return encoder(x.reshape(ids.size, -1), norm, mask).reshape(x.shape)


def embed(tensors: Tensors, encoder: Callable, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A unit vector for each sentence: the mean of its tokens' final states."""
    states = final_states(tensors, encoder, ids, mask).astype(np.float32, copy=False)
    totals = (mask[:, None].astype(np.float32) @ states)[:, 0]
    return totals / np.sqrt((totals**2).sum(axis=1, keepdims=True))


def fused(
    tensors: Tensors, mode: str, device: str, ids: np.ndarray, mask: np.ndarray
) -> Callable[[], np.ndarray]:
    """`embed` as one fused function, with all that it reads on the device."""
    encoder = PackedEncoder([read_layer(tensors, index) for index in range(DEPTH)], MODES[mode], device)
    move = mover(device)
    tables = {name: move(x) for name, x in tensors.items() if name.startswith("embeddings")}
    run = partial(ng.fuse(embed), tables, encoder, move(ids), move(mask))
    return lambda: on_host(run())


def measure(run: Callable[[], np.ndarray], repeats: int) -> tuple[np.ndarray, float]:
    result = run()  # the first call compiles
    time.sleep(0.2)  # until the other library's threads stop spinning
    return result, min(timeit.repeat(run, number=1, repeat=repeats))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="sentences, one a line (default: 32 built-in ones)")
    add("--mode", action="append", choices=MODES, help="may be repeated (default: all)")
    add("--random", action="store_true", help="download nothing: random weights, and bytes for tokens")
    add("--device", default="cpu", help="one of numgemm.devices(); cuda needs CuPy (default: %(default)s)")
    add("--tokens", type=int, default=32, help="cut sentences to this length (default: %(default)s)")
    add("--repeats", type=int, default=5, help="report the best of this many runs (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    sentences = options.file.read_text().splitlines() if options.file else SENTENCES
    tensors = random_tensors() if options.random else real_tensors()
    layers = [read_layer(tensors, index) for index in range(DEPTH)]
    ids, mask = (as_bytes if options.random else tokenize)(sentences, options.tokens)
    name = "Random weights" if options.random else MODEL
    print(f"{name}: {ids.shape[0]} sentences of {ids.shape[1]} tokens, on {options.device}\n")

    row = "{:<14} {:>7.1f} ms {:>8.2f}x {:>12.6f}".format
    print(f"{'mode':<14} {'time':>10} {'speed-up':>9} {'mean cosine':>12}")
    expected, baseline = measure(
        partial(embed, tensors, partial(numpy_encoder, layers), ids, mask), options.repeats
    )
    print(row("NumPy float32", baseline * 1e3, 1, 1), flush=True)
    failures = []
    for mode in options.mode or MODES:
        embeddings, seconds = measure(fused(tensors, mode, options.device, ids, mask), options.repeats)
        cosine = (embeddings * expected).sum(axis=1).mean()
        print(row(mode, seconds * 1e3, baseline / seconds, cosine), flush=True)
        if not cosine >= AGREEMENT[mode]:
            failures.append(f"{mode} agrees to {cosine:.6f}, below {AGREEMENT[mode]}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
