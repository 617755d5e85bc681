"""What lets asv run today's cases against any commit."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECK = r"""
import re, sys
from pathlib import Path
from benchmarks.harness.case import all_cases
assert len(all_cases(("cases",))) > 300
private = re.compile(r"(from|import) numgemm\.(?!torch\b(?!\.)|transformers\b|reference\b)|\bng\._[a-z]")
for name, module in list(sys.modules.items()):
    if name.startswith(("benchmarks.", "peers")):
        assert not (found := private.search(Path(module.__file__).read_text())), (name, found)
"""


def test_the_tracked_cases_use_only_public_names():
    subprocess.run([sys.executable, "-c", CHECK], cwd=Path(__file__).parents[1], check=True)
