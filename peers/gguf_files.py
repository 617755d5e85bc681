"""Writes models as GGUF files, so that llama.cpp and numgemm run the very same weights."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(tempfile.gettempdir()) / "numgemm-benchmark-models"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

QUANTISED_TYPES = "Q2_K Q3_K Q4_0 Q4_1 Q4_K IQ4_NL IQ4_XS MXFP4 Q5_0 Q5_1 Q5_K Q6_K Q8_0".split()

# Shapes that run with random weights: width, hidden width, layers, heads, groups of heads, vocabulary.
SHAPES = {"360M": (960, 2560, 32, 15, 5, 49152), "1B": (2048, 5632, 22, 32, 4, 32000)}
SHAPES["4 layers"] = (2048, 5632, 4, 32, 4, 1024)  # of the 1B, which show one type's speed
# An eighth of Qwen3-30B-A3B, in layers and in vocabulary, with random weights. It comes only in Q4_K_M.
EXPERTS, _EXPERTS_SHAPE = "Qwen3-MoE", (2048, 768, 6, 32, 4, 18992)
# Where a type's block has its float16 units, and their ratios that leave the weights about 0.
_UNITS = {
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), (0, [1])),
    **{"Q4_K": (0, [1, 7.5]), "Q5_K": (0, [1, 15.5])},
    **{"Q2_K": (80, [1, 1.5]), "Q3_K": (108, [1]), "Q6_K": (208, [1])},
}
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def model_file(size: str, kind: str) -> Path:
    """The size "135M" is SmolLM2 itself. As in llama.cpp's own files of it, the embeddings keep 8 bits."""
    import gguf

    if (path := FOLDER / f"{size}-{kind}.gguf").exists():
        return path
    if size == EXPERTS:
        config = dict(zip(_KEYS.split(), _EXPERTS_SHAPE, strict=True), rope_theta=1e6, rms_norm_eps=1e-6)
    elif size in SHAPES:
        config = dict(zip(_KEYS.split(), SHAPES[size], strict=True), rope_theta=1e4, rms_norm_eps=1e-5)
    else:
        from huggingface_hub import hf_hub_download

        config = json.loads(Path(hf_hub_download(SMOL, "config.json")).read_text())
    FOLDER.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(
        partial := path.with_suffix(".partial"), "qwen3moe" if size == EXPERTS else "llama"
    )
    _describe(writer, config)
    if size == EXPERTS:
        _add_experts(writer, config)
    else:
        _add_llama(writer, config, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


def _add_llama(writer: Any, config: dict[str, Any], size: str, kind: str) -> None:
    import gguf

    generator = np.random.default_rng(0)
    for name, x in _random_tensors(config) if size in SHAPES else _smol_tensors(config):
        quantised = gguf.GGMLQuantizationType["F32" if x.ndim == 1 else kind if "blk" in name else "Q8_0"]
        # Quantising is slow, and a model of random weights may as well repeat its rows.
        if size in SHAPES and x.ndim == 2:
            data = random_blocks(quantised.name, (64, x.shape[1]), x.shape[1] ** -0.5, generator)
        else:
            data = gguf.quantize(np.array(x), quantised)
        writer.add_tensor(f"{name}.weight", np.resize(data, (len(x), *data.shape[1:])), raw_dtype=quantised)


def random_blocks(kind: str, shape: tuple[int, ...], spread: float, generator: Any) -> np.ndarray:
    """The bytes of random weights about 0, whose standard deviation is near `spread`. K is the last axis."""
    import gguf

    length, size = gguf.GGML_QUANT_SIZES[stored := gguf.GGMLQuantizationType[kind]]
    if kind not in _UNITS:  # The gguf package can quantise to these.
        return gguf.quantize(generator.standard_normal(shape, np.float32) * spread, stored)
    blocks = np.frombuffer(bytearray(generator.bytes(math.prod(shape) // length * size)), np.uint8)
    blocks, (start, ratios) = blocks.reshape(-1, size), _UNITS[kind]
    units = blocks[:, start : start + 2 * len(ratios)].view(np.float16)
    units[:64] = ratios
    units[:] = np.float16(ratios) * (spread / gguf.dequantize(blocks[:64], stored).std())
    return blocks.reshape(*shape[:-1], -1)


def _add_experts(writer: Any, config: dict[str, Any]) -> None:
    """In llama.cpp's Q4_K_M, half of the layers have two matrices in Q6_K, and so is the output."""
    import gguf

    width, hidden, layers, heads, groups, vocabulary = (config[key] for key in _KEYS.split())
    generator, (size, experts, used) = np.random.default_rng(0), (128, 128, 8)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(used)
    writer.add_expert_feed_forward_length(hidden)

    def add(name: str, kind: str, *shape: int, spread: float = 0) -> None:
        spread = spread or shape[-1] ** -0.5
        if kind == "F32":
            data = (
                generator.standard_normal(shape, np.float32) * spread
                if shape[1:]
                else np.ones(shape, np.float32)
            )
        else:
            data = random_blocks(kind, shape, spread, generator)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])

    add(
        "token_embd", "Q4_K", vocabulary, width, spread=4
    )  # Tokens stay distinct, and so use all the experts.
    add("output", "Q6_K", vocabulary, width)
    add("output_norm", "F32", width)
    for i in range(layers):
        finer = ("Q6_K", "Q4_K")[i % 2]
        for name, *described in [
            *[(name, "F32", width) for name in ("attn_norm", "ffn_norm")],
            *[(name, "F32", size) for name in ("attn_q_norm", "attn_k_norm")],
            ("attn_q", "Q4_K", heads * size, width),
            ("attn_k", "Q4_K", groups * size, width),
            ("attn_v", finer, groups * size, width),
            ("attn_output", "Q4_K", width, heads * size),
            ("ffn_gate_inp", "F32", experts, width),
            *[(name, "Q4_K", experts, hidden, width) for name in ("ffn_gate_exps", "ffn_up_exps")],
            ("ffn_down_exps", finer, experts, width, hidden),
        ]:
            add(f"blk.{i}.{name}", *described)


def _describe(writer: Any, config: dict[str, Any]) -> None:
    width, hidden, layers, heads, groups, vocabulary = (config[key] for key in _KEYS.split())
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(groups)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("no_vocab")  # both sides are given token ids


def _smol_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    size = config["hidden_size"] // config["num_attention_heads"]
    for name, x in load_file(hf_hub_download(SMOL, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # the features that rotate together become neighbours
            x = x.reshape(-1, 2, size // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        yield names[name.removesuffix(".weight")], x.astype(np.float32)


def _random_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    width, hidden, layers, heads, groups, vocabulary = (config[key] for key in _KEYS.split())
    narrow = width // heads * groups
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_down": (width, hidden)}
    layer |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (narrow, width))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (hidden, width))
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    for name, shape in ({"token_embd": (vocabulary, width), "output_norm": (width,)} | shapes).items():
        yield name, np.broadcast_to(np.float32(1), shape)  # Of a matrix, only the shape is used.
