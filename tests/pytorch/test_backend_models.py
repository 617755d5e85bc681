"""Tiny models with random weights, compiled for changing sizes, against eager PyTorch."""

import pytest
import torch
from torch import nn

from numgemm.torch import accelerate
from tests.pytorch.compiling import as_traced, check, watched

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.one_isa, pytest.mark.slow]

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
DECODER = SIZES | WORDS | {"num_key_value_heads": 1, "use_cache": False}
IMAGES = {"image_size": 16, "patch_size": 4}


def text(count, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1))
    return {"input_ids": torch.randint(50, (count, length)), "attention_mask": mask.long()}


def translation(count, length):
    return text(count, length) | {"decoder_input_ids": torch.randint(50, (count, length + 3))}


def squares(count, length):
    return {"pixel_values": torch.randn(count, 3, 16, 16)}


def images(count, length):
    return {"pixel_values": torch.randn(count, 3, 8 * length, 72)}


MODELS = {
    "Bert": (SIZES | WORDS, text),
    "GPT2": ({"n_embd": 32, "n_layer": 1, "n_head": 2, "use_cache": False} | WORDS, text),
    "Llama": (DECODER, text),
    "Gemma2": (DECODER | {"head_dim": 16, "sliding_window": 4, "attn_implementation": "eager"}, text),
    "Mixtral": (DECODER | {"num_local_experts": 4}, text),
    "T5": (
        {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 1, "num_heads": 2, "use_cache": False} | WORDS,
        translation,
    ),
    "ViT": (SIZES | IMAGES, squares),
    "Swin": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
        },
        squares,
    ),
    "Whisper": (
        {
            "d_model": 32,
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "decoder_layers": 0,
            "decoder_start_token_id": 0,
        }
        | {"encoder_ffn_dim": 48, "num_mel_bins": 8, "max_source_positions": 10}
        | WORDS,
        lambda count, length: {"input_features": torch.randn(count, 8, 20)},
    ),
    "Wav2Vec2": (
        SIZES
        | {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [2, 2]}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        lambda count, length: {"input_values": torch.randn(count, 10 * length)},
    ),
    "ResNet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, images),
    "MobileNetV1": ({"depth_multiplier": 1 / 64, "output_stride": 8}, squares),
    "ConvNext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, images),
}
SWAPPED = ("Bert", "Llama", "Mixtral", "Whisper", "ResNet", "MobileNetV1")


def with_random_terms(model):
    """A new model's biases and norms do nothing, and its weights are too small to show a fault."""
    for name, x in model.state_dict(keep_vars=True).items():
        if x.is_floating_point():
            is_scale = "running_var" in name or (x.dim() == 1 and "weight" in name)
            x.data = (
                torch.rand_like(x) + 0.5 if is_scale else torch.randn_like(x) * max(x[0].numel(), 4) ** -0.5
            )
    return model.eval()


def built(name, device):
    config = getattr(transformers, f"{name}Config")(**MODELS[name][0])
    model = with_random_terms(getattr(transformers, f"{name}Model")(config)).to(device)
    return model.encoder if name == "Whisper" else model


def calls(name, device):
    sizes = (2, 5), (3, 9), (4, 7)
    found = [{key: x.to(device) for key, x in MODELS[name][1](*pair).items()} for pair in sizes]
    for key, x in found[0].items():
        torch._dynamo.maybe_mark_dynamic(x, [i for i, n in enumerate(x.shape) if n != found[1][key].shape[i]])
    return found


@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_in_numgemm(device, name):
    model = built(name, device)
    model = accelerate(model) if name in SWAPPED else model
    inputs = calls(name, device)
    draws = watched(model, **inputs[0])[1] & {"rand"}  # Some releases of Wav2Vec2 draw even in eval mode.
    check(model, *inputs, dynamic=name == "GPT2" or None, left=draws)


def test_numgemms_own_attention_with_sinks_and_experts(device):
    import numgemm.transformers  # noqa: F401

    options = {"head_dim": 16, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(**DECODER, **options, attn_implementation="numgemm")
    model = accelerate(with_random_terms(transformers.GptOssModel(config)).to(device))
    check(model, *calls("Llama", device))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_encoder_and_attention(device, norm_first, monkeypatch):
    # On CUDA, the eager fast path approximates GELU, so it is no oracle.
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", device.type == "cpu")
    layer = nn.TransformerEncoderLayer(
        32, 2, 48, 0, "gelu" if norm_first else "relu", batch_first=True, norm_first=norm_first
    )
    layer = with_random_terms(layer).to(device)

    def encode(x, padding):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=device).triu(1)
        y = layer(x, future if norm_first else None, padding)
        return as_traced(layer.self_attn(y, y, y, padding, need_weights=False)[0])

    masks = [text(*pair)["attention_mask"].to(device) == 0 for pair in ((2, 5), (3, 9))]
    check(encode, *[(torch.randn(*x.shape, 32, device=device), x) for x in masks])
