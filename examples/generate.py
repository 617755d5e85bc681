"""Chats with SmolLM2-135M-Instruct, or another Llama model, in numgemm and NumPy, or CuPy on a GPU."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from parts.architectures import UnknownModel
from parts.arrays import library
from parts.checkpoints import Checkpoint, at_random, fetch, from_file, from_hub, side_by_side

import numgemm as ng

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
ONTO_OUT = (ng.Accumulate(),)


@ng.fuse
def rotate(x: Any, swapped: Any, cos: Any, sin: Any) -> Any:
    return x * cos + swapped * sin


@ng.fuse
def swiglu(gate: Any, up: Any) -> Any:
    return gate / (1 + np.exp(-gate)) * up


def linear(b: ng.PackedMatrix) -> Callable[..., Any]:
    """A function that multiplies by `b`, and may add the product to an array. Integers meet integers."""
    narrow = "int8" if "int" in b.dtype.name else None
    return lambda x, onto=None: ng.matmul(
        x, b, a_quantize=narrow, post_ops=() if onto is None else ONTO_OUT, out=onto
    )


class Layer:
    def __init__(self, checkpoint: Checkpoint, index: int, context: int, device: str) -> None:
        def weight(name: str) -> Any:
            return checkpoint.weights[f"blk.{index}.{name}"]

        def joined(*names: str) -> Callable[..., Any]:
            return linear(
                ng.pack(side_by_side([*map(weight, names)]) if names[1:] else weight(*names), device=device)
            )

        self.xp = xp = library(device)
        _, self.heads, self.groups, self.epsilon, *_ = checkpoint.architecture
        self.attention_norm, self.feed_norm = xp.asarray(weight("attn_norm")), xp.asarray(weight("ffn_norm"))
        self.query_key_value, self.attention_out = joined("attn_q", "attn_k", "attn_v"), joined("attn_output")
        self.gate_up, self.down = joined("ffn_gate", "ffn_up"), joined("ffn_down")
        # Beside quantised weights the cache has 16 bits, as llama.cpp's does.
        dtype = np.float16 if isinstance(weight("attn_k"), ng.Quantized) else np.float32
        self.size = weight("attn_q").shape[1] // self.heads
        self.keys, self.values = xp.zeros((2, self.groups, context, self.size), dtype)
        self.key_halves = self.keys.reshape(self.groups, context, 2, -1)

    def __call__(self, x: Any, start: int, cos: Any, sin: Any) -> None:
        """Updates `x`, which has a row for each token from position `start`."""
        tokens, end, heads, groups = len(x), start + len(x), self.heads, self.groups
        projected = self.query_key_value(ng.rms_norm(x, self.attention_norm, eps=self.epsilon))
        halves = projected.reshape(tokens, -1, 2, self.size // 2).swapaxes(0, 1)
        q, k = halves[:heads], halves[heads:-groups]
        q = rotate(q, q[:, :, ::-1], cos, sin).reshape(heads, tokens, -1)
        rotate(k, k[:, :, ::-1], cos, sin, out=self.key_halves[:, start:end])
        self.values[:, start:end] = halves[-groups:].reshape(groups, tokens, -1)

        # Storing through a view joins the heads.
        attended = self.xp.empty((tokens, heads, self.size), np.float32)
        ng.attention(q, self.keys[:, :end], self.values[:, :end], causal=True, out=attended.swapaxes(0, 1))
        self.attention_out(attended.reshape(tokens, -1), x)

        hidden = self.gate_up(ng.rms_norm(x, self.feed_norm, eps=self.epsilon)).reshape(tokens, 2, -1)
        self.down(swiglu(hidden[:, 0], hidden[:, 1]), x)


class Model:
    def __init__(self, checkpoint: Checkpoint, context: int, device: str = "cpu") -> None:
        self.xp = xp = library(device)
        weights, (depth, _, _, self.epsilon, speeds, window) = checkpoint.weights, checkpoint.architecture
        if window is not None and window < context:  # a window that covers the context hides nothing
            raise UnknownModel(f"a context of {context} tokens and sliding_window", window)
        self.layers = [Layer(checkpoint, index, context, device) for index in range(depth)]
        self.embeddings, self.norm = (
            ng.pack(weights["token_embd"], device=device),
            xp.asarray(weights["output_norm"]),
        )
        self.logits = linear(
            ng.pack(weights["output"], device=device) if "output" in weights else self.embeddings
        )

        angles = np.outer(np.arange(context), speeds)[:, None]
        self.cos, self.sin = (
            xp.asarray(x, np.float32) for x in (np.cos(angles), np.sin(angles) * [[-1], [1]])
        )

    def __call__(self, tokens: Sequence[int], start: int = 0) -> Any:
        """The final state of each token. The cache must hold the `start` tokens before them."""
        return self.transform(self.xp.asarray(self.embeddings.take(tokens)), start)

    def transform(self, x: Any, start: int) -> Any:
        """From their embeddings, which it overwrites."""
        cos, sin = self.cos[start : start + len(x)], self.sin[start : start + len(x)]
        for layer in self.layers:
            layer(x, start, cos, sin)
        return ng.rms_norm(x, self.norm, eps=self.epsilon)

    def greedy(self, tokens: Sequence[int]) -> Iterator[int]:
        """The likeliest continuation, until the context is full."""
        start = 0
        while start + len(tokens) <= len(self.cos):
            best = int(self.logits(self(tokens, start)[-1]).argmax())
            yield best
            start, tokens = start + len(tokens), [best]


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
    add("--device", default="cpu", choices=["cpu", "cuda"], help="cuda needs CuPy (default: %(default)s)")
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
