"""The examples' models on an NVIDIA GPU, against the same random weights on the CPU."""

import itertools

import numpy as np
import pytest

from tests.gpu.devices import opened


@pytest.fixture
def cupy(request):
    opened(request, "cuda")
    return pytest.importorskip("cupy")


# Beside integer weights, a last bit can move an activation to the next of 255 steps.
@pytest.mark.parametrize(("weights", "tolerance"), [("float32", 1e-4), ("int8", 0.03), ("int4", 0.03)])
def test_logits_of_a_prompt_and_of_the_next_tokens(cupy, example, weights, tolerance):
    generate, tokens = example("generate"), list(range(100, 3800, 100))
    checkpoint = generate.at_random(weights, depth=2)
    models = [generate.Model(checkpoint, len(tokens), device) for device in ("cpu", "cuda")]
    caches = [model.new_cache() for model in models]
    assert isinstance(caches[1], cupy.ndarray)
    # The later steps are patched into one graph.
    for start, end in itertools.pairwise([0, *range(25, len(tokens) + 1)]):
        expected, found = (
            model.logits(model.move(np.array(tokens[start:end])), cache, start, end - start)
            for model, cache in zip(models, caches, strict=True)
        )
        assert np.linalg.norm(found.get() - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("mode", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.01), ("int8-weights", 1e-4), ("int8", 0.01)]
)
def test_embeddings(cupy, example, mode, tolerance):
    embed = example("embed")
    tensors, tokens = embed.random_tensors(), embed.as_bytes([*embed.CLAUSES[:3], "a short one"], 40)
    expected, found = (embed.fused(tensors, mode, device, *tokens)() for device in ("cpu", "cuda"))
    assert np.linalg.norm(found - expected, axis=1).max() <= tolerance
