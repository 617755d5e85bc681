"""Elementwise steps that take turns on slabs give the bits of steps that run one after another."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu.machine import tuning
from numgemm.cpu.planning import wavefronts
from tests.harness import assert_same_bits
from tests.operands import random


def in_place(u, v):
    for _ in range(5):
        u[1:-1, 1:-1] += u[2:, 1:-1] - u[:-2, 2:] + v[1:-1, :-2]
        v[3:] -= u[:-3]
    return u + v[::-1]


def padded(u, v):
    for _ in range(5):
        p = np.pad(u, 1, "edge")
        u = p[2:, 1:-1] - p[:-2, 2:] + v
    return u


def periodic(u, v):
    for _ in range(4):
        u = np.roll(u, 1, 0) - np.roll(u, -1, 0) + v
    return u


def flat(u, v):
    for _ in range(4):
        u.ravel()[7:] += v.ravel()[:-7]
        v.ravel()[:-2] -= u.ravel()[2:]
    return u


@pytest.mark.parametrize("function", [in_place, padded, periodic, flat])
@pytest.mark.parametrize("overlaps", [False, True])
def test_against_numpy(function, overlaps, monkeypatch):
    grown, interleaved = [], wavefronts.interleaved

    def watched(script, cache_bytes):
        result = interleaved(script, 2**14)  # The number of threads has no say.
        grown.append(len(result.steps) > len(script.steps))
        return result

    monkeypatch.setattr(wavefronts, "interleaved", watched)
    fused = ng.fuse(function)
    with tuning.forced(tuning.current().but(wavefront_bytes=2**13, parallel_cycles=1)):
        for rows in (90, 131, 64, 77, 101):
            ours = random((2 * rows, 120), "int32", limit=100)
            theirs, second = ours.copy(), slice(rows - 20 * overlaps, 2 * rows - 20 * overlaps)
            found, expected = fused(ours[:rows], ours[second]), function(theirs[:rows], theirs[second])
            assert_same_bits(found, expected)
            assert_same_bits(ours, theirs)
    assert any(grown) == (function is padded or (function is not periodic and not overlaps))
