"""LoRA on swapped layers, beside the same adapters on the original layers."""

import copy

import pytest
import torch
from torch import nn

from numgemm.torch import Linear, accelerate, report
from tests.harness import refused
from tests.pytorch.layers import INT8, assert_close, with_weights_of

peft = pytest.importorskip("peft")

import numgemm.transformers  # noqa: E402
from tests.pytorch.models import built, result  # noqa: E402

pytestmark = [pytest.mark.one_isa, pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")]

TARGETS = {
    "Llama": ["q_proj", "down_proj"],
    "GPT2": ["c_attn", "c_proj"],
    "Mixtral": ["v_proj"],
    "Siglip": ["patch_embedding", "attention", "fc1"],
}


def adapted(model, name, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=TARGETS[name], init_lora_weights=False, **options)
    )


def gradients(model, inputs):
    result(model, inputs).sin().mean().backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", TARGETS)
def test_training_and_merging(device, name, is_first):
    original, inputs = built(name, device)
    if is_first:
        model = accelerate(copy.deepcopy(original), **INT8)
        twin = adapted(with_weights_of(model, original), name)
        model = adapted(model, name)
    else:
        model = accelerate(copy.deepcopy(original := adapted(original, name)), **INT8)
        twin = with_weights_of(model, original)
        for path, x in twin.named_parameters():
            x.requires_grad_("lora_" in path)
        assert "peft" in report(model)
    assert "int8" in report(model)
    assert_close(ours := gradients(model, inputs), gradients(twin, inputs))
    assert ours and all(x.any() for x in ours.values())
    expected = result(twin, inputs)
    assert_close(result(model.merge_and_unload(), inputs), expected)


@pytest.mark.parametrize("options", [{"safe_merge": True}, {}], ids=str)
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_merged_layer_is_float_and_can_be_saved_or_quantised(device, use_dora, options, tmp_path):
    original, inputs = built("Llama", device)
    original.save_pretrained(tmp_path)
    config = numgemm.transformers.NumgemmConfig(**INT8)
    model = type(original).from_pretrained(tmp_path, quantization_config=config, device_map=device)
    before, model = result(model, inputs), adapted(model, "Llama", use_dora=use_dora)
    expected = result(model, inputs)
    model.merge_adapter()
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_close(result(model, inputs), before)
    merged = model.merge_and_unload(**options)
    attention = merged.model.layers[0].self_attn
    assert "float32" in repr(attention.q_proj) and "int8" in repr(attention.k_proj)
    with refused(RuntimeError, "in place"):
        attention.q_proj.weight.data.add_(1)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(
        result(type(merged).from_pretrained(tmp_path / "merged", device_map=device), inputs), expected
    )
    assert "float32" not in report(accelerate(merged, **INT8))


def test_a_module_to_save_trains(device):
    model, inputs = built("Llama", device, tie_word_embeddings=False)
    model = adapted(accelerate(model, **INT8), "Llama", modules_to_save=["lm_head"])
    head = accelerate(model, **INT8).base_model.model.lm_head
    assert type(head.original_module) is Linear and type(head.modules_to_save.default) is nn.Linear
    assert gradients(model, inputs)["base_model.model.lm_head.modules_to_save.default.weight"].any()


@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_that_reads_the_weight_while_it_writes_is_merged(device, safe_merge):
    model, inputs = built("Llama", device)
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    model = peft.get_peft_model(accelerate(model, **INT8), config)
    expected = result(model, inputs)
    assert_close(result(model.merge_and_unload(safe_merge=safe_merge), inputs), expected)
