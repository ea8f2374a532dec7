"""Keep a release's programs: `python -m tests.releases.make_programs VERSION CHECKOUT`.

A page's snippets become one script. A program that is kept already is left out.
"""

import io
import json
import re
import sys
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def programs_in(checkout):
    for page in sorted([*checkout.glob("*.md"), *checkout.glob("docs/**/*.md")]):
        if snippets := SNIPPET.findall(page.read_text()):
            name = "-".join(page.relative_to(checkout).with_suffix(".py").parts)
            yield f"snippets/{name.removeprefix('docs-')}", "\n".join(snippets)
    for example in sorted(checkout.glob("examples/*.py")):
        yield f"examples/{example.name}", example.read_text()
    for notebook in sorted(checkout.glob("examples/*.ipynb")):
        cells = json.loads(notebook.read_text())["cells"]
        code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        yield f"examples/{notebook.stem}.py", "\n\n".join(code)


def kept_programs():
    """The text of each, by a path such as "release-0.2/examples/ppo.py"."""
    programs = {}
    for path in sorted(FIXTURES.glob("*/programs.tar.xz")):
        with tarfile.open(path) as archive:
            for one in archive:
                programs[f"{path.parent.name}/{one.name}"] = (
                    archive.extractfile(one).read().decode()
                )
    return programs


def main(version, checkout):
    known = set(kept_programs().values())
    with tarfile.open(FIXTURES / f"release-{version}" / "programs.tar.xz", "x:xz") as archive:
        for name, text in programs_in(Path(checkout)):
            if text not in known:
                member = tarfile.TarInfo(name)
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
