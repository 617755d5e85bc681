"""What `accelerate` does to GPT-2, which `make examples` downloads. Its activations have large outliers."""

import copy
import math
from pydoc_data.topics import topics

import pytest
import torch

from numgemm.torch import accelerate

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.exhaustive

GPT2, WINDOWS, WIDTH = "openai-community/gpt2", 8, 512


@torch.inference_mode()
def perplexity(model, windows):
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


@pytest.fixture(scope="module")
def original():
    """The text is some of Python's language reference, without its line breaks and indents."""
    text = " ".join(
        " ".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types")).split()
    )
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    windows = tokens[0, : WINDOWS * WIDTH].view(WINDOWS, 1, WIDTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    return model, windows, perplexity(model, windows)


@pytest.mark.parametrize(
    ("options", "most"),
    [({"weights": "int8", "activations": "int8"}, 0.03), ({"weights": "uint4", "group_size": 32}, 0.15)],
    ids=str,
)
def test_gpt2_keeps_its_perplexity(original, options, most):
    model, windows, before = original
    change = perplexity(accelerate(copy.deepcopy(model), **options), windows) / before - 1
    print(f"{options}: {change:+.1%} from {before:.3f}")
    assert change < most
