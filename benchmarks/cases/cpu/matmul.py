"""Plain products on the CPU: large squares, every type, the shapes of real models and tiny stacks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numgemm as ng
from benchmarks.harness.case import Case, Contender
from benchmarks.parts.data import product_check, random
from benchmarks.parts.products import Product, against_peers, numpy_peer, ours

SERIES = {"float32": "float32", "bfloat16": "bfloat16", "uint8": "8-bit", "float64": "float64"}

# From the model lists of oneDNN's benchdnn.
MODEL_SHAPES = {
    "BERT-large feed-forward": Product(384, 1024, 4096),
    "BERT-large attention scores": Product(384, 64, 384, batch=(16,), transposed=True),
    "Transformer attention": Product(40, 64, 40, batch=(2048,)),
    "GPT-J prefill": Product(128, 4096, 16384, transposed=True),
    "GPT-J decode, 4 beams": Product(4, 4096, 4096),
    "GPT-J decode, one token": Product(1, 4096, 4096, transposed=True),
    "GPT-J decode attention": Product(1, 256, 2017, batch=(64,), transposed=True),
    "Llama 3 8B MLP down": Product(30, 14336, 4096),
    "DLRM first layer": Product(2048, 13, 512),
    "DLRM output": Product(2048, 256, 1),
    "ResNet-50 conv1": Product(12544, 147, 64),
    "ResNet-50 res5": Product(49, 4608, 512),
}
# Further layers of the same models.
OTHER_MODEL_SHAPES = {
    "BERT-large projection": Product(384, 1024, 1024, transposed=True),
    "BERT-large attention values": Product(384, 384, 64, batch=(16,)),
    "Transformer decoder step": Product(128, 1024, 1024),
    "GPT-J decode MLP, 4 beams": Product(4, 4096, 16384, transposed=True),
    "GPT-J decode attention values": Product(1, 2017, 256, batch=(64,)),
    "Llama 3 8B keys": Product(30, 4096, 1024, transposed=True),
    "Llama 3 8B keys, one token": Product(1, 4096, 1024),
    "DLRM top layer": Product(2048, 479, 1024),
    "DLRM interaction": Product(27, 128, 27, batch=(2048,), transposed=True),
    "ResNet-50 res2": Product(3136, 64, 256),
    "ResNet-50 res4": Product(196, 2304, 256),
    "ResNet-50 classifier": Product(16, 2048, 1000, transposed=True),
}
MORE_MODEL_SHAPES = {
    "Llama 2 7B gate, 77 tokens": Product(77, 4096, 11008, transposed=True),
    "Qwen2 7B projection, 8 sequences": Product(8, 3584, 3584),
    "Gemma 2B MLP down, one token": Product(1, 16384, 2048),
    "Llama 3 8B grouped decode scores": Product(4, 128, 3001, batch=(8,), transposed=True),
    "Llama 3 8B grouped decode values": Product(4, 3001, 128, batch=(8,)),
    "ViT-B feed-forward": Product(197, 768, 3072),
    "ViT-B attention scores": Product(197, 64, 197, batch=(12,), transposed=True),
    "Whisper-small encoder projection": Product(1500, 768, 768, transposed=True),
    "MiniLM feed-forward down": Product(64, 1536, 384),
    "DLRM bottom layer": Product(2048, 512, 256),
    "ResNet-50 res3": Product(784, 128, 512),
    "MobileNetV2 expansion": Product(3136, 24, 144),
}
# No rule was fitted to these, so they show how the rules travel. Once one is, write a new set.
HELD_OUT_SHAPES = {
    "Mistral 7B keys, 300 tokens": Product(300, 4096, 1024, transposed=True),
    "Phi-3 MLP down, 5 beams": Product(5, 8192, 3072),
    "Qwen2 1.5B gate, one token": Product(1, 1536, 8960, transposed=True),
    "GPT-2 XL projection, 24 sequences": Product(24, 1600, 4800),
    "Llama 2 7B decode values": Product(1, 1231, 128, batch=(32,)),
    "BERT-base feed-forward down": Product(128, 3072, 768),
    "BERT-base attention scores": Product(128, 64, 128, batch=(96,), transposed=True),
    "ViT-L attention values": Product(257, 257, 64, batch=(16,)),
    "Whisper-base feed-forward": Product(1500, 512, 2048, transposed=True),
    "DLRM top layer, 512 samples": Product(512, 1024, 512),
    "ResNet-18 layer 2": Product(784, 1152, 128),
    "EfficientNet-B0 expansion": Product(784, 40, 240),
}


def square(n: int, dtype: str) -> Product:
    return Product(n, n, n, dtype)


def square_cases() -> Iterator[Case]:
    for dtype, target in [("float32", 0.95), ("float64", 0.95), ("uint8", 0.9)]:
        for n in (1000, 1024, 1537, 2048):
            yield square(n, dtype).case("square", f"{n} {SERIES[dtype]}", series=SERIES[dtype], target=target)


def against_our_float32(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    yield ours(product)
    yield ours(replace(product, dtype="float32"), "numgemm float32")


def against_onednn(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    return against_peers(product, peers & {"onednn"})


def type_cases() -> Iterator[Case]:
    yield square(1024, "bfloat16").case("types", "1024 bfloat16", against_onednn, target=0.9)
    for dtype, target in [("int32", 3.0), ("int64", 1.5)]:
        yield square(1024, dtype).case("types", f"1024 {dtype}", target=target)
    for dtype in ("bfloat16", "float16"):
        name = f"1024 {dtype} against our float32"
        yield square(1024, dtype).case("types", name, against_our_float32, target=0.85)


def model_cases(group: str, shapes: dict[str, Product]) -> Iterator[Case]:
    for layer, shape in shapes.items():
        for dtype in ("float32", "bfloat16", "uint8"):
            for packed in [False] if shape.batch else [False, True]:
                name = f"{layer} {SERIES[dtype]} {'packed' if packed else 'plain'}"
                product = replace(shape, dtype=dtype, packed=packed)
                yield product.case(group, name, series=SERIES[dtype], target=0.8)


def symmetric(product: Product, peers: frozenset[str]) -> Iterator[Contender]:
    x = random((product.k, product.n), "int8" if product.dtype == "uint8" else product.dtype)
    out = product.new_out()
    yield Contender("numgemm", partial(ng.matmul, x.T, x, out=out), product_check(x.T, x, out))
    if "numpy" in peers:
        floats = x.astype("float32")
        yield numpy_peer(floats.T, floats, "NumPy float32")


def symmetric_cases() -> Iterator[Case]:
    for label, dtype, target in [("float32", "float32", 0.95), ("int8", "uint8", 1.5)]:
        product, name = Product(1500, 4000, 1500, dtype), f"x.T @ x 4000 x 1500 {label}"
        yield product.case("symmetric", name, symmetric, target=target, operations=1500 * 1501 * 4000)


CASES = [
    *square_cases(),
    *type_cases(),
    *model_cases("models", MODEL_SHAPES),
    *model_cases("other-models", OTHER_MODEL_SHAPES),
    *model_cases("more-models", MORE_MODEL_SHAPES),
    *model_cases("held-out", HELD_OUT_SHAPES),
    Product(4, 4, 4, batch=(100_000,)).case("stacks", "100,000 of 4 x 4", target=3.0),
    Product(16, 16, 16, batch=(10_000,)).case("stacks", "10,000 of 16 x 16", target=1.5),
    *symmetric_cases(),
]
