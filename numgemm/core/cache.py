"""Compiled kernels, in memory and on disk, for every back end.

Numba's own cache ignores flags and other files, takes no lock and raises when nothing is writable.
Here a file is named by a digest of all that went into it, appears atomically and carries a checksum.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import importlib.resources
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import ml_dtypes
import numba
import numpy
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from numgemm.core.interrupts import run_aside

Kernel = TypeVar("Kernel")
Function = TypeVar("Function", bound=Callable[..., Any])

MEMO_SIZE = 512

# Those of Numba's that change the code which it makes from given IR, or the symbols which that needs.
_COMPILER_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML")

# Calling them all makes the next calls choose their kernels again.
forgetters: list[Callable[[], None]] = []

# Kernels that this process has compiled or read from disk.
builds = 0

_kernels: dict[Hashable, Any] = {}

# A child must not inherit the lock from a thread that was compiling, and which it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock.release,
    )

# LLVM must not be at work, for a call that was interrupted, while the process ends.
atexit.register(lambda: _locked(bool))


def _locked(work: Callable[[], Kernel]) -> Kernel:
    with global_compiler_lock:
        return work()


def exclusively(work: Callable[[], Kernel]) -> Kernel:
    """Runs `work` under Numba's compiler lock, which a fork waits for, and where no interrupt reaches it."""
    return run_aside(lambda: _locked(work))


def once(key: Hashable, build: Callable[[], Kernel]) -> Kernel:
    """The result of `build`, which runs once for each key, and exclusively."""

    def build_if_missing() -> None:
        global builds
        if key not in _kernels:
            _kernels[key] = build()
            builds += 1

    if key not in _kernels:
        exclusively(build_if_missing)
    return _kernels[key]


@functools.cache
def imported(name: str) -> ModuleType:
    """A module that is left out of `import numgemm`. A child that was forked during its import would hang."""
    return exclusively(lambda: importlib.import_module(name))


class lazy_attribute(functools.cached_property[Kernel]):
    """Without the lock of Python 3.11's `cached_property`, which a forked child could inherit as held."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


_tables: weakref.WeakSet[Any] = weakref.WeakSet()


def _clear_tables() -> None:
    for table in list(_tables):
        table.clear()


forgetters.append(_clear_tables)
# For a table of launches that does not live as long as the process.
forget_with_kernels = _tables.add


def memoized(function: Function) -> Function:
    """For results that depend on sizes, of which a process may see any number."""
    remembering = functools.lru_cache(maxsize=MEMO_SIZE)(function)
    forgetters.append(remembering.cache_clear)
    return cast(Function, remembering)


def digest(key: Hashable) -> str:
    """A name for a key, the package's sources and the toolchain. The key's `repr` must be stable."""
    return hashlib.sha256(repr((key, _SOURCES, _toolchain())).encode()).hexdigest()[:32]


@functools.cache
def _toolchain() -> tuple[object, ...]:
    """Kernels read the fields of Python's and NumPy's objects, whose places differ between builds."""
    python = sys.version, sys.implementation.cache_tag, object.__basicsize__
    libraries = [module.__version__ for module in (numba, llvmlite, numpy, ml_dtypes)]
    settings = [repr(vars(numba.config).get(name)) for name in _COMPILER_SETTINGS]
    return python, libraries, binding.llvm_version_info, settings


def stored(name: str, compile_: Callable[[], bytes]) -> bytes:
    """The bytes kept on disk under `name`, compiled anew if they are missing or damaged."""
    if _SOURCES is None:
        return compile_()
    if (code := read(name)) is not None:
        return code
    code = compile_()
    if _are_of_one_release(tuple([name for name in list(sys.modules) if name.startswith("numgemm")])):
        with contextlib.suppress(OSError):  # with nowhere to write, the next process compiles again
            write(name, code)
    return code


@functools.lru_cache(maxsize=1)
def _are_of_one_release(imported: tuple[str, ...]) -> bool:
    """After an upgrade, a late import brings code of another. So each new import needs a new look."""
    return _digest_sources() == _SOURCES


def read(name: str) -> bytes | None:
    """What `write` left, unless it is missing or damaged."""
    with contextlib.suppress(OSError):
        content = (_folder() / name).read_bytes()
        if content[:32] == _checksum(name, content[32:]):
            return content[32:]
    return None


def write(name: str, content: bytes) -> Path:
    path = _folder() / name
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        Path(staging, name).write_bytes(_checksum(name, content) + content)
        return Path(staging, name).replace(path)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _folder() -> Path:
    root = (
        vars(numba.config)["CACHE_DIR"] or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    )
    # With no home, `~` stays as it is and would name a folder in the working directory.
    return Path(os.devnull if root.startswith("~") else root, "numgemm")


def _modules(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield entry.name.encode() + entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _modules(entry)


def _digest_sources() -> str | None:
    """From a folder or a zip file. None for a frozen program, whose release cannot be told from another."""
    with contextlib.suppress(OSError, ValueError):
        if content := b"".join(_modules(importlib.resources.files("numgemm"))):
            return hashlib.sha256(content).hexdigest()
    return None


_SOURCES = _digest_sources()
