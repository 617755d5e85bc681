"""Under the back end, all that a caller can see is as in eager PyTorch."""

import copy
import gc
import importlib.metadata
import logging
import tomllib
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numgemm.torch import accelerate
from numgemm.torch.attention import attend
from numgemm.torch.backend import compile_graph
from tests.pytorch.compiling import assert_alike, check, compiled, launches, watched

pytestmark = pytest.mark.one_isa
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def network(device):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU()).to(device).eval()


def test_the_entry_point_names_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["numgemm"]
    assert importlib.metadata.EntryPoint("numgemm", target, "").load() is compile_graph


def test_new_sizes_need_no_new_trace(device):
    calls = [(torch.randn(n, m, 8, device=device),) for n, m in ((2, 3), (5, 4), (3, 7), (2, 2))]
    with launches() as programs:
        check(network(device), *calls, dynamic=True)
    assert [len(x) for x in programs] == [2]


def test_an_operator_that_it_lacks_runs_between_programs(device):
    first = network(device)
    with launches() as programs:
        check(lambda x: first(first(x).sort().values), (torch.randn(3, 8, device=device),), left=["sort"])
    assert [len(x) for x in programs] == [2, 2]


@slow
def test_a_use_that_a_rule_refuses_runs_in_pytorch(device):
    def pooled(x):
        peaks, places = F.max_pool2d(x.relu(), 2, return_indices=True)
        return peaks.relu(), places

    check(pooled, (torch.randn(1, 2, 4, 4, device=device),), left=["max_pool2d_with_indices"])


@slow
def test_types_and_shapes_that_it_lacks_run_in_pytorch(device):
    def unusual(x):
        return (
            torch.view_as_real(torch.fft.rfft(x.relu()) * 2).relu(),
            x.relu().nonzero() + 1,
            x * x.sum().item(),
        )

    x = torch.randn(3, 8, device=device)
    assert_alike(compiled(unusual)(x), unusual(x))


def test_a_graph_that_needs_gradients_runs_in_pytorch(device):
    model, x = network(device), torch.randn(3, 8, device=device)
    fast = compiled(twin := copy.deepcopy(model))
    with torch.enable_grad():
        for each in (model, fast):
            each(x).square().sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )
    fast(x)
    assert watched(fast, x)[1] == set()


def test_parameters_are_read_at_each_call(device):
    model, x = network(device), torch.randn(3, 8, device=device)
    fast = check(model, (x,))
    changes = [
        lambda: model[0].weight.mul_(2),
        lambda: model[0].bias.data.add_(1),
        lambda: setattr(model[2].weight, "data", torch.randn(8, 16, device=device)),
        lambda: setattr(model[2].weight, "data", model[2].weight.data.view(16, 8).T),
        lambda: setattr(model[2].bias, "data", model[2].bias.data[:1].expand(8)),
        lambda: setattr(model[2], "weight", nn.Parameter(torch.randn(8, 16, device=device))),
    ]
    for change in changes:
        change()
        assert_alike(fast(x), model(x))


def test_a_compiled_graph_does_not_keep_its_model_alive(device):
    model = accelerate(network(device), skip=["0"])
    check(model, (torch.randn(3, 8, device=device),))
    memories = [weakref.ref(x.untyped_storage()) for x in model.parameters()]
    del model
    gc.collect()
    assert not any(x() for x in memories)


def test_a_parameter_whose_memory_was_freed_is_not_read(device):
    model, x = network(device), torch.randn(3, 8, device=device)
    fast = check(model, (x,))
    model[0].weight.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError)):
        fast(x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"weights": "int8", "activations": "uint8"}, marks=slow),
        pytest.param({"weights": "uint4", "group_size": 8}, marks=slow),
    ],
    ids=str,
)
def test_swapped_layers_join_the_program_and_follow_loads(device, options):
    model, x = accelerate(network(device), **options), torch.randn(3, 8, device=device)
    with launches() as programs:
        fast = check(model, (x,))
    assert [len(x) for x in programs] == [2] or "activations" in options
    model.load_state_dict(accelerate(network(device), **options).state_dict())
    assert_alike(fast(x), model(x))


class Attending(nn.Module):
    """The keys have a bias that bfloat16 would drown them in."""

    def __init__(self, twist):
        super().__init__()
        self.twist, self.q, self.k, self.v, self.out = twist, *[nn.Linear(32, 32) for _ in range(4)]
        nn.init.normal_(self.k.bias, 0, 100 if twist != "keys in another order" else 1)

    def forward(self, x):
        q, k, v = (
            each.unflatten(-1, (2, 16)).transpose(1, 2) for each in (self.q(x) * 8, self.k(x), self.v(x))
        )
        k = {"turned keys": k.sin(), "keys in another order": k.transpose(1, 2).view_as(k)}.get(self.twist, k)
        mask, v = (
            q[..., :1].repeat(1, 1, 1, x.shape[1]) if self.twist == "a mask of queries" else None,
            k if self.twist == "one layer" else v,
        )
        if self.twist == "capped":
            means = attend(q, k, v, None, False, None, 5000.0, None, 0.0).flatten(2)
        else:
            means = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return self.out(means), {"keys kept": k, "means kept": means}.get(self.twist, x)


TWISTS = (
    "capped",
    "keys kept",
    "means kept",
    "turned keys",
    "keys in another order",
    "one layer",
    "a mask of queries",
    "q",
    "out",
)


@pytest.mark.parametrize("twist", ["none", *[pytest.param(x, marks=slow) for x in TWISTS]])
def test_attention_is_narrowed_only_between_layers_with_8_bit_activations(device, twist):
    model, x = Attending(twist).to(device), torch.randn(1, 20, 32, device=device)
    accelerate(model, weights="int8", activations="int8", skip=[twist] * (twist in ("q", "out")))
    with launches() as programs:
        fast = check(model, (x,), tolerance=0.02)
    assert_alike(fast(x)[1], model(x)[1], 3e-4)
    # Only the queries, keys, values and means could have this size.
    assert programs[0].count(2 * x.numel()) == (4 if twist == "none" else 0)


def test_results_alias_as_in_eager(device):
    def views(x):
        y = x.relu()
        return x[1:], y, y.T, y[:, ::2], y.clone(), y[:1].expand(3, -1)

    x = torch.randn(3, 8, device=device)
    of_x, y, turned, part, clone, repeated = check(views, (x,))(x)
    assert of_x.data_ptr() == x[1:].data_ptr()
    assert y.data_ptr() == turned.data_ptr() == part.data_ptr() == repeated.data_ptr() != clone.data_ptr()


@slow
def test_pytorchs_operators_see_eager_strides(device):
    x = torch.randn(8, 3, device=device).T
    check(lambda x: (x.relu(), x.relu().as_strided((4,), (5,), 1).relu()), (x,), (x[:, ::2].repeat(1, 2),))


def test_writes_reach_inputs_and_views_of_them(device):
    def write(x, row):
        row.relu_()
        return x.relu()

    ours = (theirs := torch.randn(3, 8, device=device)).clone()
    version = ours._version
    assert_alike(compiled(write)(ours, ours[1]), write(theirs, theirs[1]))
    assert torch.equal(ours, theirs) and ours._version > version


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("starts", [(None, 2, 9, None), (2, None, 3, 2)], ids=str)
def test_later_calls_may_overlap_otherwise(device, starts, mode):
    def function(a, b):
        return a.add_(1) + b

    def arguments(start):
        x = torch.arange(20.0, device=device)
        return x[:6], x[:6].clone() if start is None else x[start : start + 6]

    fast = compiled(function)
    with mode():
        for start in starts:
            ours, theirs = arguments(start), arguments(start)
            assert_alike((fast(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tied_layer_sees_the_graphs_own_write(device, mode):
    table, head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
    head.weight = table.weight
    model = accelerate(nn.Sequential(table, head).to(device))
    x = torch.randn(2, 16, device=device)

    def function(x):
        model[0].weight.mul_(2)
        return model[1](x)

    with mode():
        fast = compiled(function)
        for _ in range(2):
            assert_alike(fast(x), x @ model[0].weight.T)
        check(model, (torch.arange(3, device=device),))


def test_a_graph_that_aotautograd_refuses_runs_in_pytorch(device, caplog):
    def write(x, bits):
        x.add_(1)
        return bits + 1

    ours = (theirs := torch.randn(8, device=device)).clone()
    assert_alike(compiled(write)(ours, ours.view(torch.int32)), write(theirs, theirs.view(torch.int32)))
    assert "runs in PyTorch" in caplog.text


def test_a_write_waits_for_the_program_that_reads_its_target(device):
    def swap(x, y):
        before = x.relu()
        x.copy_(y)
        return before

    x, y = torch.randn(2, 3, 8, device=device)
    assert_alike(compiled(swap)(written := x.clone(), y.clone()), x.relu())
    assert torch.equal(written, y)


@pytest.mark.parametrize(
    ("places", "reads_first", "left"),
    [
        ([3, 1], False, {"index_copy_"}),
        pytest.param([3, 1], True, {"index_copy", "copy_"}, marks=slow),
        ([3], False, set()),
        pytest.param([3], True, {"copy_"}, marks=slow),
    ],
)
def test_a_cache_is_written_in_place_where_that_is_safe_and_quicker(device, places, reads_first, left):
    def step(cache, place, x):
        before = cache.relu() if reads_first else None
        return cache.index_copy_(0, place, x).relu(), before

    fast, ours = compiled(step), (theirs := torch.randn(5, 8, device=device)).clone()
    for place in (torch.tensor(places, device=device) + shift for shift in range(2)):
        found, operators = watched(fast, ours, place, x := torch.randn(len(places), 8, device=device))
        assert_alike((found, ours), (step(theirs, place, x), theirs))
    assert operators == (left or ({"copy_"} if device.type == "cuda" else set()))


@pytest.mark.parametrize("axis", [0, *[pytest.param(x, marks=slow) for x in (1, -1)]])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)], ids=str)
def test_one_slice_of_a_cache_is_written_and_no_other(device, axis, dtype):
    """The cache is a buffer with gaps. After the write, both PyTorch and a program read it."""

    class Caching(nn.Module):
        def __init__(self, memory):
            super().__init__()
            self.register_buffer("cache", memory[1:-1, 1:, :-1])

        def forward(self, place, x):
            self.cache.index_copy_(axis, place, x.relu())
            return self.cache.sort().values.relu(), self.cache.relu()

    ours = (theirs := torch.randn(6, 5, 131, dtype=dtype, device=device)).clone()
    fast, eager = compiled(Caching(ours)), Caching(theirs)
    for place in torch.tensor([[3], [0], [2]], device=device):
        x, version = torch.randn_like(eager.cache.narrow(axis, 0, 1)), ours._version
        assert_alike(fast(place, x), eager(place, x))
        assert torch.equal(ours, theirs) and ours._version > version


@slow
def test_a_graph_may_do_nothing_but_write_a_slice(device):
    def step(cache, place, x):
        cache.index_copy_(1, place, x)

    for rows, columns in ((3, 5), (4, 7), (2, 9)):
        ours = (theirs := torch.randn(rows, columns, device=device)).clone()
        given = torch.tensor([columns - 1], device=device), torch.randn(rows, 1, device=device)
        step(theirs, *given)
        compiled(step)(ours, *given)
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("word", "place"), [(3, 1), *[pytest.param(0, x, marks=slow) for x in (5, -1)]])
def test_a_bad_index_leaves_a_cache_as_it_was(word, place):
    def step(cache, table, words, places):
        return cache.index_copy_(0, places, F.embedding(words, table)).relu()

    fast, memory, table = compiled(step), torch.zeros(7, 8), torch.randn(3, 8)
    fast(memory[1:6], table, torch.tensor([2]), torch.tensor([4]))
    before = memory.clone()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fast(memory[1:6], table, torch.tensor([word]), torch.tensor([place]))
    assert torch.equal(memory, before) and torch.equal(memory[5], table[2])


@slow
@pytest.mark.parametrize("types", [(torch.int32, torch.float32), (torch.int64, torch.float64)], ids=str)
def test_a_cache_refuses_the_types_that_eager_does(types):
    cache, place, x = torch.zeros(5, 8), torch.ones(1, dtype=types[0]), torch.ones(1, 8, dtype=types[1])
    with pytest.raises((RuntimeError, IndexError)):
        compiled(lambda cache, place, x: cache.index_copy_(0, place, x).relu())(cache, place, x)
    assert not cache.any()


def test_a_scattered_copy_stays_apart_from_its_source(device):
    def step(cache, place, x):
        cache.copy_(updated := cache.index_copy(0, place, x))
        return updated[1]

    cache, place = torch.zeros(5, 8, device=device), torch.tensor([1, 2], device=device)
    row = compiled(step)(cache, place, torch.ones(2, 8, device=device))
    assert cache.sum() == 16 and cache.zero_() is cache and row.sum() == 8


@slow
def test_buffers_are_updated(device):
    theirs = nn.BatchNorm1d(8).to(device).train()
    fast = compiled(ours := copy.deepcopy(theirs))
    for x in torch.randn(2, 5, 8, device=device):
        assert_alike((fast(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


@slow
def test_random_operators_draw_the_same_numbers(device):
    def noisy(x):
        first = torch.rand_like(x.relu())
        torch.rand(3, device=x.device)
        return first, F.dropout(x.relu(), 0.5), torch.randn(4, device=x.device).relu()

    fast, x, drawn = compiled(noisy), torch.randn(3, 8, device=device), []
    for function in (fast, fast, noisy):
        torch.manual_seed(1)
        drawn.append((function(x), function(x), torch.rand(1, device=device)))
    assert_alike(drawn[:2], drawn[2:] * 2)


@pytest.mark.parametrize(
    ("look_up", "bad"),
    [
        (lambda x, i: F.embedding(i, x), (3, -1)),
        pytest.param(lambda x, i: x.gather(0, i[None]), (3, -1), marks=slow),
        pytest.param(lambda x, i: x.index_copy(0, i[1:], x[:1]), (3, -1), marks=slow),
        pytest.param(lambda x, i: x[i], (3, -4), marks=slow),
        pytest.param(lambda x, i: x[i, i], (3, -4), marks=slow),
    ],
)
def test_bad_indices_raise_pytorchs_errors(device, look_up, bad):
    if device.type == "cuda":
        pytest.skip("an assertion on the device ends the process: tests/gpu/cuda has that test")
    x = torch.randn(3, 8)
    fast = check(look_up, (x, torch.tensor([0, 2])))
    for indices in (torch.tensor([0, each]) for each in bad):
        with pytest.raises((IndexError, RuntimeError)) as expected:
            look_up(x, indices)
        with pytest.raises(expected.type) as found:
            fast(x, indices)
        assert str(found.value) == str(expected.value)


@slow
def test_an_integer_divided_by_zero_raises():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x, y: x // y)(torch.tensor([1, 2]), torch.tensor([1, 0]))


@slow
def test_empty_tensors_and_those_with_no_axes(device):
    model = network(device)
    check(model, (torch.randn(0, 8, device=device),), (torch.randn(8, device=device),))
    x, scalar = torch.randn(3, 8, device=device), torch.tensor(2.0, device=device)
    check(lambda x, s: (x * s, x.sum() + s), (x, scalar), (x, scalar + 1))


@slow
def test_autocast_and_inference_mode(device):
    model, x = network(device), torch.randn(3, 8, device=device)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        check(model, (x,))


def test_a_tensor_that_numgemm_refuses_runs_in_pytorch(device, caplog):
    fast, x = compiled(F.relu), torch.randn(3, 8, device=device)
    with torch.autograd.forward_ad.dual_level(), caplog.at_level(logging.WARNING):
        assert_alike(fast(torch.autograd.forward_ad.make_dual(x, x)), x.relu())
    assert "ran in PyTorch" in caplog.text


def test_a_residual_block_is_its_convolutions_whatever_the_strides(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(3))
            self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3))

        def forward(self, x):
            first, second, third = (
                nn.Sequential(*x) for x in zip(self.convolutions, self.norms, strict=True)
            )
            x = first(x).relu()
            return (third(second(x).relu()) + x).relu()

    block, x = Block().to(device).eval(), torch.randn(1, 8, 40, 40, device=device)
    for image in (x, x.contiguous(memory_format=torch.channels_last)):
        with launches() as programs:
            check(block, (image,))
        # Only the input's copy and the three convolutions store an image.
        assert [stored for stored in programs[0] if stored >= x.nbytes] == [x.nbytes] * 4


def test_several_writes_to_inputs_run_as_one_call(device):
    def step(x, y):
        x.mul_(2)
        y.add_(x)
        return y.relu()

    theirs = [torch.randn(8, device=device) for _ in range(2)]
    ours = [x.clone() for x in theirs]
    fast = compiled(step)
    for _ in range(2):
        found, operators = watched(fast, *ours)
        assert_alike((found, ours), (step(*theirs), theirs))
    assert operators == {"_foreach_copy_"}
