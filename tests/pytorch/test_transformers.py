"""Tiny models of `transformers`, with random weights."""

import copy

import pytest
import torch
from torch import nn

from numgemm.torch import Linear, accelerate
from tests.harness import refused
from tests.pytorch.layers import INT8, SAMPLES, assert_close, with_weights_of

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
    for new, old in zip(model.modules(), original.modules(), strict=True):
        assert isinstance(new, type(old)) and isinstance(new, nn.Linear) == isinstance(old, nn.Linear)
        assert isinstance(new, Linear) == (type(old).__name__ in ("Linear", "Conv1D"))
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


@pytest.mark.parametrize("name", MODELS)
def test_only_the_output_layer_is_spared(name):
    model = accelerate(built(name, "meta")[0], weights="uint4", group_size=16, activations="int8")
    spared = [x for x in model.modules() if "weights=int8, activations=None, group_size=32" in x.extra_repr()]
    assert spared == [model.get_output_embeddings()]


def test_outliers_before_the_output_layer_do_no_harm(device):
    """GPT-2's last norm gives a few channels a hundred times the others' size."""
    original, inputs = built("GPT2", device)
    with torch.no_grad():
        original.transformer.ln_f.bias[3] = 300
        original.lm_head.weight[:, 3] = 0
        expected = original(**inputs).logits
        logits = accelerate(original, weights="int8", activations="int8")(**inputs).logits
    assert (logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_can_be_filled_through_its_state_dict(device, name):
    (original, inputs), (other, _) = built(name, device), built(name, device)
    model = accelerate(copy.deepcopy(original))
    for each in (model, original):
        for key, tensor in each.state_dict().items():
            tensor.copy_(other.state_dict()[key])
    assert_close(model(**inputs).logits, original(**inputs).logits)


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_plain_layers_refuse_a_quantised_save(name, is_given, tmp_path):
    source, inputs = built(name, "cpu")
    accelerate(source, **INT8).save_pretrained(tmp_path, state_dict=source.state_dict() if is_given else None)
    with refused(RuntimeError, "ignore_mismatched_sizes"):
        type(source).from_pretrained(tmp_path)
    target = accelerate(built(name, "cpu")[0], **INT8)
    report = target.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(target(**inputs).logits, source(**inputs).logits) and not report.unexpected_keys


@pytest.mark.parametrize("name", MODELS)
def test_a_file_without_the_tied_copies_loads_whole(device, name, tmp_path):
    source, inputs = built(name, device)
    for parameter in source.parameters():
        nn.init.normal_(parameter, std=0.1)
    source.save_pretrained(tmp_path)
    target = accelerate(built(name, device)[0])
    target.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert_close(target(**inputs).logits, source(**inputs).logits)


def test_a_model_from_the_meta_device_names_the_buffer_that_no_file_holds(device):
    source, inputs = built("Bert", device)
    with torch.device("meta"):
        target = accelerate(type(source)(source.config).eval(), **INT8)
    target.load_state_dict(accelerate(source, **INT8).state_dict(), assign=True)
    with refused(RuntimeError, "position_ids", "from_pretrained"):
        target(**inputs)


def test_the_sample_with_experts_and_a_4_bit_output_layer_loads_whole(device):
    sizes = SIZES | {"hidden_size": 16, "intermediate_size": 8, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=24, num_local_experts=3, use_cache=False, **sizes)
    model = accelerate(
        transformers.MixtralForCausalLM(config).to(device).eval(), weights="uint4", group_size=8
    )
    state, stored = (load_file(SAMPLES / f"experts-v1{x}.safetensors") for x in ("", "-logits"))
    model.load_state_dict(state)
    assert_close(model(stored["tokens"].to(device)).logits.cpu(), stored["logits"])
    assert all(torch.equal(x.cpu(), state[key]) for key, x in model.state_dict().items())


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
