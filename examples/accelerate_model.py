"""Loads a model of `transformers` by name, accelerates and compiles it, and compares it with the original.

python examples/accelerate_model.py microsoft/resnet-50
python examples/accelerate_model.py google-bert/bert-base-uncased --weights int8 --activations int8
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from numgemm.torch import accelerate, report

MOST_FLOAT_ERROR = 1e-3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "name", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="or a folder"
    )
    parser.add_argument("--weights", help="a type to quantise to, such as int8 or uint4")
    parser.add_argument("--activations", choices=["int8", "uint8"])
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def input_for(model: Any, options: argparse.Namespace) -> torch.Tensor:
    """Some of Python's language reference for a model of text, and noise for any other."""
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.name)
        texts = [topics["execmodel"]] * options.batch
        return tokenizer(texts, truncation=True, max_length=options.tokens, return_tensors="pt").input_ids
    if kind == "pixel_values":
        side = getattr(config, "image_size", 224)
        return torch.randn(options.batch, config.num_channels, side, side)
    if kind == "input_features" and config.model_type == "whisper":
        return torch.randn(options.batch, config.num_mel_bins, 2 * config.max_source_positions)
    if kind == "input_values":
        return torch.randn(options.batch, 16_000)
    sys.exit(f"This example cannot make the {kind} of a {config.model_type} model.")


def timed(model: Callable[..., Any], x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """The last hidden state on the host, and the seconds that it took."""
    start = time.perf_counter()
    return model(x)[0].cpu(), time.perf_counter() - start


@torch.inference_mode()
def compare(original: Any, compiled: Any, x: torch.Tensor, repeats: int) -> float:
    (expected, _), (found, first) = timed(original, x), timed(compiled, x)
    before, after = (
        statistics.median(timed(model, x)[1] for _ in range(repeats)) for model in (original, compiled)
    )
    error = ((found - expected).norm() / expected.norm()).item()
    print(f"\nThe first call, which compiles, took {first:.1f} s on an input of shape {tuple(x.shape)}.")
    print(f"PyTorch {before * 1e3:.1f} ms, numgemm {after * 1e3:.1f} ms: a speed-up of {before / after:.2f}")
    print(f"The relative error of the last hidden state is {error:.1e}.")
    return error


def main() -> None:
    options = parse_options()
    model = transformers.AutoModel.from_pretrained(options.name, dtype=torch.float32).to(options.device)
    x = input_for(model, options).to(options.device)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    formats = {name: getattr(options, name) for name in ("weights", "activations", "group_size")}
    swapped = accelerate(copy.deepcopy(model), **formats)
    print(report(swapped))
    torch.backends.cudnn.allow_tf32 = False  # The original is then held to float32 too.
    error = compare(model, torch.compile(swapped, backend="numgemm"), x, options.repeats)
    if options.weights is None and not error < MOST_FLOAT_ERROR:
        sys.exit(f"That is more than {MOST_FLOAT_ERROR}, which float32 weights should keep to.")


if __name__ == "__main__":
    main()
