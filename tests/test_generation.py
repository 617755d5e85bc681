"""examples/generate.py, against `transformers` on the real model."""

import itertools

import pytest

QUESTION = "What is the capital of France?"


@pytest.fixture
def generate(example):
    pytest.importorskip("transformers")
    return example("generate")


@pytest.mark.exhaustive  # it downloads the model; `make examples` runs it
def test_greedy_tokens_are_those_of_transformers_and_a_gguf_file_answers_alike(generate):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from peers.gguf_files import model_file

    tokenizer = AutoTokenizer.from_pretrained(generate.MODEL)
    prompt = tokenizer.encode(generate.CHAT.format(QUESTION))
    theirs = AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :]

    def reply(checkpoint):
        return list(itertools.islice(generate.Model(checkpoint, 128).greedy(prompt), len(expected)))

    assert reply(generate.from_hub(generate.MODEL)) == expected.tolist()
    assert "Paris" in tokenizer.decode(reply(generate.from_file(model_file("135M", "Q4_0"))))
