"""What PyTorch's tensors need on any device: kernels see only their memory, and PyTorch sees no kernel."""

from __future__ import annotations

import functools
import sys
from typing import Any

from numgemm.core.strides import Shape, extent


def _recorder() -> str | None:
    """What is recording PyTorch's operations in this thread, and would miss a kernel."""
    core = sys.modules["torch"]._C
    if core._get_tracing_state():
        return "torch.jit.trace"
    if core._len_torch_dispatch_stack() and core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY):
        return "make_fx or torch.export"
    return None


def _may_have_tangents() -> bool:
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0


def has_tangent(tensor: Any) -> bool:
    """Within a dispatch mode's operator, autograd has had its turn, and PyTorch fails if it is asked."""
    torch = sys.modules["torch"]
    return (
        _may_have_tangents()
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)
        and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def are_watched() -> bool:
    """Whether a tracer, a transform or a mode is at work, so that a plain tensor may not be what it seems."""
    core = sys.modules["torch"]._C
    return (
        bool(
            core._get_tracing_state()
            or core._len_torch_dispatch_stack()
            or core._are_functorch_transforms_active()
        )
        or _may_have_tangents()
    )


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def why_read_only(kind: type) -> str | None:
    """A view of a layer's weight is a tensor whose hook only refuses writes."""
    return getattr(kind, "_numgemm_refusal", None)


def plain_empty(shape: Shape, dtype: Any, device: Any) -> Any:
    """A transform or a mode would make a tensor with no memory."""
    torch = sys.modules["torch"]
    if not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()):
        return torch.empty(size=shape, dtype=dtype, device=device)
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        return torch.empty(size=shape, dtype=dtype, device=device)


def out_of_memory(message: str) -> MemoryError:
    """For a full NVIDIA GPU. Batch finders catch PyTorch's class, or look for its first words."""
    if "torch" not in sys.modules:
        return MemoryError(message)
    return _out_of_memory_type()(f"CUDA out of memory. {message}")


@functools.cache
def _out_of_memory_type() -> type[MemoryError]:
    class OutOfMemoryError(sys.modules["torch"].cuda.OutOfMemoryError, MemoryError):  # type: ignore[misc, name-defined]
        __qualname__ = "OutOfMemoryError"

        def __reduce__(self) -> tuple[Any, ...]:
            return out_of_memory, (str(self).removeprefix("CUDA out of memory. "),)

    return OutOfMemoryError


def _hidden_meaning(tensor: Any) -> str | None:
    """What kind of tensor it is, if its memory does not say all that it means."""
    torch = sys.modules["torch"]
    if isinstance(tensor, torch.masked.MaskedTensor):
        return "a masked tensor, whose mask would be lost: pass its to_tensor(value)"
    if torch._is_functional_tensor(tensor):
        return "a functionalised tensor: call numgemm outside torch.func.functionalize"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "wrapped by vmap, grad or another transform of torch.func: call numgemm outside it"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            f"a {type(tensor).__name__}, which gives its elements a meaning of its own: pass a plain tensor"
        )
    if tensor.is_nested or tensor.layout is not torch.strided:
        return f"a {'nested' if tensor.is_nested else str(tensor.layout)[6:]} tensor: pass a dense one"
    if tensor.is_neg() or tensor._is_zerotensor():
        return f"lazily {'negated' if tensor.is_neg() else 'zero'}: pass its clone()"
    if has_tangent(tensor):
        return (
            "a dual tensor, and numgemm records no gradients: its tangent would be lost, so pass its primal"
        )
    return None


def check_tensor(name: str, tensor: Any) -> None:
    if recording := _recorder():
        raise TypeError(f"{name} is being traced by {recording}, which cannot see numgemm's kernels")
    if meaning := _hidden_meaning(tensor):
        raise TypeError(f"{name} is {meaning}")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, and numgemm records no gradients: "
            f"pass {name}.detach(), or call under torch.no_grad()"
        )
    reach, held = extent(tensor.shape, tensor.stride(), 1)[1], tensor.untyped_storage().nbytes()
    if reach and (tensor.storage_offset() + reach) * tensor.element_size() > held:
        fate = f"shrunk to {held} bytes" if held else "freed"
        raise ValueError(f"{name}, of shape {tuple(tensor.shape)}, lacks memory: its storage was {fate}")


def note_written(value: Any) -> None:
    """If it is a tensor that autograd has saved, the backward pass must now raise, not use the new values."""
    if is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)
    elif type(value) is tuple:
        for each in value:
            note_written(each)
