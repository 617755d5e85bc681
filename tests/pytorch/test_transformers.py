"""Tiny models of `transformers`, with random weights."""

import copy

import pytest
import torch
from torch import nn

from numgemm.torch import Linear, accelerate
from tests.pytorch.layers import INT8, assert_close, with_weights_of

transformers = pytest.importorskip("transformers")
load_file = pytest.importorskip("safetensors.torch").load_file

pytestmark = pytest.mark.one_isa

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "Llama": ("ForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "GPT2": ("LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}),
    "T5": (
        "ForConditionalGeneration",
        {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2},
    ),
    "Bert": ("ForMaskedLM", SIZES),
}


def built(name, device):
    head, sizes = MODELS[name]
    config = getattr(transformers, f"{name}Config")(vocab_size=50, use_cache=False, **sizes)
    tokens = torch.randint(50, (2, 6), device=device)
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if name == "T5" else {})
    return getattr(transformers, name + head)(config).to(device).eval(), inputs


@pytest.mark.parametrize("name", MODELS)
def test_models(device, name, monkeypatch):
    original, inputs = built(name, device)
    assert_close(accelerate(copy.deepcopy(original))(**inputs).logits, original(**inputs).logits)
    model = accelerate(copy.deepcopy(original), **INT8)
    assert not any(type(x).__name__ == "Conv1D" or isinstance(x, nn.Linear) for x in model.modules())
    expected = with_weights_of(model, original)(**inputs).logits
    model.tie_weights(recompute_mapping=False)
    assert type(model.get_output_embeddings()) is Linear
    assert torch.equal(model.get_input_embeddings().weight, original.get_input_embeddings().weight)
    monkeypatch.delattr("numgemm.PackedMatrix.unpack")
    with torch.inference_mode():
        assert_close(model(**inputs).logits, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, INT8], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_save_pretrained(device, name, options, tmp_path):
    (source, inputs), (target, _) = built(name, device), built(name, device)
    accelerate(source, **options).save_pretrained(tmp_path)
    accelerate(target, **options).load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(target(**inputs).logits, source(**inputs).logits)


def test_generate(device):
    original, inputs = built("Llama", device)
    model = accelerate(copy.deepcopy(original), **INT8)
    twin = with_weights_of(model, original)
    assert torch.equal(*(x.generate(**inputs, max_new_tokens=4, use_cache=True) for x in (model, twin)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_models_compile_and_export(device, name):
    model, inputs = built(name, device)
    expected = accelerate(model, **INT8)(**inputs).logits
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs).logits, expected)
    assert_close(torch.export.export(model, (), inputs).module()(**inputs).logits, expected)
