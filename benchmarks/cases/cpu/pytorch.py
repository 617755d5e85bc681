"""`numgemm.torch` beside eager float32: one small layer, and SmolLM2-135M-Instruct under `transformers`.

`python -m benchmarks.cases.cpu.pytorch` prints the model's perplexity in each format.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

from benchmarks.harness.case import Case, Contender
from peers.gguf_files import SMOL

PROMPT, STEPS, WINDOW, WINDOWS = 32, 16, 512, 8
FORMATS = {
    "int8": {"weights": "int8"},
    "int8 with int8 activations": {"weights": "int8", "activations": "int8"},
    "int8 in groups of 32": {"weights": "int8", "group_size": 32},
    "uint4 in groups of 32": {"weights": "uint4", "group_size": 32},
}


@functools.cache
def original() -> tuple[Any, Any]:
    """The model, and the tokens of some of Python's language reference, which every Python has."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "compound"))[:30_000]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), tokens


def accelerated(name: str) -> Any:
    from numgemm.torch import accelerate

    return accelerate(copy.deepcopy(original()[0]), **FORMATS[name])


def perplexity(model: Any, windows: int = WINDOWS, width: int = WINDOW) -> float:
    import torch

    with torch.inference_mode():
        rows = original()[1][0, : windows * width].view(windows, 1, width)
        return math.exp(sum(model(row, labels=row).loss.item() for row in rows) / windows)


def decoder(model: Any) -> Callable[[], object]:
    """Each call takes `STEPS` greedy steps from the same prompt, whose keys and values are kept."""
    import torch

    tokens = original()[1]
    with torch.inference_mode():
        cache = model(tokens[:, :PROMPT], logits_to_keep=1).cache

    @torch.inference_mode()
    def decode() -> None:
        token = tokens[:, PROMPT : PROMPT + 1]
        for _ in range(STEPS):
            token = model(token, cache=cache).logits.argmax(-1)
        cache.crop(-STEPS)

    return decode


def reader(model: Any) -> Callable[[], object]:
    import torch

    return functools.partial(torch.inference_mode()(model), original()[1][:, :256], logits_to_keep=1)


def models(name: str, job: Callable[..., Any], repeats: int, peers: frozenset[str]) -> Iterator[Contender]:
    model, plain = accelerated(name), original()[0]

    def is_right() -> bool:
        return perplexity(model, 1, 64) < perplexity(plain, 1, 64) * (1.6 if "4" in name else 1.15)

    yield Contender("numgemm", job(model), is_right, repeats=repeats)
    if "torch" in peers:
        yield Contender("PyTorch float32", job(plain), lambda: True, repeats=repeats)


def small_layers(peers: frozenset[str]) -> Iterator[Contender]:
    import torch

    from numgemm.torch import Linear

    plain, x = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(1, 64)
    layer = Linear.from_torch(plain)
    yield Contender("numgemm", lambda: layer(x), lambda: torch.allclose(layer(x), plain(x), atol=1e-5))
    if "torch" in peers:
        yield Contender("PyTorch", lambda: plain(x), lambda: True)


def _case(title: str, name: str, job: Callable[..., Any], repeats: int, target: float | None = None) -> Case:
    return Case(
        "torch", f"SmolLM2 {title}, {name}", functools.partial(models, name, job, repeats), target=target
    )


CASES = [
    Case("torch", "a layer of 64 x 64, one row", small_layers),
    _case("decoding", "int8", decoder, STEPS, target=2.5),
    _case("prefill of 256", "int8", reader, 1),
]

if __name__ == "__main__":
    print(f"float32: {(base := perplexity(original()[0])):.3f} on {WINDOWS * WINDOW} tokens")
    for format_name in FORMATS:
        value = perplexity(accelerated(format_name))
        print(f"{format_name}: {value:.3f} ({value / base - 1:+.1%})", flush=True)
