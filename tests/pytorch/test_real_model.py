"""GPT-2, whose activations have large outliers, and SmolLM2. `make examples` downloads them."""

import copy
import math
from pydoc_data.topics import topics

import pytest
import torch

from numgemm.torch import accelerate, report
from peers.gguf_files import SMOL

transformers = pytest.importorskip("transformers")

from numgemm.transformers import NumgemmConfig  # noqa: E402

pytestmark = pytest.mark.exhaustive

GPT2, WINDOWS, WIDTH = "openai-community/gpt2", 8, 512


@torch.inference_mode()
def perplexity(model, windows):
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


@pytest.fixture(scope="module")
def original():
    """The text is some of Python's language reference, without its line breaks and indents."""
    text = " ".join(
        " ".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types")).split()
    )
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    windows = tokens[0, : WINDOWS * WIDTH].view(WINDOWS, 1, WIDTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    return model, windows, perplexity(model, windows)


@pytest.mark.parametrize(
    ("options", "most"),
    [({"weights": "int8", "activations": "int8"}, 0.03), ({"weights": "uint4", "group_size": 32}, 0.15)],
    ids=str,
)
def test_gpt2_keeps_its_perplexity(original, options, most):
    model, windows, before = original
    change = perplexity(accelerate(copy.deepcopy(model), **options), windows) / before - 1
    print(f"{options}: {change:+.1%} from {before:.3f}")
    assert change < most


def smol(path=SMOL, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **options)


def test_smollm2_is_quantised_as_it_loads_and_answers_after_a_save(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = smol(quantization_config=NumgemmConfig("int8"), attn_implementation="numgemm")
    windows = tokenizer(topics["execmodel"], return_tensors="pt").input_ids[0, :WIDTH].view(2, 1, -1)
    assert abs(perplexity(model, windows) / perplexity(smol(), windows) - 1) < 0.02
    model.save_pretrained(tmp_path)
    loaded = smol(tmp_path, attn_implementation="numgemm")
    assert report(loaded) == report(model) and "float32" not in report(loaded)
    assert perplexity(loaded, windows) == perplexity(model, windows)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(loaded.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


def test_lora_teaches_smollm2_in_4_bits_a_sentence():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(
        "Seven green clocks argue about soup.", return_tensors="pt"
    ).input_ids
    model = smol(quantization_config=NumgemmConfig("uint4", group_size=32), attn_implementation="numgemm")
    before, model = (
        perplexity(model, [tokens]),
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])),
    )
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 3e-3)
    for _ in range(8):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = perplexity(model, [tokens])
    assert after < before / 20 and perplexity(model.merge_and_unload(), [tokens]) == pytest.approx(
        after, 1e-3
    )
