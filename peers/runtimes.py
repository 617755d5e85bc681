"""ONNX Runtime and OpenVINO on one exported model, in float32 or with the 8 bits that each recommends."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from peers.gguf_files import FOLDER

Inputs = Sequence[np.ndarray]


def exported(name: str, model: Any, inputs: Sequence[Any]) -> Path:
    """The file has these very sizes, which is the peers' best case."""
    import torch

    if not (path := FOLDER / f"{name}.onnx").exists():
        FOLDER.mkdir(exist_ok=True)
        with torch.no_grad():
            torch.onnx.export(model, tuple(inputs), path, external_data=False, verbose=False)
    return path


def onnx_runtime(
    path: Path, inputs: Inputs, threads: int, weight_bits: int | None
) -> Callable[[], np.ndarray]:
    """With `weight_bits` it quantises activations at each call. Without VNNI, its sums need 7."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    if weight_bits:
        source, path = path, path.with_suffix(f".int{weight_bits}.onnx")
        if not path.exists():
            quantize_dynamic(
                source, path, ["MatMul", "Gemm"], per_channel=True, reduce_range=weight_bits == 7
            )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    named = {x.name: value for x, value in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, named)[0]


def openvino(
    path: Path, inputs: Inputs, threads: int, calibration: Sequence[Inputs] | None
) -> Callable[[], np.ndarray]:
    """With inputs for `calibration`, NNCF quantises the model by its settings for transformers."""
    import openvino as ov

    core = ov.Core()
    if calibration is not None:
        source, path = path, path.with_suffix(".int8.xml")
        if not path.exists():
            import nncf

            data = nncf.Dataset([*map(tuple, calibration)])
            model = nncf.quantize(core.read_model(source), data, model_type=nncf.ModelType.TRANSFORMER)
            ov.save_model(model, path, compress_to_fp16=False)
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
