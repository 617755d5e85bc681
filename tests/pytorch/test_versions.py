"""Releases of PyTorch that lack something, and its error for a full GPU."""

import importlib
import pickle
import sys

import numpy as np
import pytest
import torch
import torch._dynamo

import numgemm as ng
from numgemm.core.tensors import out_of_memory
from tests.harness import refused


def test_calls_work_where_dynamo_cannot_be_asked_for_its_callback(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback")
    for ones in (np.ones((2, 2), np.float32), torch.ones(2, 2)) * 2:
        assert (ng.matmul(ones, ng.pack(ones)) == 2).all()


def test_the_layers_name_the_release_that_they_need(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1+cpu"))
    monkeypatch.delitem(sys.modules, "numgemm.torch", raising=False)
    with refused(ImportError, "2.9", "2.5.1+cpu"):
        importlib.import_module("numgemm.torch")


@pytest.mark.parametrize("kind", [MemoryError, torch.OutOfMemoryError])
def test_a_full_gpus_error_is_of_both_kinds(kind):
    with pytest.raises(kind, match=r"^CUDA out of memory\. no room$"):
        raise pickle.loads(pickle.dumps(out_of_memory("no room")))
