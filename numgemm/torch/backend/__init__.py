"""The `numgemm` back end of `torch.compile`, which PyTorch finds by its entry point.

AOTAutograd makes a graph of ATen's operators, which writes only at its end, and itself sees to inputs and
results that alias. `partition` cuts that graph into segments, and each runs as one program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_leaves

from numgemm.torch.backend.decompositions import decompositions
from numgemm.torch.backend.inputs import STEADY
from numgemm.torch.backend.overlaps import checking_overlaps, written_inputs
from numgemm.torch.backend.segments import log, with_programs
from numgemm.torch.backend.writes import scatter_in_place
from numgemm.torch.ties import TiedParameter


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None
) -> Callable[..., Any]:
    """Every `mode` is the same here: a program is tuned already, and on CUDA it is one CUDA graph."""
    if any(map(_records_gradients, module.graph.nodes)):
        log.info("a graph runs in PyTorch, since it needs gradients: call it under torch.no_grad()")
        return module.forward
    written = written_inputs(module, example_inputs)
    if any(type(example_inputs[place]) is TiedParameter for place in written):
        log.info("a graph runs in PyTorch, since it writes a table that a packed layer follows")
        return module.forward
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        inference_compiler=_compile_inference,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    try:
        # An unused random operator would be dropped, and later ones would draw other numbers.
        with inductor_config.patch(fallback_random=True):
            return checking_overlaps(compiler(module, example_inputs), module, example_inputs, written)
    except TorchDynamoException:  # With some of these, Dynamo asks to trace again.
        raise
    except Exception as error:
        log.warning("a graph runs in PyTorch, since compiling it raised %r", error)
        return module.forward


def _compile_inference(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    inputs, context = module.graph.find_nodes(op="placeholder"), TracingContext.try_get()
    for place in context.fw_metadata.static_input_indices if context and context.fw_metadata else ():
        inputs[place].meta[STEADY] = True
    scatter_in_place(module.graph)
    return make_boxed_func(with_programs(module))


def _records_gradients(node: fx.Node) -> bool:
    values = tree_leaves(node.meta.get("example_value")) if node.op != "placeholder" else ()
    return any(isinstance(x, Tensor) and x.grad_fn is not None for x in values)
