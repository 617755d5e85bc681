"""A model's weights as the `b`s of `numgemm.matmul`: from Hugging Face, from a GGUF file, or random."""

import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numgemm as ng
from parts.architectures import (
    Architecture,
    UnknownModel,
    from_config,
    from_fields,
    require_tensors,
    rotation_speeds,
)


class Checkpoint(NamedTuple):
    architecture: Architecture
    weights: dict[str, Any]  # by their names in a GGUF file, less ".weight". `joined` takes the matrices
    vocabulary: list[str] | None = None  # if the file has its own


def converted(name: str, x: np.ndarray, dtype: str) -> Any:
    """An integer type is quantised in groups of 32. The embeddings, which suffer most, keep 8 bits."""
    if x.ndim == 1 or dtype == "float32" or name.endswith("ffn_gate_inp"):  # which chooses the experts
        return x
    return ng.quantize(x, dtype if name.startswith("blk") else "int8", per="column", group_size=32)


def at_random(dtype: str = "float32", depth: int = 30) -> Checkpoint:
    """With the shapes of SmolLM2-135M."""
    width, shared, hidden, generator = 576, 192, 1536, np.random.default_rng(0)
    layer = {"attn_q": (width, width), "attn_k": (width, shared), "attn_v": (width, shared)}
    layer |= {"attn_output": (width, width), "attn_norm": (width,), "ffn_norm": (width,)}
    layer |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    shapes = {f"blk.{index}.{name}": shape for index in range(depth) for name, shape in layer.items()}
    weights = {}
    for name, shape in (shapes | {"token_embd": (width, 49_152), "output_norm": (width,)}).items():
        x = generator.standard_normal(shape, np.float32) / shape[0] ** 0.5
        weights[name] = converted(name, x + 1 if name.endswith("norm") else x, dtype)
    return Checkpoint(Architecture(depth, 9, 3, 1e-5, rotation_speeds(100_000, 64)), weights)


def fetch(model: str, name: str) -> str:
    """One of a model's files, from a folder or else from Hugging Face."""
    if Path(model).is_dir():
        return str(Path(model, name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def from_hub(model: str, dtype: str = "float32") -> Checkpoint:
    import gguf
    from safetensors.numpy import load_file

    config = json.loads(Path(fetch(model, "config.json")).read_text())
    found = from_config(config)
    family = gguf.MODEL_ARCH.QWEN3MOE if found.experts else gguf.MODEL_ARCH.LLAMA
    names, weights, stacks = gguf.get_tensor_name_map(family, found.depth), {}, {}
    for name, tensor in load_file(fetch(model, "model.safetensors")).items():
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\.\w+)\.weight", name):
            stacks.setdefault(names[expert[1] + expert[3]], {})[int(expert[2])] = tensor.T
        elif not name.endswith("rotary_emb.inv_freq"):  # which transformers computes afresh too
            name = names.get_name(name.removesuffix(".weight")) or name
            weights[name] = converted(name, tensor.astype(np.float32).T, dtype)
    for name, experts in stacks.items():
        weights[name] = converted(name, np.float32([experts[i] for i in range(len(experts))]), dtype)
    require_tensors(set(weights), found)
    if "output" not in weights and not config.get("tie_word_embeddings"):
        raise UnknownModel("a missing tensor", "lm_head")
    return Checkpoint(found, weights)


def from_file(path: Path) -> Checkpoint:
    import gguf

    reader = gguf.GGUFReader(path)
    found, weights = from_fields(reader.fields), {}
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    require_tensors(set(tensors), found)
    for name, x in tensors.items():
        # For Llama, llama.cpp rotates neighbouring features together, and Hugging Face the halves of a head.
        heads = name.endswith("attn_q") * found.heads + name.endswith("attn_k") * found.groups
        if heads and not found.experts:
            x = x._replace(data=x.data[np.arange(len(x.data)).reshape(heads, -1, 2).swapaxes(1, 2).ravel()])
        weights[name] = x if len(x.shape) > 1 else np.array(gguf.dequantize(x.data, x.tensor_type))
    found = found._replace(speeds=found.speeds / weights.pop("rope_freqs", 1))
    vocabulary = reader.fields.get("tokenizer.ggml.tokens")
    return Checkpoint(found, weights, vocabulary and vocabulary.contents())


def joined(matrices: list[Any]) -> list[Any]:
    """The `b`s that have all their columns. Only neighbours in one format can share a `b`."""
    runs = itertools.groupby(matrices, lambda x: getattr(x, "tensor_type", None))
    return [side_by_side([*run]) for _, run in runs]


def side_by_side(matrices: list[Any]) -> Any:
    first = matrices[0]
    if hasattr(
        first, "tensor_type"
    ):  # A file's tensors are joined as they are stored, which keeps them compact.
        data = np.concatenate([x.data for x in matrices], axis=-2) if matrices[1:] else first.data
        shape = np.array([first.shape[0], data.shape[-2], *first.shape[2:]], np.int64)
        return ng.from_gguf(first._replace(shape=shape, data=data))
    if not matrices[1:] or first is None:
        return first
    if not isinstance(first, ng.Quantized):
        return np.concatenate(matrices, axis=-1)
    parts = (side_by_side([getattr(x, part) for x in matrices]) for part in ("values", "scale", "zero_point"))
    return ng.Quantized(*parts, first.group_size)
