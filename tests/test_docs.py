"""Runs the Python examples of the manual, and follows its links. A page's examples share their variables.

`<!-- needs: gpu -->` on the line before an example leaves it out.
"""

import re
import runpy
from pathlib import Path

import pytest

import numgemm as ng

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = re.compile(r"(<!-- needs: gpu -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page with all but its examples blanked, so that a traceback's line numbers are the page's."""
    text, script = page.read_text(), ""
    for example in EXAMPLE.finditer(text):
        if not example[1]:
            script += "\n" * (text.count("\n", 0, example.start(2)) - script.count("\n")) + example[2]
    return script


def prose_of(page):
    return re.sub(r"^ *```.*?```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links_of(page):
    """The file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_of(page):
    """As GitHub makes them from headings."""
    text = prose_of(page)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/**/*.md")) <= {target for target, _ in links_of(ROOT / "README.md")}


def test_the_reference_lists_every_public_name():
    assert set(ng.__all__) <= set(re.findall(r"`(\w+)`", prose_of(ROOT / "docs" / "reference.md")))


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(script_of(page))
    for library in re.findall(r"^(?:import|from) (torch|dask|distributed)\b", script_of(page), re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
