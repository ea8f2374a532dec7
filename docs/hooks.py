"""MkDocs hooks: the parts of the manual that lie outside `docs/`."""

import re
import shutil
import tempfile
from pathlib import Path

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
_sources = tempfile.TemporaryDirectory()


@event_priority(50)  # Before mkdocstrings reads its options.
def on_config(config):
    """Lay the source out as it is installed: griffe would not find `jaxenvs.adapters`."""
    package = Path(_sources.name, "jaxenvs")
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "jaxenvs", package)
    shutil.copytree(ROOT / "adapters", package / "adapters")
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = [_sources.name]


def on_files(files, config):
    """Add the changelog, the contributors' guide and the examples."""

    def add(path, content):
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, path, content=content, inclusion=unlisted))

    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        add(name, (ROOT / name).read_text().replace("](docs/", "]("))
    for path in ROOT.glob("examples/*.py"):
        add(f"examples/{path.stem}.md", f"# {path.name}\n\n````python\n{path.read_text()}````\n")
    for path in ROOT.glob("examples/*.ipynb"):
        add(f"examples/{path.name}", path.read_bytes())


def on_page_markdown(markdown, **_):
    """Pages link to those files as they lie in the repository, one folder further up."""
    markdown = re.sub(r"(\]\([./]*examples/\w+)\.py\)", r"\1.md)", markdown)
    return re.sub(r"\]\(\.\./([./]*(?:examples/|CHANGELOG|CONTRIBUTING))", r"](\1", markdown)
