"""Whole models with swapped layers and numgemm's attention, beside eager PyTorch."""

import copy
import logging

import pytest
import torch

from tests.harness import refused, tiers
from tests.pytorch.layers import INT8, with_weights_of

transformers = pytest.importorskip("transformers")

import numgemm.transformers  # noqa: E402, F401
from numgemm.torch import accelerate, report  # noqa: E402
from numgemm.torch.backend import compile_graph  # noqa: E402
from tests.pytorch.models import MODELS, built, inputs_for, result  # noqa: E402

pytestmark = pytest.mark.one_isa


def pair(name, device, **options):
    """An accelerated model with numgemm's attention, and an eager one with its weights."""
    torch.manual_seed(0)
    eager, inputs = built(
        name, device, attn_implementation="eager", experts_implementation="eager", **options
    )
    attention = "numgemm" if eager._can_set_attn_implementation() else "eager"  # Falcon once could not.
    model = built(name, device, attn_implementation=attention, **options)[0]
    model.load_state_dict(eager.state_dict())
    return accelerate(model, **INT8), with_weights_of(model, eager), inputs


def assert_near(x, y):
    assert x.shape == y.shape and (x - y).abs().max() < 1e-4 * y.abs().max()


@pytest.mark.filterwarnings("error:.*stay as they were")
@pytest.mark.parametrize("name", tiers(one_isa=["Llama"], slow=MODELS))
def test_at_changing_sizes(device, name, monkeypatch):
    model, eager, _ = pair(name, device)
    left = [line.split()[0] for line in report(model).splitlines()[1:] if "int8" not in line]
    assert all(kind.endswith("Router") for kind in left)
    monkeypatch.delattr("numgemm.PackedMatrix.unpack" if name != "ConvNext" else "torch.conv2d")
    monkeypatch.delattr(
        "torch.nn.functional.scaled_dot_product_attention" if name != "Siglip" else "torch.conv2d"
    )
    for batch, length in ((2, 6), (1, 1), (3, 9), (1, 18)):
        inputs = inputs_for(model, batch, length)
        with torch.inference_mode():
            assert_near(result(model, inputs), result(eager, inputs))


@pytest.mark.parametrize("name", tiers(slow=["Llama", "T5", "Gemma2", "GptOss", "ResNet"]))
def test_the_gradient_reaches_the_first_parameter(device, name):
    model, eager, _ = pair(name, device, **({} if name == "ResNet" else {"tie_word_embeddings": False}))
    if name == "T5":
        eager.lm_head.weight.requires_grad_(False)
    inputs = inputs_for(model, 3, 7)
    path = next(path for path, x in model.named_parameters() if x.requires_grad)
    assert_near(
        *[
            torch.autograd.grad(result(x, inputs).sin().sum(), x.get_parameter(path))[0]
            for x in (model, eager)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["Llama", "Gemma2", "GptOss"])
def test_generate(device, name, cache):
    model, eager, _ = pair(name, device)
    options = {"max_new_tokens": 4, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    for batch in (1, 3):
        inputs = inputs_for(model, batch, 5)
        ours = model.generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
        assert_near(torch.stack(ours.logits), torch.stack(eager.generate(**inputs, **options).logits))


@pytest.mark.parametrize("name", tiers(slow=["Llama"], exhaustive=["Qwen2Moe", "Gemma2"]))
def test_a_compiled_step_of_generate(device, name, caplog):
    model, eager, _ = pair(name, device)
    options = {"max_new_tokens": 4, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    (config := transformers.CompileConfig(backend=compile_graph, mode=None))._compile_all_devices = True
    inputs = inputs_for(model, 1, 2)
    with caplog.at_level(logging.DEBUG, "numgemm.torch.backend"):
        ours = model.generate(**inputs, **options, cache_implementation="static", compile_config=config)
    assert_near(torch.stack(ours.logits), torch.stack(eager.generate(**inputs, **options).logits))
    # After the program it stores the cache's length, and on CUDA a small cache too.
    left, copy = {x for x in caplog.messages if "PyTorch" in x}, "_foreach_" * (device.type == "cuda")
    assert "attention" in caplog.text and (
        name != "Llama" or left == {f"PyTorch runs aten.{copy}copy_.default"}
    )


def test_a_compiled_copy_to_a_place_that_is_out_of_range_raises():
    place = torch.compile(lambda x, index: x.index_copy(1, index, x[:, :1] + 1), backend=compile_graph)
    assert place(x := torch.zeros(2, 3), torch.tensor([2])).tolist() == [[0, 0, 1]] * 2
    for index in (3, -1):
        with refused(IndexError, "bounds|range"):
            place(x, torch.tensor([index]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
def test_experts_that_are_not_swapped(device, name, monkeypatch):
    eager, inputs = built(name, device, experts_implementation="eager")
    (model := copy.deepcopy(eager)).set_experts_implementation("numgemm")
    for each in (model, eager):
        result(each, inputs).sum().backward()
    assert_near(*[x.model.layers[0].mlp.experts.down_proj.grad for x in (model, eager)])
    monkeypatch.delattr("numgemm.transformers.interfaces.grouped_mm_experts_forward")
    with torch.no_grad():
        assert_near(result(model, inputs), result(eager, inputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["Llama", "GptOss", "Siglip"])
def test_in_one_graph(device, name):
    model, eager, inputs = pair(name, device)
    with torch.no_grad():
        for graph in (
            torch.compile(model, fullgraph=True, backend="aot_eager"),
            torch.export.export(model, (), inputs).module(),
        ):
            assert_near(result(graph, inputs), result(eager, inputs))


def test_attention_to_chosen_blocks_is_refused():
    from transformers import AttentionInterface

    x = torch.ones(1, 1, 2, 4)
    with refused(ValueError, "blocks", "sdpa"):
        AttentionInterface()["numgemm"](torch.nn.Identity(), x, x, x, None, block_indices=x)
