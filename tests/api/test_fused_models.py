"""Fused functions in the manner of a model: numgemm's own functions, many weights and a growing cache."""

from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.api.repeats import Repeats
from numgemm.lowering import fused as lowering


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def onto_all(a, b, c):
    ng.matmul(a, b, out=(y := c + 1).T)
    return y


def onto_some(a, b, c):
    ng.matmul(a[1:], b, out=(y := c + 1)[1:])
    return y


def accumulated(a, b, c):
    return ng.matmul(a, b, post_ops=[ng.Accumulate()], out=c + 1)


def onto_an_operand(a, b, c):
    return ng.matmul(y := c + 1, b, out=y)


@pytest.mark.parametrize("function", [onto_all, onto_some, accumulated, onto_an_operand])
def test_out_is_filled_only_where_its_old_elements_matter(function):
    arrays, fused = [normal(8, 8, seed=seed) for seed in range(3)], ng.fuse(function)
    np.testing.assert_allclose(fused(*arrays), function(*arrays), atol=1e-5)
    assert (len(fused.explain(*arrays).splitlines()) == 2) == (function is onto_all)


@pytest.fixture
def full_paths():
    with mock.patch.object(Repeats, "_run_in_full", autospec=True, side_effect=Repeats._run_in_full) as spy:
        yield spy


def test_packed_matrices_share_a_program_only_if_they_differ_in_elements_alone(full_paths):
    a = normal(3, 64)
    for n, group_size, is_new in [
        (40, 32, True),
        (40, 32, False),
        (48, 32, True),
        (40, 16, True),
        (48, 32, False),
    ]:
        b = ng.quantize(
            normal(64, n, seed=full_paths.call_count), "int8", per="column", group_size=group_size
        )
        packed, before = ng.pack(b), full_paths.call_count
        found = ng.matmul(a, packed)
        assert (full_paths.call_count > before) == is_new
        np.testing.assert_allclose(found, a @ (b.values * b.scale.repeat(group_size, 0)), atol=1e-4)


def test_a_packed_matrix_still_repeats_once_it_has_gained_its_sums(full_paths):
    a, b = np.uint8(abs(normal(3, 64)) * 40), np.int8(normal(64, 40) * 30)
    packed = ng.pack(b)
    for zero_point in [None, 3, 3, None]:
        before = full_paths.call_count
        ng.matmul(a, packed, a_zero_point=zero_point)
        found = ng.matmul(a, packed, a_zero_point=zero_point)
        assert full_paths.call_count <= before + 1
        np.testing.assert_array_equal(found, (np.int32(a) - (zero_point or 0)) @ b)


def test_a_growing_cache_is_lowered_twice_and_then_patched():
    biases, caches = [*normal(40, 8)], np.zeros((2, 40, 50, 8), np.float32)

    def step(x, cache, position):
        for index, bias in enumerate(biases):
            cache[index, position] = x + bias
            x = np.tanh(cache[index, position - 1] + x)
        return x

    fused, x = ng.fuse(step), normal(8)
    with mock.patch.object(lowering, "lower_kernels", side_effect=lowering.lower_kernels) as lowered:
        for position in range(16, 32):
            np.testing.assert_allclose(fused(x, caches[0], position), step(x, caches[1], position), atol=1e-4)
    assert lowered.call_count == 2
    np.testing.assert_allclose(*caches, atol=1e-4)


def test_a_call_that_is_refused_does_not_end_the_patching_of_its_family(full_paths):
    @ng.fuse
    def flattened(x):
        x.reshape(-1)[:] = 1

    for rows in range(3, 5):
        flattened(np.zeros((rows, 4)))
    with pytest.raises(TypeError, match="reshape"):
        flattened(np.zeros((4, 4)).T)
    for rows in range(5, 15):
        flattened(x := np.zeros((rows, 4)))
        assert x.all()
    assert full_paths.call_count < 8


def test_a_value_that_is_narrowed_and_reshaped_is_stored_once():
    def scores(x, k):
        return ng.matmul((x * 2).astype(np.float16).reshape(len(x), -1), k)

    x, k, fused = normal(3, 4, 8), np.float16(normal(32, 5)), ng.fuse(scores)
    np.testing.assert_array_equal(fused(x, k), scores(x, k))
    assert len(fused.explain(x, k).splitlines()) == 3
