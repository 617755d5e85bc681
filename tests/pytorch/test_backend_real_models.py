"""BERT and ResNet-50, which `make examples` downloads, under the back end and in eager PyTorch."""

import copy

import pytest
import torch

from numgemm.torch import accelerate
from tests.pytorch.compiling import assert_alike, compiled, watched

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.exhaustive

BERT, RESNET = "google-bert/bert-base-uncased", "microsoft/resnet-50"
RIDDLES = [
    "The capital of France is [MASK].",
    "She poured herself a cup of [MASK] with milk and sugar, and sat down to read.",
    "The cat [MASK] on the mat.",
]


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("options", [None, {}, {"weights": "int8", "activations": "int8"}], ids=str)
def test_bert_fills_in_the_same_words(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    model = transformers.AutoModelForMaskedLM.from_pretrained(BERT)
    fast = compiled(model if options is None else accelerate(copy.deepcopy(model), **options))
    for sentences in (RIDDLES, RIDDLES[::2], RIDDLES * 2):
        inputs = tokenizer(sentences, padding=True, return_tensors="pt")
        expected, found = (each(**inputs).logits for each in (model, fast))
        if not options:
            assert_alike(found, expected, 1e-4)
        gaps = inputs.input_ids == tokenizer.mask_token_id
        assert (found[gaps].topk(2).indices == expected[gaps].argmax(-1, keepdim=True)).any(-1).all()
        assert tokenizer.decode(found[gaps][0].argmax()) == "paris"
    assert watched(fast, **inputs)[1] == set()


@pytest.mark.parametrize("is_swapped", [False, True])
def test_resnet_gives_the_same_scores(is_swapped):
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    fast = compiled(accelerate(copy.deepcopy(model)) if is_swapped else model)
    for count in (2, 3, 4):
        images = torch.nn.functional.interpolate(torch.randn(count, 3, 28, 28), 224, mode="bilinear")
        assert_alike(fast(images).logits, model(images).logits, 1e-4)
    assert watched(fast, images)[1] == set()
