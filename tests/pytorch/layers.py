"""Layers to test, and what they must give."""

import copy
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch import nn

from numgemm.torch import Linear
from tests import oracle, specs
from tests.backends import Torch

SAMPLES = Path(__file__).parent / "samples"
K, N = 37, 20
INT8, GROUPS = {"weights": "int8"}, {"weights": "uint4", "group_size": 16}


def host(tensor):
    return Torch("cpu").download(tensor.detach().contiguous())


def layer_on(device, bias=True, dtype=torch.float32, **options):
    return Linear.from_torch(nn.Linear(K, N, bias, device, dtype), **options)


def mlp_on(device):
    return nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.Linear(N, K)).to(device).eval()


def packed_of(layer):
    return layer._weights["weight"].pieces[0]


def stored_matrix(state, prefix=""):
    """The `b` that a state dict stands for, read by the manual's description alone."""

    if f"{prefix}weight" in state:
        return host(state[f"{prefix}weight"]).T
    form = json.loads(bytes(state[f"{prefix}weight_format"].tolist()))
    values, dtype = (
        host(state[f"{prefix}weight_values"]),
        np.dtype(getattr(ml_dtypes, form["type"], form["type"])),
    )
    if form["type"] in ("int4", "uint4", "float4_e2m1fn"):
        values = np.dstack([values % 16, values // 16]).reshape(len(values), -1)[:, : form["in_features"]]
    zero_point = state.get(f"{prefix}weight_zero_point")
    return specs.Quantized(
        values.view(dtype).T,
        host(state[f"{prefix}weight_scale"]).T,
        None if zero_point is None else host(zero_point).T,
        form["group_size"],
    )


def check_layer(layer, x):
    """Holds a layer without `activations` to the oracle, on the weights of its state dict."""
    y, terms = layer(x), {} if layer.bias is None else {"bias": host(layer.bias)}
    assert (type(y), y.dtype, y.device) == (torch.Tensor, x.dtype, x.device)
    oracle.matmul(host(x), stored_matrix(layer.state_dict()), out_dtype=host(x).dtype.name, **terms).check(
        host(y)
    )
    return y


def with_weights_of(accelerated, original):
    """A copy of the original model, whose swapped layers hold the dequantised weights."""
    twin = copy.deepcopy(original)
    for name, module in accelerated.named_modules():
        for weight in getattr(module, "_weights", ()):
            setattr(twin.get_submodule(name), weight, nn.Parameter(getattr(module, weight).clone()))
    return twin


def assert_close(x, y):
    torch.testing.assert_close(x, y, rtol=1e-4, atol=1e-5)
