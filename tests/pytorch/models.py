"""Tiny models of `transformers`, with random weights, and inputs for them."""

import torch
import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 1}
_DECODER = SIZES | _TOKENS | {"num_key_value_heads": 1, "initializer_range": 0.2}
_WINDOWS = _DECODER | {"num_hidden_layers": 2, "sliding_window": 3, "head_dim": 16}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_HALVES = {
    f"{half}_{name}": x
    for half in ("encoder", "decoder")
    for name, x in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
_IMAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
MODELS = {
    "Llama": ("ForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "GPT2": ("LMHeadModel", _TOKENS | {"n_embd": 32, "n_layer": 1, "n_head": 2}),
    "T5": (
        "ForConditionalGeneration",
        _TOKENS | {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2},
    ),
    "Bert": ("ForMaskedLM", SIZES | _TOKENS),
    "Falcon": (
        "ForCausalLM",
        _TOKENS | {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "Bloom": (
        "ForCausalLM",
        _TOKENS | {"hidden_size": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2},
    ),
    "Gemma2": ("ForCausalLM", _WINDOWS | {"attn_logit_softcapping": 0.5}),
    "Mixtral": ("ForCausalLM", _DECODER | _EXPERTS),
    "GptOss": ("ForCausalLM", _WINDOWS | _EXPERTS),
    "Qwen2Moe": (
        "ForCausalLM",
        _DECODER
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 16,
        },
    ),
    "Whisper": (
        "ForConditionalGeneration",
        _TOKENS
        | _HALVES
        | {"d_model": 32, "num_mel_bins": 5, "max_source_positions": 6, "decoder_start_token_id": 0},
    ),
    "ViT": ("ForImageClassification", SIZES | {"image_size": 12, "patch_size": 4}),
    "Siglip": ("VisionModel", SIZES | {"image_size": 12, "patch_size": 4}),
    "ResNet": ("ForImageClassification", _IMAGES | {"embedding_size": 8}),
    "ConvNext": ("ForImageClassification", _IMAGES | {"num_stages": 2, "layer_scale_init_value": 1.0}),
}


def inputs_for(model, batch=2, length=6):
    """In a batch, the first sequence is padded at its start."""
    device, name = model.device, model.main_input_name
    if name == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        return {name: torch.randn(batch, 3, *[side if side < 100 else 10 + length] * 2, device=device)}
    tokens = torch.randint(2, 50, (batch, length), device=device)
    found = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    if name == "input_features":
        return found | {name: torch.randn(batch, 5, 12, device=device)}
    if batch > 2:
        found["attention_mask"] = (torch.arange(batch * length, device=device) > 1).view(batch, length).long()
    return found | {name: tokens}


def built(name, device, **options):
    head, sizes = MODELS[name]
    kind = getattr(transformers, name + head)
    model = kind(kind.config_class(**sizes | options)).to(device).eval()
    return model, inputs_for(model)


def result(model, inputs):
    """Without the places that are padding."""
    found = model(**inputs)
    y = found.logits if "logits" in found else found.pooler_output
    return y[inputs["attention_mask"].bool()] if "attention_mask" in inputs else y
