"""A cubin is reused only where the same compiler would make it again. This needs no GPU."""

import numba
import pytest

from numgemm.gpu.common import binaries
from numgemm.gpu.cuda.toolchain import compiler
from tests.gpu.devices import H100
from tests.gpu.families import FAMILIES, kernels_of


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Says whether a new process would compile a kernel that an earlier one has stored."""
    (kernel,) = kernels_of(FAMILIES["sum"], H100)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def compiles():
        calls = []
        toolchain = compiler.toolchain.__wrapped__()
        binaries.stored_binary(kernel, "sm_90", toolchain, lambda: calls.append(1) or b"cubin")
        return bool(calls)

    assert compiles() and not compiles()
    return compiles


@pytest.mark.parametrize("package", ["cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink"])
def test_another_wheel(compiles, monkeypatch, tmp_path, package):
    folder = tmp_path / f"{package.replace('-', '_')}-99.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(compiler, "installed_version", binaries.installed_version.__wrapped__)
    assert compiles()


@pytest.mark.parametrize(
    ("variable", "name"),
    [
        ("CUDA_HOME", "nvvm/lib64/libnvvm.so.4"),
        ("CUDA_HOME", "nvvm/libdevice/libdevice.10.bc"),
        ("CONDA_PREFIX", "lib/libnvJitLink.so.13"),
        ("LD_LIBRARY_PATH", "libnvJitLink.so.13"),
    ],
)
def test_another_toolkit(compiles, monkeypatch, tmp_path, variable, name):
    monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    for content in ("one release", "the next release"):
        (tmp_path / name).write_text(content)
        assert compiles() and not compiles()


def test_another_setting(compiles, monkeypatch):
    monkeypatch.setattr(numba.config, "OPT", 0)
    assert compiles()
