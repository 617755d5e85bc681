"""`python -m numgemm tune`, against a clock that only the work moves."""

import itertools
import sys

import numba
import pytest

from numgemm import __main__ as command
from numgemm.api import tuner
from numgemm.cpu.machine import measured, tuning

USUAL = tuning.defaults().pace.stream_ahead


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path / "numgemm"


def tune(*costs):
    """Each workload's cost gives its seconds from the value in force. It tries 1 and 2."""
    now = [0.0]

    def workload(cost):
        def work():
            now[0] += cost(tuning.current().pace.stream_ahead)

        return lambda: work

    tuner.tune((tuner.Trial("stream_ahead", "one row", (1, 2), (*map(workload, costs),)),), lambda: now[0])
    return next_process().pace.stream_ahead


def next_process():
    return tuning._of_this_machine.__wrapped__()


def test_the_greatest_clear_gain_is_stored_and_printed(capsys):
    assert tune({USUAL: 0.012, 1: 0.011, 2: 0.010}.get) == 2
    assert "20% quicker with stream_ahead = 2" in capsys.readouterr().out
    assert next_process().order == tuning.defaults().order


def test_a_small_gain_is_dropped_with_what_was_stored_before():
    assert tune({USUAL: 0.02, 1: 0.01, 2: 0.02}.get) == 1
    assert tune({USUAL: 0.0101, 1: 0.01, 2: 0.01}.get) == USUAL


def test_a_gain_that_comes_and_goes_is_noise():
    lucky = itertools.cycle([0.005] * 4 + [0.011] * 2)  # a sample is two calls
    assert tune(lambda value: next(lucky) if value == 1 else 0.01) == USUAL


def test_a_gain_at_another_workloads_cost_is_dropped():
    assert (
        tune(lambda value: 0.005 if value == 1 else 0.01, lambda value: 0.011 if value == 1 else 0.01)
        == USUAL
    )


def test_a_slow_machine_stops_in_time(capsys):
    assert tune({USUAL: 2.0, 1: 1.0, 2: 1.0}.get) == USUAL
    assert "lack of time" in capsys.readouterr().out


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-3], lambda x: x.replace(b": 1}", b": 7}")])
def test_a_damaged_file_is_ignored(folder, damage):
    assert tune({USUAL: 0.02, 1: 0.01, 2: 0.02}.get) == 1
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert next_process().pace == tuning.defaults().pace


def test_choices_for_other_defaults_or_another_processor_are_ignored(monkeypatch):
    measured.save(tuning.defaults().but(few_strips=5), {"a_choice_that_is_gone": 1})
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(measured, "processor", lambda: ("x86_64", "another", ""))
        measured.save(tuning.defaults(), {"stream_ahead": 1})
    assert next_process().pace == tuning.defaults().pace


def test_only_the_pace_is_tried():
    assert {trial.choice for trial in tuner.TRIALS} <= vars(tuning.defaults().pace).keys()


def test_a_folder_that_cannot_be_written_is_named(folder, monkeypatch):
    folder.touch()
    monkeypatch.setattr(tuner.tune, "__defaults__", ((), lambda: 0.0))
    monkeypatch.setattr(sys, "argv", ["numgemm", "tune"])
    with pytest.raises(SystemExit, match="NUMBA_CACHE_DIR"):
        command.main()
