"""Chooses the back ends of the shared suite: every test that takes the `backend` fixture.

    pytest                                  every instruction set that this processor can run
    pytest --backend cpu:avx2               one of them
    pytest --backend sycl -m shared         dpnp arrays on the default SYCL device: a GPU, or else the CPU
    pytest --backend sycl-as-gpu -m shared  the same, with the kernels that an Intel GPU would get
    pytest --backend pocl -m shared         as sycl, where the default device is PoCL's: see the Makefile
    pytest --backend cuda -m shared         PyTorch or CuPy arrays on an NVIDIA GPU

Compiling takes most of the time, so without --exhaustive the marks say where a test runs:

    every_isa     on every instruction set: for the products that have their own dot instruction
    (none)        on the best set of each vector unit, whose sets share all other kernels
    one_isa       on the best set only
    exhaustive    nowhere

`make test` leaves those marked `slow` to `make test-slow`. Most repeat a quicker test with other types.
A test with no mark is slow on all but the best set.

A back end that is named and missing is an error, so that no run passes by skipping.
"""

import collections
import gc

import hypothesis
import pytest

import peers  # noqa: F401 (It turns their telemetry off.)
from tests import backends, fresh, operands

hypothesis.settings.register_profile(
    "numgemm",
    derandomize=True,
    database=None,
    deadline=None,  # any example may compile a kernel
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("numgemm")

# By default a tenth of the time goes to walking the objects of PyTorch, Dask and Numba again and again.
gc.set_threshold(50_000, 20, 100)

BACKENDS = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        metavar="NAME",
        help="cpu (the default), cpu:<instruction set>, sycl, sycl-as-gpu, pocl or cuda; may be repeated",
    )
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="also run the cases that cost too much compiling for every day",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "shared: runs on every back end; set on users of the backend fixture")
    config.addinivalue_line("markers", "one_isa: runs on the lesser instruction sets only with --exhaustive")
    config.addinivalue_line(
        "markers", "every_isa: runs on each instruction set, not just on each vector unit"
    )
    config.addinivalue_line("markers", "slow: run by make test-slow, and not by make test")
    config.addinivalue_line("markers", "alone: runs in a new process, which has no kernel yet")
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    try:
        config.stash[BACKENDS] = backends.expand(config.getoption("backend") or ["cpu"])
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header(config):
    return f"numgemm back ends: {', '.join(config.stash[BACKENDS])}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        cases = [pytest.param(name, marks=pytest.mark.shared) for name in metafunc.config.stash[BACKENDS]]
        metafunc.parametrize("backend", cases, indirect=True)


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("alone") and not fresh.is_alone():
        fresh.run_alone(pyfuncitem)
        return True


@pytest.hookimpl(tryfirst=True)  # -m must see the marks
def pytest_collection_modifyitems(config, items):
    cpus = [name for name in config.stash[BACKENDS] if name.startswith("cpu:")]
    best_of_unit = {backends.instruction_sets()[name.removeprefix("cpu:")].unit: name for name in cpus[::-1]}

    for item in items:
        if backend_of(item) in cpus[1:] and not item.get_closest_marker("every_isa"):
            item.add_marker(pytest.mark.slow)

    def costly(item):
        name = backend_of(item)
        if item.get_closest_marker("exhaustive"):
            return True
        if name not in cpus or item.get_closest_marker("every_isa"):
            return False
        return name not in (cpus[:1] if item.get_closest_marker("one_isa") else best_of_unit.values())

    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if costly(item)])
        items[:] = [item for item in items if not costly(item)]


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    passed = collections.Counter(name for r in reports for key, name in r.user_properties if key == "backend")
    if passed:
        counts = ", ".join(f"{name} ({count})" for name, count in sorted(passed.items()))
        terminalreporter.write_line(f"shared tests passed on: {counts}")


@pytest.fixture
def backend(request):
    with backends.opened(request.param) as opened:
        request.node.user_properties.append(("backend", opened.label or request.param))
        yield opened


@pytest.fixture(autouse=True)
def _seeded_operands(request):
    operands.reseed(request.node.originalname)


@pytest.fixture
def example(request, monkeypatch):
    """Imports a program of `examples/` by its name."""
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    return pytest.importorskip
