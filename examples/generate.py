"""Chats with SmolLM2-135M-Instruct, or another Llama or Qwen3-MoE model. Each step is one fused function."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from parts.architectures import UnknownModel
from parts.arrays import mover, on_host
from parts.checkpoints import Checkpoint, at_random, fetch, from_file, from_hub, joined

import numgemm as ng

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Precision(NamedTuple):
    """What products take. The state that runs through the layers is always float32."""

    activations: str = "float32"
    a_quantize: str | None = None
    cache: str = "float32"


# Beside quantised weights a processor is quickest on integers, and a GPU on 16-bit floats.
QUANTISED = {"cpu": Precision("float32", "int8", "float16"), "gpu": Precision("float16", None, "float16")}


Columns = tuple[ng.PackedMatrix, ...]  # of one matrix, or of one stack, where its parts differ in format


class Layer(NamedTuple):
    attention_norm: Any
    query_key_value: Columns
    attention_out: Columns
    feed_norm: Any
    gate_up: Columns
    down: Columns
    # Qwen3-MoE has these too.
    query_norm: Any = None
    key_norm: Any = None
    router: Any = None


def packed(matrices: list[Any], device: str) -> Columns:
    return tuple(ng.pack(b, device=device) for b in joined(matrices))


def read_layer(checkpoint: Checkpoint, index: int, device: str) -> Layer:
    def weight(*names: str) -> Any:
        found = [checkpoint.weights[f"blk.{index}.{name}"] for name in names]
        return mover(device)(found[0]) if len(found[0].shape) == 1 else packed(found, device)

    attention = weight("attn_norm"), weight("attn_q", "attn_k", "attn_v"), weight("attn_output")
    if not checkpoint.architecture.experts:
        return Layer(*attention, weight("ffn_norm"), weight("ffn_gate", "ffn_up"), weight("ffn_down"))
    feed = weight("ffn_norm"), weight("ffn_gate_exps", "ffn_up_exps"), weight("ffn_down_exps")
    norms = (weight(name).reshape(2, -1) for name in ("attn_q_norm", "attn_k_norm"))
    return Layer(*attention, *feed, *norms, *weight("ffn_gate_inp"))


class Model:
    """It never changes. Each conversation has a cache of its own, so several may take turns on it."""

    def __init__(self, checkpoint: Checkpoint, context: int, device: str = "cpu") -> None:
        depth, _, groups, self.epsilon, speeds, window, self.experts = checkpoint.architecture
        weights = checkpoint.weights
        if window is not None and window < context:  # a window that covers the context hides nothing
            raise UnknownModel(f"a context of {context} tokens and sliding_window", window)
        self.move = move = mover(device)
        self.layers = [read_layer(checkpoint, index, device) for index in range(depth)]
        (self.embeddings,) = packed([weights["token_embd"]], device)
        self.norm = move(weights["output_norm"])
        self.output = packed([weights["output"]], device) if "output" in weights else (self.embeddings,)

        angles = np.outer(np.arange(context), speeds)[:, None]
        self.cos, self.sin = (move(np.float32(x)) for x in (np.cos(angles), np.sin(angles) * [[-1], [1]]))
        self.is_key = move(np.array([True, False]).reshape(2, 1, 1, 1, 1))
        self.cache_shape = depth, 2, groups, context, 2, len(speeds)

        is_quantised = self.layers[0].down[0].dtype.itemsize == 1
        self.precision = QUANTISED["cpu" if device == "cpu" else "gpu"] if is_quantised else Precision()
        self.steps_ahead = 1 if device == "cpu" else 8  # A GPU works on while the host starts the next step.

    def new_cache(self) -> Any:
        """What it keeps of a conversation: by layer, key or value, group, token, half and feature."""
        return self.move(np.zeros(self.cache_shape, self.precision.cache))

    def linear(self, x: Any, columns: Columns, *chosen: Any) -> Any:
        """Beside stacks, it takes the index of each row's expert."""

        def product(b: ng.PackedMatrix) -> Any:
            narrow = self.precision.a_quantize if b.dtype.itemsize == 1 else None
            multiply = ng.indexed_matmul if chosen else ng.matmul
            return multiply(x, b, *chosen, a_quantize=narrow, out_dtype="float32")

        return np.concatenate([*map(product, columns)], axis=-1) if columns[1:] else product(columns[0])

    def normalise(self, x: Any, weight: Any) -> Any:
        return ng.rms_norm(x, weight, eps=self.epsilon, out_dtype=self.precision.activations)

    def attend(self, layer: Layer, x: Any, cache: Any, start: int) -> Any:
        """`x` has a row for each token from position `start`, and `cache` is this layer's."""
        tokens, end, (_, groups, _, _, half) = len(x), start + len(x), cache.shape

        def rotated(heads: Any, norm: Any) -> Any:
            if norm is not None:
                heads = heads / np.sqrt((heads * heads).mean((-2, -1), keepdims=True) + self.epsilon) * norm
            return heads * self.cos[start:end] + heads[..., ::-1, :] * self.sin[start:end]

        projected = self.linear(self.normalise(x, layer.attention_norm), layer.query_key_value)
        heads = projected.reshape(tokens, -1, 2, half).swapaxes(0, 1)
        queries, news = heads[: -2 * groups], heads[-2 * groups :].reshape(2, groups, tokens, 2, half)
        cache[:, :, start:end] = np.where(self.is_key, rotated(news, layer.key_norm), news)
        keys, values = cache[:, :, :end].reshape(2, groups, end, -1)
        queries = (
            rotated(queries, layer.query_norm)
            .astype(self.precision.activations)
            .reshape(-1, tokens, 2 * half)
        )

        # Storing through a view joins the heads.
        attended = np.empty((tokens, len(queries), 2 * half), queries.dtype)
        ng.attention(queries, keys, values, causal=True, out=attended.swapaxes(0, 1))
        return self.linear(attended.reshape(tokens, -1), layer.attention_out)

    def feed(self, layer: Layer, x: Any) -> Any:
        def through(x: Any, *chosen: Any) -> Any:
            gate, up = np.split(self.linear(x, layer.gate_up, *chosen), 2, axis=-1)
            hidden = gate / (1 + np.exp(-gate)) * up
            return self.linear(hidden.astype(self.precision.activations), layer.down, *chosen)

        x = self.normalise(x, layer.feed_norm)
        if layer.router is None:
            return through(x)
        scores, chosen = ng.top_k(x, layer.router, self.experts, out_dtype="float32")
        return (through(x[:, None], chosen) * ng.softmax(scores)[..., None]).sum(axis=1)

    @ng.fuse
    def logits(self, tokens: Any, cache: Any, start: int, last: int = 1) -> Any:
        """After each of the `last` tokens. The cache holds `start` earlier tokens, and gains these."""
        x = self.embeddings.take(tokens)
        for index, layer in enumerate(self.layers):
            x = x + self.attend(layer, x, cache[index], start)
            x = x + self.feed(layer, x)
        return self.linear(self.normalise(x[-last:], self.norm), self.output)

    @ng.fuse
    def step(self, tokens: Any, cache: Any, start: int) -> Any:
        """The likeliest next token, in an array that the next step can take. All of it is one program."""
        return self.logits(tokens, cache, start).argmax(axis=1)

    def steps(self, prompt: Sequence[int]) -> Iterator[Any]:
        tokens, cache, start = self.move(np.int64(prompt)), self.new_cache(), 0
        while start + len(tokens) <= len(self.cos):
            tokens, start = self.step(tokens, cache, start), start + len(tokens)
            yield tokens

    def greedy(self, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest continuation, in a conversation of its own, until the context is full."""
        steps, count = self.steps(prompt), 1
        while started := [*itertools.islice(steps, count)]:
            yield from (on_host(token).item() for token in started)
            count = self.steps_ahead


def read_prompt(
    text: str, model: str | None, vocabulary: list[str] | None = None
) -> tuple[list[int], int | None, Callable[[int], str]]:
    """Its tokens, the token that ends a reply, and what spells a reply. With no model, these are numbers."""
    if model is None:
        return list(text.encode()), None, "{} ".format
    from tokenizers import Tokenizer, decoders

    tokenizer = Tokenizer.from_file(fetch(model, "tokenizer.json"))
    if (end := tokenizer.token_to_id("<|im_end|>")) is None:
        raise UnknownModel("a chat format that lacks the token", "<|im_end|>")
    tokens = tokenizer.encode(text).ids
    if vocabulary and any(vocabulary[x : x + 1] != [tokenizer.id_to_token(x)] for x in tokens):
        raise ValueError(
            f"the GGUF file's vocabulary is not that of {model}: name its own model with --model"
        )
    stream = decoders.DecodeStream(skip_special_tokens=True)
    return tokens, end, lambda token: stream.step(tokenizer, token) or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Why is the sky blue?")
    add("--model", default=MODEL, help="a folder, or on Hugging Face; it also gives the tokenizer")
    add("--gguf", type=Path, help="read the weights from this file")
    add("--random", action="store_true", help="download nothing: random weights, and bytes for tokens")
    add("--weights", default="float32", choices=["float32", "int8", "int4"], help="unless a file gives them")
    add("--device", default="cpu", help="one of numgemm.devices(); cuda needs CuPy (default: %(default)s)")
    add("--tokens", type=int, default=128, help="the longest reply (default: %(default)s)")
    options = parser.parse_args()

    if options.gguf:
        checkpoint = from_file(options.gguf)
    else:
        checkpoint = (
            at_random(options.weights) if options.random else from_hub(options.model, options.weights)
        )
    source = None if options.random else options.model
    prompt, end, spell = read_prompt(CHAT.format(options.prompt), source, checkpoint.vocabulary)
    model = Model(checkpoint, len(prompt) + max(options.tokens, 1) - 1, options.device)
    list(itertools.islice(model.greedy(prompt), 2))  # the first calls compile

    times = [time.perf_counter()]
    for token in model.greedy(prompt):
        times.append(time.perf_counter())
        if token == end:
            break
        print(spell(token), end="", flush=True)
    print(f"\n\nPrompt: {len(prompt)} tokens at {len(prompt) / (times[1] - times[0]):.0f} a second.")
    if steps := len(times) - 2:
        print(f"Reply: {steps + 1} tokens at {steps / (times[-1] - times[1]):.1f} a second.")


if __name__ == "__main__":
    main()
