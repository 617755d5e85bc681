"""The disk cache of kernels, under the conditions that break caches."""

import os
import platform
import shutil

import pytest

from tests.process.harness import PACKAGE, finish, run, start

SCRIPT = "assert (ng.binary('add', np.ones(70), 2.0) == 3).all()"  # which compiles sooner than a product


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def copy_of_package(folder):
    return shutil.copytree(PACKAGE, folder / "numgemm", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that three processes filled at the same time."""
    folder = tmp_path_factory.mktemp("cache")
    for process in [start(SCRIPT, NUMBA_CACHE_DIR=folder) for _ in range(3)]:
        finish(process)
    assert files(folder)
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_after_racing_cold_starts_the_next_process_compiles_nothing(cache):
    before = files(cache)
    run(SCRIPT, NUMBA_CACHE_DIR=cache)
    assert files(cache) == before


def test_damaged_files_are_replaced(cache):
    damages = [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:-99] + bytes(b ^ 1 for b in x[-99:])]
    damaged = {path: damages[i % 3](path.read_bytes()) for i, path in enumerate(sorted(files(cache)))}
    for path, content in damaged.items():
        path.write_bytes(content)
    run(SCRIPT, NUMBA_CACHE_DIR=cache)
    assert all(path.read_bytes() != content for path, content in damaged.items())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_another_processor_keeps_its_own_files(cache):
    before = files(cache)
    other = {"NUMBA_CACHE_DIR": cache, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    run(SCRIPT, **other)
    assert files(cache).items() > before.items()
    run("multiply(70)", **other)


def test_another_version_keeps_its_own_files(cache, tmp_path):
    before = files(cache)
    with (copy_of_package(tmp_path) / "codegen" / "maths" / "floats.py").open("a") as source:
        source.write("# a later release\n")
    run(SCRIPT, path=tmp_path, NUMBA_CACHE_DIR=cache)
    assert files(cache).items() > before.items()


def test_two_releases_in_zip_files_keep_their_own_files(tmp_path):
    package, cache, counts = copy_of_package(tmp_path / "source"), tmp_path / "cache", []
    for release in ("first", "second"):
        (package / "cpu" / "note.py").write_text(f"# the {release} release")
        archive = shutil.make_archive(tmp_path / release, "zip", package.parent)
        run(f"{SCRIPT}; assert '.zip' in ng.__file__", path=archive, NUMBA_CACHE_DIR=cache)
        counts.append(len(files(cache)))
    assert counts[1] == 2 * counts[0] > 0


def test_a_process_that_outlives_an_upgrade_writes_nothing(tmp_path):
    script = f"open(ng.__file__, 'a').write('# a later release'); {SCRIPT}"
    run(script, path=copy_of_package(tmp_path).parent, NUMBA_CACHE_DIR=tmp_path / "cache")
    assert not files(tmp_path / "cache")


def test_an_upgrade_is_noticed_at_a_later_import(tmp_path):
    script = f"""
        import os, pathlib
        {SCRIPT}
        before = set(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*"))
        pathlib.Path(ng.__file__).with_name("late.py").touch()
        import numgemm.late
        ng.binary("mul", np.ones(2), 1.0)
        assert before and set(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*")) == before
    """
    run(script, path=copy_of_package(tmp_path).parent, NUMBA_CACHE_DIR=tmp_path / "cache")


def test_other_settings_of_the_compiler_keep_their_own_files(cache):
    before = files(cache)
    run(SCRIPT, NUMBA_CACHE_DIR=cache, NUMBA_OPT=1)
    assert len(files(cache)) == 2 * len(before)


@pytest.mark.skipif("NUMGEMM_OTHER_PYTHON" not in os.environ, reason="make test-newest-python runs it")
def test_another_python_shares_the_folder(tmp_path):
    script = "multiply(2); multiply(2); multiply(400)"
    run(script, python=os.environ["NUMGEMM_OTHER_PYTHON"], NUMBA_CACHE_DIR=tmp_path)
    before = files(tmp_path)
    run(script, NUMBA_CACHE_DIR=tmp_path)
    assert files(tmp_path).items() > before.items()


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions")
def test_a_read_only_install_with_no_home(tmp_path):
    package = copy_of_package(tmp_path)
    folders = [package, *(path for path in package.rglob("*") if path.is_dir())]
    for folder in folders:
        (folder / "__pycache__").touch()  # permissions do not stop root, but a file in the way does
        folder.chmod(0o555)
    before = files(tmp_path)
    try:
        run(SCRIPT, path=tmp_path, cwd=tmp_path, HOME="/dev/null", XDG_CACHE_HOME=None, NUMBA_CACHE_DIR=None)
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert files(tmp_path) == before


def test_a_users_function_is_not_written_to_disk(cache):
    script = """
        import os, pathlib
        x = np.ones(9, np.float32)
        ng.binary("add", x, x)
        before = set(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*"))
        assert (ng.binary("add", x, x, post_ops=[lambda v: v * 3 + 1]) == 7).all()
        assert set(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*")) == before
    """
    run(script, NUMBA_CACHE_DIR=cache)
