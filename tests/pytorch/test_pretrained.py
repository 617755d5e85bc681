"""`from_pretrained` with a `NumgemmConfig`, and the way back from `save_pretrained`."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

from tests.harness import refused, tiers
from tests.pytorch.layers import GROUPS, INT8, assert_close

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")  # for device_map

from safetensors.torch import load_file, save_file  # noqa: E402

from numgemm.torch import Linear, accelerate, report, stored  # noqa: E402
from numgemm.transformers import NumgemmConfig  # noqa: E402
from tests.pytorch.models import built, result  # noqa: E402

pytestmark = pytest.mark.one_isa

EACH_MODEL = pytest.mark.parametrize(
    "name",
    tiers(one_isa=["Llama", "Bert"], slow=["GPT2", "T5", "Falcon", "Mixtral", "GptOss", "Siglip", "ResNet"]),
)


def opened(model, path, **options):
    loaded, info = type(model).from_pretrained(
        path, device_map=model.device, output_loading_info=True, **options
    )
    assert not any(info.values())
    return loaded


def assert_same(loaded, model, inputs):
    assert repr(loaded) == repr(model) and report(loaded) == report(model)
    assert torch.equal(result(loaded, inputs), result(model, inputs))


@pytest.fixture
def without_the_module(monkeypatch):
    for table in ("AUTO_QUANTIZER_MAPPING", "AUTO_QUANTIZATION_CONFIG_MAPPING"):
        monkeypatch.delitem(getattr(transformers.quantizers.auto, table), "numgemm")


@EACH_MODEL
def test_loading_gives_what_accelerate_does_and_both_can_be_saved(device, name, tmp_path):
    model, inputs = built(name, device)
    model.save_pretrained(tmp_path / "floats")
    loaded = opened(model, tmp_path / "floats", quantization_config=NumgemmConfig(**INT8))
    assert_same(loaded, accelerate(model, **INT8), inputs)
    for each in (loaded, model):
        each.save_pretrained(tmp_path / "saved", max_shard_size=9000)
        assert_same(again := opened(model, tmp_path / "saved"), model, inputs)
    again.save_pretrained(tmp_path / "again")
    assert_same(pickle.loads(pickle.dumps(opened(model, tmp_path / "again"))), model, inputs)
    assert not hasattr(
        model.config, "quantization_config"
    ) and loaded.config.quantization_config == NumgemmConfig(**INT8)


@EACH_MODEL
@pytest.mark.parametrize("is_given", [False, True])
def test_without_the_module_a_quantised_save_raises(name, is_given, tmp_path, without_the_module):
    source, inputs = built(name, "cpu")
    accelerate(source, **INT8).save_pretrained(tmp_path, state_dict=source.state_dict() if is_given else None)
    with refused(RuntimeError, "ignore_mismatched_sizes|conversion"):
        type(source).from_pretrained(tmp_path)
    target = accelerate(built(name, "cpu")[0], **INT8)
    found = target.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(result(target, inputs), result(source, inputs)) and not found.unexpected_keys


@pytest.mark.parametrize("name", tiers(one_isa=["Llama"], slow=["Mixtral"]))
def test_float_weights_load_either_way(device, name, tmp_path, request):
    model, inputs = built(name, device)
    accelerate(model, skip=["*.o_proj"]).save_pretrained(tmp_path)
    assert_same(opened(model, tmp_path), model, inputs)
    request.getfixturevalue("without_the_module")
    assert_close(result(opened(model, tmp_path), inputs), result(model, inputs))


@pytest.mark.slow
def test_each_layer_keeps_its_own_options_and_the_output_its_tie(device, tmp_path):
    model, inputs = built("Llama", device)
    layer = model.model.layers[0]
    layer.mlp.up_proj = Linear.from_torch(layer.mlp.up_proj, **GROUPS)
    accelerate(model, weights="int8", activations="int8", skip=["*.self_attn"])
    accelerate(model, skip=["*.v_proj"]).save_pretrained(tmp_path)
    assert_same(loaded := opened(model, tmp_path), model, inputs)
    nn.init.zeros_(loaded.get_input_embeddings().weight)
    assert not loaded.lm_head.weight.any()


def test_only_one_float_weight_is_held_at_a_time(tmp_path, monkeypatch):
    model, _ = built("Llama", "cpu", num_hidden_layers=3)
    model.save_pretrained(tmp_path)
    read, held, pack = [], [], stored.from_floats

    def counting(form, rows):
        held.append(sum(storage() is not None for storage in read))
        read.append(weakref.ref(rows.untyped_storage()))
        return pack(form, rows)

    monkeypatch.setattr(stored, "from_floats", counting)
    # A conversion gives each weight memory of its own, where the file's would be mapped.
    opened(model, tmp_path, dtype=torch.float64, quantization_config=NumgemmConfig(**INT8))
    assert len(held) == 22 and max(held) <= 1


def test_another_head_is_left_to_train(device, tmp_path):
    model, inputs = built("Bert", device)
    model.save_pretrained(tmp_path / "floats")
    accelerate(model, **INT8, skip=["cls"]).save_pretrained(tmp_path / "saved")
    for path, options in (("floats", {"quantization_config": NumgemmConfig(**INT8)}), ("saved", {})):
        loaded = transformers.BertForTokenClassification.from_pretrained(
            tmp_path / path, device_map=device, **options
        )
        assert type(loaded.classifier) is nn.Linear and 0 < loaded.classifier.weight.abs().max() < 1
        base = transformers.BertModel.from_pretrained(tmp_path / path, device_map=device, **options)
        assert all(torch.equal(x(**inputs)[0], model.bert(**inputs)[0]) for x in (base, loaded.bert))


def test_a_weight_of_another_shape_or_a_damaged_one_raises(tmp_path):
    model, _ = built("Llama", "cpu")
    model.save_pretrained(tmp_path / "floats")
    accelerate(model, **INT8).save_pretrained(tmp_path)
    for path, options in (
        (tmp_path / "floats", {"quantization_config": NumgemmConfig(**INT8)}),
        (tmp_path, {}),
    ):
        with refused(RuntimeError, "ignore_mismatched_sizes|does not fit"):
            type(model).from_pretrained(path, intermediate_size=40, **options)
    state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    del state["model.layers.0.mlp.up_proj.weight_scale"]
    save_file(state, tmp_path / "model.safetensors")
    with refused(ValueError, "up_proj", "scale"):
        type(model).from_pretrained(tmp_path)


def test_bad_configs(tmp_path):
    with refused(ValueError, "activations", "integer weights"):
        NumgemmConfig(activations="int8")
    model, _ = built("Llama", "cpu")
    model.save_pretrained(tmp_path)
    with refused(ValueError, "skip", "HEAD"):
        opened(model, tmp_path, quantization_config=NumgemmConfig(skip="HEAD"))
    with refused(ValueError, "one device", "disk"):
        type(model).from_pretrained(
            tmp_path, quantization_config=NumgemmConfig(), device_map={"model": "cpu", "lm_head": "disk"}
        )
    config = NumgemmConfig(torch.int8, "int8", 32, ["lm_head"])
    assert NumgemmConfig.from_dict(config.to_dict()) == copy.deepcopy(config) != NumgemmConfig()


@pytest.mark.slow
def test_a_sentence_transformer(device, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    built("Bert", "cpu")[0].bert.save_pretrained(tmp_path)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    parts = [modules.Transformer(str(tmp_path)), modules.Pooling(32), modules.Dense(32, 8)]
    model, texts = library.SentenceTransformer(modules=parts, device=str(device)), ["a b c", "f"]
    expected = accelerate(model, **INT8).encode(texts, convert_to_tensor=True)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path / "saved"), device=str(device))
    assert report(loaded[0]) == report(model[0]) and "int8" in report(loaded)
    assert_close(loaded.encode(texts, convert_to_tensor=True), expected)


@pytest.mark.parametrize("size", [40, 60])
@pytest.mark.parametrize("name", ["Llama", "Bert"])
def test_a_tied_vocabulary_can_be_resized(device, name, size, tmp_path):
    model, inputs = built(name, device)
    inputs["input_ids"] %= 40
    expected = result(accelerate(model, **INT8), inputs)
    model.resize_token_embeddings(size)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_close((found := result(accelerate(model, **INT8), inputs))[..., :40], expected[..., :40])
    assert found.shape[-1] == size
    model.save_pretrained(tmp_path)
    assert_same(opened(model, tmp_path), model, inputs)


def test_an_output_layer_whose_table_left_the_model_is_saved_as_untied(device, tmp_path):
    model, inputs = built("Llama", device)
    table = accelerate(model, **INT8).get_input_embeddings()
    model.set_input_embeddings(copy.deepcopy(table))
    model.config.tie_word_embeddings = False
    model.save_pretrained(tmp_path)
    assert_same(opened(model, tmp_path), model, inputs)
