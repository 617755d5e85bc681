"""Reads a model's description, and refuses by name whatever generate.py would not compute as it is meant."""

import math
from typing import Any, NamedTuple

import numpy as np

# Keys of a config.json that change no result here, or that the tensors' shapes repeat.
HARMLESS_KEYS = """
    architectures attention_dropout dtype hidden_size initializer_range intermediate_size is_llama_config
    max_position_embeddings output_attentions output_hidden_states pretraining_tp return_dict torch_dtype
    transformers_version transformers.js_config use_cache vocab_size
    max_window_layers moe_intermediate_size num_experts num_local_experts
    output_router_logits router_aux_loss_coef
""".split()
HARMLESS_FIELDS = """
    context_length feed_forward_length vocab_size rope.scaling.finetuned rope.scaling.original_context_length
    expert_count expert_feed_forward_length
""".split()

LAYER_TENSORS = "attn_norm attn_q attn_k attn_v attn_output ffn_norm".split()
LLAMA_TENSORS = "ffn_gate ffn_up ffn_down".split()
QWEN_TENSORS = "attn_q_norm attn_k_norm ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps".split()


class UnknownModel(ValueError):
    def __init__(self, name: str, value: Any) -> None:
        super().__init__(
            f"this example runs plain Llama, Mistral and Qwen3-MoE, and not a model with {name} = {value!r}"
        )


class Architecture(NamedTuple):
    depth: int
    heads: int
    groups: int  # of heads, which share their keys and values
    epsilon: float
    speeds: np.ndarray  # the angle by which each pair of a head's features turns from token to token
    window: int | None = None  # how many tokens each one sees
    experts: int = 0  # how many each token uses. Only Qwen3-MoE has any


def rotation_speeds(base: float, head_size: int) -> np.ndarray:
    return base ** (-np.arange(0, head_size, 2) / head_size)


def require_understood(left_over: dict[str, Any], assumed: dict[str, Any]) -> None:
    """Each option that has not been read must be absent, or have the value that the example assumes."""
    for name, value in left_over.items():
        if value is not None and value != assumed.get(name):
            raise UnknownModel(name, value)


def from_config(config: dict[str, Any]) -> Architecture:
    """From a config.json that transformers 4 or 5 saved. The defaults are theirs."""
    if (kind := config.get("model_type")) not in ("llama", "mistral", "qwen3_moe"):
        raise UnknownModel("model_type", kind)
    rest = {
        key: value
        for key, value in config.items()
        if key not in HARMLESS_KEYS and not key.startswith("_") and not key.endswith("_token_id")
    }
    take, is_mistral = rest.pop, rest.pop("model_type") == "mistral"
    depth, heads = take("num_hidden_layers"), take("num_attention_heads")
    groups = take("num_key_value_heads", {"mistral": 8, "qwen3_moe": 4}.get(kind)) or heads
    size = take("head_dim", None) or config["hidden_size"] // heads
    rope = {"rope_theta": take("rope_theta", 10_000)}
    rope |= (take("rope_parameters", None) or {}) | (take("rope_scaling", None) or {})
    window = take("sliding_window", 4096) if is_mistral else None
    found = Architecture(depth, heads, groups, take("rms_norm_eps", 1e-6), scaled_speeds(rope, size), window)
    take("tie_word_embeddings", None)  # `from_hub` reads it
    assumed = {"hidden_act": "silu", "partial_rotary_factor": 1}
    assumed |= dict.fromkeys(("attention_bias", "mlp_bias", "rope_interleaved"), False)
    if kind == "qwen3_moe":
        found, rest = found._replace(experts=take("num_experts_per_tok", 8)), {"norm_topk_prob": False} | rest
        assumed |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        assumed |= {"use_sliding_window": False}
    require_understood(rest, assumed)
    return found


def scaled_speeds(rope: dict[str, Any], head_size: int) -> np.ndarray:
    take = rope.pop
    speeds, kind = rotation_speeds(take("rope_theta"), head_size), take("rope_type", take("type", "default"))
    if kind == "linear":
        speeds /= take("factor")
    elif (
        kind == "llama3"
    ):  # pairs that turn seldom within the first context are slowed, and quick ones are not
        turns = speeds * take("original_max_position_embeddings") / (2 * math.pi)
        speeds *= np.interp(
            turns, [take("low_freq_factor"), take("high_freq_factor")], [1 / take("factor"), 1]
        )
    elif kind != "default":
        raise UnknownModel("rope_scaling's rope_type", kind)
    require_understood(rope, {"partial_rotary_factor": 1})
    return speeds


def from_fields(fields: dict[str, Any]) -> Architecture:
    """From the fields of a `gguf.GGUFReader`. The defaults are llama.cpp's."""
    if (kind := fields["general.architecture"].contents()) not in ("llama", "qwen3moe"):
        raise UnknownModel("general.architecture", kind)
    rest = {key.partition(".")[2]: x.contents() for key, x in fields.items() if key.startswith(f"{kind}.")}
    rest = {key: value for key, value in rest.items() if key not in HARMLESS_FIELDS}
    take = rest.pop
    depth, heads = take("block_count"), take("attention.head_count")
    size = take("attention.key_length", take("embedding_length") // heads)
    speeds = rotation_speeds(take("rope.freq_base", 10_000), size)
    scaling, factor = take("rope.scaling.type", "linear"), take("rope.scaling.factor", 0) or 1
    if scaling not in ("none", "linear"):
        raise UnknownModel("rope.scaling.type", scaling)
    found = Architecture(
        depth,
        heads,
        take("attention.head_count_kv", heads),
        take("attention.layer_norm_rms_epsilon"),
        speeds / factor if scaling == "linear" else speeds,
        take("attention.sliding_window", 0) or None,
        take("expert_used_count") if kind == "qwen3moe" else 0,
    )
    sizes = {"attention.value_length": size, "rope.dimension_count": size}
    require_understood(rest, sizes | {"attention.causal": True, "expert_used_count": 0})
    return found


def require_tensors(names: set[str], found: Architecture) -> None:
    """A tensor that went unused, such as a bias, would change the model without a word."""
    layer = LAYER_TENSORS + (QWEN_TENSORS if found.experts else LLAMA_TENSORS)
    needed = {f"blk.{index}.{name}" for index in range(found.depth) for name in layer}
    needed |= {"token_embd", "output_norm"}
    if unknown := names - needed - {"output", "rope_freqs"}:
        raise UnknownModel("a tensor", min(unknown))
    if missing := needed - names:
        raise UnknownModel("a missing tensor", min(missing))
