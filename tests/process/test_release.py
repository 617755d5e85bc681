"""The promise to users: what they wrote and stored with a release works with this code."""

import io
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.process import released
from tests.process.harness import run

RELEASES = ["3209a4f", "48d72ce"]
HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=RELEASES)
def folder(request, tmp_path_factory):
    """Where the user's program ran on a release, which comes from git's history."""
    folder = tmp_path_factory.mktemp("user")
    command = ["git", "archive", "--format=zip", request.param, "numgemm"]
    archive = subprocess.run(command, cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True).stdout
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder / "release")
    shutil.copy(released.__file__, folder)
    script = """
        assert "release" in ng.__file__ and call_compiled_code() == 0
        store()
        Path("signatures.json").write_text(json.dumps(signatures()))
    """
    run_program(folder, script, path=folder / "release")
    return folder


def run_program(folder, script, **options):
    prelude = "import sys; sys.path.append('.'); from released import *\n"
    return run(script, prelude=prelude, cwd=folder, **options)


@pytest.mark.slow
def test_asv_can_list_todays_cases_on_the_release(folder):
    script = f"""
        sys.path.append({str(HERE.parents[1])!r})
        from benchmarks.harness.case import all_cases
        assert "release" in ng.__file__
        print(len(all_cases(("cases",))))
    """
    assert int(run_program(folder, script, path=folder / "release")) > 300


@pytest.mark.slow
def test_the_release(folder):
    hits = [run_program(folder, "print(call_compiled_code())") for _ in range(2)]
    assert hits == ["0", "1"], "Numba's cached caller is compiled again, once"
    assert run_program(folder, "reopen()").split() == [
        *["Quantized"] * 2,
        *["PackedMatrix"] * 3,
        "MatmulPlan",
    ]

    today = released.signatures()
    for name, parameters in json.loads((folder / "signatures.json").read_text()).items():
        assert name in today
        if parameters is not None:
            positional = [p for p in parameters if "POSITIONAL" in p[1]]
            assert today[name][: len(positional)] == positional, name
            assert all(p in today[name] for p in parameters), name
            assert all("_empty" not in p[2] for p in today[name] if p not in parameters), name
