"""transformers' `generate` in int8: SmolLM2 beside examples/generate.py, and experts beside float32.

Figures are for one token of a reply, and include its share of a short prompt.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness.case import Case, Contender
from benchmarks.parts.examples import example
from peers.gguf_files import SMOL

PROMPT, STEPS = [1, 4093, 198, 4898], 64
# Qwen3-MoE's architecture with random weights, at the sizes of a third of Granite 3.0 1B-A400M's layers.
EXPERTS = {
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 16384,
}


def generating(model: Any, is_compiled: bool = False) -> Callable[[], list[int]]:
    import torch
    import transformers

    options: dict[str, Any] = {"max_new_tokens": STEPS, "do_sample": False}
    model.generation_config.eos_token_id = None
    if is_compiled:
        config = transformers.CompileConfig(backend="numgemm", mode=None)
        config._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": config}
    return lambda: model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


def agreeing(name: str, job: Callable[[], list[int]], model: Any) -> Contender:
    """Each token of its reply must be about the likeliest to the float32 `model`."""

    def is_right() -> bool:
        import torch

        tokens = torch.tensor(PROMPT + job())
        with torch.no_grad():
            logits = model(tokens[None, :-1]).logits[0, len(PROMPT) - 1 :]
        lead = logits.amax(1) - logits[range(STEPS), tokens[len(PROMPT) :]]
        return bool((lead < 0.3 * logits.std(1)).all())

    return Contender(name, job, is_right, repeats=STEPS)


def ours(model: Any, is_compiled: bool) -> Contender:
    import numgemm.transformers  # noqa: F401 (It registers the attention.)
    from numgemm.torch import accelerate

    (twin := copy.deepcopy(model)).set_attn_implementation("numgemm")
    return agreeing("numgemm", generating(accelerate(twin, weights="int8"), is_compiled), model)


def smol(is_compiled: bool, peers: frozenset[str]) -> Iterator[Contender]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    yield ours(model, is_compiled)
    generate = example("generate")
    fused = generate.Model(generate.from_hub(SMOL, "int8"), len(PROMPT) + STEPS)
    yield agreeing("examples/generate.py", lambda: [*itertools.islice(fused.greedy(PROMPT), STEPS)], model)


def experts(is_compiled: bool, peers: frozenset[str]) -> Iterator[Contender]:
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**EXPERTS)).eval()
    yield ours(model, is_compiled)
    if "torch" in peers:
        yield agreeing("PyTorch float32", generating(model), model)


CASES = [
    Case(
        "transformers",
        f"{title}, {way}",
        functools.partial(job, way == "compiled"),
        target=target if way == "compiled" else None,
    )
    for title, job, target in (("SmolLM2", smol, 0.7), ("Experts", experts, 2.5))
    for way in ("eager", "compiled")
]
