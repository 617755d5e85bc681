"""A Llama model's weights as the `b`s of `numgemm.matmul`: from Hugging Face, from a GGUF file, or random."""

import json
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
    weights: dict[str, Any]  # by their names in a GGUF file, less ".weight"
    vocabulary: list[str] | None = None  # if the file has its own


def converted(name: str, x: np.ndarray, dtype: str) -> Any:
    """An integer type is quantised in groups of 32. The embeddings, which suffer most, keep 8 bits."""
    if x.ndim == 1 or dtype == "float32":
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
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, found.depth), {}
    for name, tensor in load_file(fetch(model, "model.safetensors")).items():
        if not name.endswith("rotary_emb.inv_freq"):  # which transformers computes afresh too
            name = names.get_name(name.removesuffix(".weight")) or name
            weights[name] = converted(name, tensor.astype(np.float32).T, dtype)
    require_tensors(set(weights), found.depth)
    if "output" not in weights and not config.get("tie_word_embeddings"):
        raise UnknownModel("a missing tensor", "lm_head")
    return Checkpoint(found, weights)


def from_file(path: Path) -> Checkpoint:
    import gguf

    reader = gguf.GGUFReader(path)
    found, weights = from_fields(reader.fields), {}
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    require_tensors(set(tensors), found.depth)
    for name, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2
        x = ng.from_gguf(tensor) if is_matrix else np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
        # llama.cpp rotates neighbouring features together, and Hugging Face the two halves of a head.
        if heads := name.endswith("attn_q") * found.heads + name.endswith("attn_k") * found.groups:
            x = side_by_side([x], np.arange(x.shape[1]).reshape(heads, -1, 2).swapaxes(1, 2).ravel())
        weights[name] = x
    found = found._replace(speeds=found.speeds / weights.pop("rope_freqs", 1))
    vocabulary = reader.fields.get("tokenizer.ggml.tokens")
    return Checkpoint(found, weights, vocabulary and vocabulary.contents())


def side_by_side(matrices: list[Any], columns: Any = slice(None)) -> Any:
    """One matrix, with these of all their columns. Where their formats differ, it gets 8 bits."""
    first = matrices[0]
    if not isinstance(first, ng.Quantized):
        return np.hstack(matrices)[:, columns]
    if len({(x.dtype, x.group_size, x.offset is None) for x in matrices}) > 1:
        floats = side_by_side([x.dequantize() for x in matrices], columns)
        return ng.quantize(floats, "int8", per="column", group_size=32)

    def join(part: str) -> Any:
        parts = [getattr(x, part) for x in matrices]
        return None if parts[0] is None else side_by_side(parts, columns)

    return ng.Quantized(join("values"), join("scale"), join("zero_point"), first.group_size, join("offset"))
