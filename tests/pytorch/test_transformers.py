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

from tests.pytorch.models import SIZES, built  # noqa: E402

pytestmark = pytest.mark.one_isa

MODELS = ["Llama", "GPT2", "T5", "Bert"]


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
