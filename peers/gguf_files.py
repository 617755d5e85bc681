"""Writes Llama models as GGUF files, so that llama.cpp and numgemm run the very same weights."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(tempfile.gettempdir()) / "numgemm-benchmark-models"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Shapes that run with random weights: width, hidden width, layers, heads, groups of heads, vocabulary.
SHAPES = {"360M": (960, 2560, 32, 15, 5, 49152), "1B": (2048, 5632, 22, 32, 4, 32000)}
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def model_file(size: str, kind: str) -> Path:
    """The size "135M" is SmolLM2 itself. As in llama.cpp's own files of it, the embeddings keep 8 bits."""
    import gguf

    if (path := FOLDER / f"{size}-{kind}.gguf").exists():
        return path
    if size in SHAPES:
        config = dict(zip(_KEYS.split(), SHAPES[size], strict=True), rope_theta=1e4, rms_norm_eps=1e-5)
    else:
        from huggingface_hub import hf_hub_download

        config = json.loads(Path(hf_hub_download(SMOL, "config.json")).read_text())
    FOLDER.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    _describe(writer, config)
    for name, x in _random_tensors(config) if size in SHAPES else _smol_tensors(config):
        quantised = gguf.GGMLQuantizationType["F32" if x.ndim == 1 else kind if "blk" in name else "Q8_0"]
        # Quantising is slow, and a model of random weights may as well repeat its rows.
        data = gguf.quantize(x[:64] if size in SHAPES and x.ndim == 2 else x, quantised)
        writer.add_tensor(f"{name}.weight", np.resize(data, (len(x), *data.shape[1:])), raw_dtype=quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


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
    generator, narrow = np.random.default_rng(0), width // heads * groups
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_down": (width, hidden)}
    layer |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (narrow, width))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (hidden, width))
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    for name, shape in ({"token_embd": (vocabulary, width), "output_norm": (width,)} | shapes).items():
        x = np.ones(shape, np.float32) if len(shape) == 1 else np.empty(shape, np.float32)
        if x.ndim == 2:
            x[:64] = generator.standard_normal((64, shape[1]), np.float32) / math.sqrt(shape[1])
        yield name, x
