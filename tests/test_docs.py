"""Runs the Python examples of the manual. Those of a page share their variables.

`<!-- needs: gpu -->` on the line before an example leaves it out.
"""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"(<!-- needs: gpu -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page with all but its examples blanked, so that a traceback's line numbers are the page's."""
    text, script = page.read_text(), ""
    for example in EXAMPLE.finditer(text):
        if not example[1]:
            script += "\n" * (text.count("\n", 0, example.start(2)) - script.count("\n")) + example[2]
    return script


PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(script_of(page))
    for library in re.findall(r"^(?:import|from) (torch|dask|distributed)\b", script_of(page), re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
