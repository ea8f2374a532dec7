"""Every Python snippet in the README and the manual runs, and every link leads somewhere."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

from jaxenvs.registry import ids

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.lax_promotion
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    request.addfinalizer(ids._entries.cache_clear)
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    text = page.read_text()
    for match in SNIPPET.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start(1))  # So that line numbers are the page's.
        exec(compile(padding + match[1], page, "exec"), vars(notebook))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_api_reference_is_current():
    built = runpy.run_path(ROOT / "docs" / "build_api.py")["reference"]()
    assert built == (ROOT / "docs" / "api.md").read_text(), "Run make docs."
