import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture
def device(backend, monkeypatch):
    """Where the models of a test go. PyTorch's generator is seeded, and its compiler starts afresh."""
    import torch

    if backend.device not in ("cpu", "cuda"):
        pytest.skip("numgemm.torch runs on the CPU and on CUDA")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Eager PyTorch is the oracle.
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.empty(0, device=backend.device).device


@pytest.fixture(autouse=True)
def lazy_kernels(monkeypatch):
    """Tests compile only what they run. One that is about preparing calls `monkeypatch.undo()`."""
    monkeypatch.setattr("numgemm.torch.preparing.prepare", lambda model: None)
