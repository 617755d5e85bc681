"""The examples and the manual's recipe for distances, on inputs that they were not written for."""

import json
import sys
from functools import partial

import numpy as np
import pytest

import numgemm as ng
from tests.harness import refused
from tests.test_docs import ROOT, script_of

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3}
LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
TOKENS = list(range(20))


def saved(folder, kind, **options):
    """The logits of a small random model, which transformers saves there."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **options)
    )
    for name, parameter in model.named_parameters():
        if "norm" in name:  # which all start at 1
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return model.eval()(torch.tensor([TOKENS])).logits[0].detach().numpy()


def logits(generate, checkpoint):
    model = generate.Model(checkpoint, len(TOKENS))
    return model.logits(np.array(TOKENS), model.new_cache(), 0, len(TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA_3}}),
        ("mistral", {"sliding_window": 20}),
        ("qwen3_moe", EXPERTS),
    ],
)
def test_generate_has_the_logits_of_transformers(example, tmp_path, kind, options):
    generate, expected = example("generate"), saved(tmp_path, kind, **options)
    np.testing.assert_allclose(logits(generate, generate.from_hub(str(tmp_path))), expected, atol=1e-3)

    config = json.loads((path := tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")  # as transformers 4 saved it
    path.write_text(json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    np.testing.assert_allclose(logits(generate, generate.from_hub(str(tmp_path))), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "mention"),
    [
        ("gemma", {}, "gemma"),
        ("granite", {}, "granite"),
        ("mistral", {"sliding_window": 19}, "sliding_window"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}}, "yarn"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"logit_cap": 30}, "logit_cap"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_generate_refuses_by_name(example, tmp_path, kind, options, mention):
    generate = example("generate")
    saved(tmp_path, kind, **options)
    with refused(ValueError, mention):
        logits(generate, generate.from_hub(str(tmp_path)))


def written(path, weights, fields, architecture="llama", halved=()):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    usual = {
        "block_count": 1,
        "embedding_length": 32,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
    }
    usual |= {"attention.key_length": 16, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 500.0}
    for key, value in (usual | fields).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, x in weights.items():
        if architecture == "llama" and name.endswith(
            ("attn_q", "attn_k")
        ):  # Rotated pairs become neighbours.
            x = x.reshape(32, -1, 2, 8).swapaxes(2, 3).reshape(x.shape)
        rows = (x.mT if x.ndim > 1 else x).astype(np.float16 if name.endswith(halved) else x.dtype, "C")
        writer.add_tensor(name if name.endswith("bias") else f"{name}.weight", rows)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.slow
def test_generate_from_a_gguf_file(example, tmp_path):
    generate, path = example("generate"), tmp_path / "model.gguf"
    expected = saved(
        tmp_path, "llama", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    )
    weights = generate.from_hub(str(tmp_path)).weights
    for more, fields in [
        ({}, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
        ({"rope_freqs": np.full(8, 4, np.float32)}, {}),
    ]:
        found = logits(generate, generate.from_file(written(path, weights | more, fields)))
        np.testing.assert_allclose(found, expected, atol=1e-3)
    for mention, *described in [
        ("granite", weights, {}, "granite"),
        ("yarn", weights, {"rope.scaling.type": "yarn"}),
        ("sliding_window", weights, {"attention.sliding_window": 4}),
        ("rope.dimension_count", weights, {"rope.dimension_count": 8}),
        ("logit_scale", weights, {"logit_scale": 8.0}),
        ("attn_v.bias", weights | {"blk.0.attn_v.bias": np.ones(32, np.float32)}, {}),
        ("blk.1.attn_k", weights, {"block_count": 2}),
    ]:
        with refused(ValueError, mention):
            logits(generate, generate.from_file(written(path, *described)))


@pytest.mark.slow
def test_generate_from_a_gguf_file_of_experts_in_several_types(example, tmp_path):
    generate, fields = example("generate"), {"rope.freq_base": 1e4, "expert_count": 5, "expert_used_count": 2}
    expected = saved(tmp_path, "qwen3_moe", **EXPERTS)
    weights, halved = generate.from_hub(str(tmp_path)).weights, ("attn_v", "ffn_up_exps")
    path = written(tmp_path / "model.gguf", weights, fields, "qwen3moe", halved)
    np.testing.assert_allclose(logits(generate, generate.from_file(path)), expected, atol=2e-2)


@pytest.mark.slow
def test_two_conversations_take_turns_on_one_model_with_one_trace(example, tmp_path):
    generate = example("generate")
    saved(tmp_path, "llama")
    theirs, torch = (
        sys.modules["transformers"].AutoModelForCausalLM.from_pretrained(tmp_path),
        sys.modules["torch"],
    )
    model, prompts = generate.Model(generate.from_hub(str(tmp_path)), 24), [[3, 1, 4, 1, 5], [9, 2, 6]]
    traces = len(generate.Model.step._variants)
    replies = np.transpose([*zip(*map(model.greedy, prompts), strict=False)]).tolist()
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = theirs(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1].argmax(1)
        assert reply == expected.tolist() and len(reply) == 20
    assert len(generate.Model.step._variants) <= traces + 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "int8"])
def test_embed_agrees_with_numpy(example, mode):
    example("scipy")
    embed = example("embed")
    tensors, tokens = embed.random_tensors(), embed.as_bytes([*embed.CLAUSES[:2], "a short one"], 16)
    encoder = partial(embed.numpy_encoder, [embed.read_layer(tensors, i) for i in range(embed.DEPTH)])
    found, expected = embed.fused(tensors, mode, "cpu", *tokens)(), embed.embed(tensors, encoder, *tokens)
    assert (found * expected).sum(axis=1).min() >= embed.AGREEMENT[mode]


@pytest.mark.slow
def test_simulate_agrees_with_numpy(example):
    simulate = example("simulate")
    for step, start in [(simulate.ripple, simulate.pond(37)), (simulate.orbit, simulate.galaxies(53))]:
        expected, found = ([x.copy() for x in start] for _ in range(2))
        for _ in range(3):
            step(*expected), ng.fuse(step)(*found)
        assert not np.allclose(expected[0], start[0], atol=1e-3)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_embed_refuses_by_name(example):
    example("scipy")
    for key, value in {"model_type": "roberta", "num_hidden_layers": 12, "hidden_act": "relu"}.items():
        with refused(ValueError, key, value):
            example("embed").require_assumed({key: value})


def places():
    """Points far from the origin beside their spread, some queries, and the rows of their 10 nearest."""
    points = np.float32([48.8, 2.3] + np.random.default_rng(1).uniform(-0.1, 0.1, (2200, 2)))
    queries, points = points[:200], points[200:]
    distances = ((queries[:, None].astype(np.float64) - points) ** 2).sum(axis=2)
    return queries, points, np.sort(distances.argsort()[:, :10])


def test_the_recipe_for_distances_far_from_the_origin():
    script = script_of(ROOT / "docs" / "top-k.md")
    exec(script[: script.index("places =")], names := {})
    queries, points, expected = places()
    np.testing.assert_array_equal(np.sort(names["nearest"](queries, points, 10)[1]), expected)


def test_search_far_from_the_origin(example):
    search, (queries, points, expected) = example("search"), places()
    np.testing.assert_array_equal(
        np.sort(search.searches(queries, points, True)["numgemm float32"]()[1]), expected
    )
    centroids = points[:4].astype(np.float64)
    for _ in range(search.ROUNDS):
        nearest = ((points[:, None] - centroids) ** 2).sum(axis=2).argmin(axis=1)
        centroids = np.array([points[nearest == i].mean(axis=0, dtype=np.float64) for i in range(4)])
    np.testing.assert_allclose(search.k_means(points, points[:4]), centroids, atol=1e-4)
