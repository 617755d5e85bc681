"""examples/generate.py beside llama.cpp, on the same GGUF files. Figures are for one token.

llama.cpp takes part once `pip install llama-cpp-python` has built it for this processor.
`python -m benchmarks.cases.cpu.generation` prints both sides' perplexity on SmolLM2.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.examples import example
from peers.gguf_files import EXPERTS, QUANTISED_TYPES, SMOL, model_file

CONTEXT, PROMPT, CACHED, STEPS, WINDOWS = 512, 256, 64, 16, 4
KINDS = ("Q8_0", "Q4_0")


@functools.lru_cache(1)
def ours(size: str, kind: str) -> Any:
    generate = example("generate")
    return generate.Model(generate.from_file(model_file(size, kind)), CONTEXT)


def llama_cpp(size: str, kind: str, **options: bool) -> Any:
    from llama_cpp import Llama

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), ng.get_num_threads())
    return Llama(str(model_file(size, kind)), n_ctx=CONTEXT, verbose=False, **threads, **options)


def jobs(size: str, kind: str, is_decoding: bool, peers: frozenset[str]) -> Iterator[Contender]:
    model = ours(size, kind)
    tokens = np.random.default_rng(0).integers(100, model.embeddings.shape[1], PROMPT).tolist()
    indices, cache = np.array(tokens), model.new_cache()
    cached, end, step = (CACHED, CACHED + STEPS, 1) if is_decoding else (0, PROMPT, PROMPT)

    def our_logits(start: int, stop: int) -> np.ndarray:
        return model.logits(indices[start:stop], cache, start)[0]

    def their_logits(peer: Any, start: int, stop: int) -> np.ndarray:
        peer.n_tokens = start
        peer.eval(tokens[start:stop])
        return np.ctypeslib.as_array(peer._ctx.get_logits_ith(-1), (peer.n_vocab(),))

    def contender(name: str, logits: Callable[[int, int], np.ndarray], expected: np.ndarray) -> Contender:
        def job() -> np.ndarray:
            return [logits(start, start + step) for start in range(cached, end, step)][-1]

        logits(0, CACHED)
        return Contender(name, job, lambda: np.corrcoef(job(), expected)[0, 1] > 0.98, repeats=end - cached)

    # In two parts, so that each job is checked against other kernels than its own.
    our_logits(0, end - 8)
    expected = our_logits(end - 8, end)
    yield contender("numgemm", our_logits, expected)
    if peers and importlib.util.find_spec("llama_cpp"):
        for name, flash in (("llama.cpp", True), ("llama.cpp, plain attention", False)):
            yield contender(name, partial(their_logits, llama_cpp(size, kind, flash_attn=flash)), expected)


def perplexity(logits: Callable[[list[int]], np.ndarray]) -> float:
    """On the start of Python's language reference."""
    tokens, losses = example("generate").read_prompt("\n".join(topics.values()), SMOL)[0], []
    for window in np.reshape(tokens[: WINDOWS * CONTEXT], (WINDOWS, CONTEXT)):
        chances = ng.softmax(logits(window.tolist())[:-1])
        losses.append(-np.log(chances[np.arange(CONTEXT - 1), window[1:]]))
    return float(np.exp(np.mean(losses)))


def print_perplexities(kind: str) -> None:
    model, peer = ours("135M", kind), llama_cpp("135M", kind, logits_all=True, flash_attn=True)

    def their_logits(tokens: list[int]) -> np.ndarray:
        peer.reset()
        peer.eval(tokens)
        return peer.scores[: len(tokens)]

    own = perplexity(lambda tokens: model.logits(np.array(tokens), model.new_cache(), 0, len(tokens)))
    theirs = perplexity(their_logits)
    print(f"{kind}: numgemm {own:.3f}, llama.cpp {theirs:.3f} ({own / theirs - 1:+.2%})", flush=True)


def cases(group: str, size: str, kinds: Iterable[str], decoding: float, prefill: float) -> list[Case]:
    """With those targets."""
    return [
        Case(group, f"{size} {kind}, {job}", partial(jobs, size, kind, job == "decoding"), job, target)
        for kind in kinds
        for job, target in (("decoding", decoding), ("prefill", prefill))
    ]


CASES = [
    *cases("generation", "135M", KINDS, 1.15, 1.3),
    *cases("other-generation", "360M", KINDS, 1.0, 1.3),
    *cases("other-generation", "1B", KINDS, 1.0, 1.3),
    *cases("experts-generation", EXPERTS, ["Q4_K_M"], 1.1, 1.5),
    *cases("types-generation", "4 layers", QUANTISED_TYPES, 1.0, 1.0),
]

if __name__ == "__main__":
    for name in KINDS:
        print_perplexities(name)
