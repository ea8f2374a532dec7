"""The built manual is complete and works offline. `make docs` runs this file on `site/`."""

import html
import re
from pathlib import Path

import pytest

from tests.releases.test_release import public_api

SITE = Path(__file__).parents[1] / "site"


@pytest.fixture(scope="module")
def reference():
    return "".join(page.read_text() for page in SITE.glob("reference/api/*.html"))


def test_the_reference_has_every_public_name_under_its_public_path(reference):
    assert [path for path, _ in public_api() if f'id="{path}"' not in reference] == []


def test_the_reference_shows_shapes(reference):
    text = html.unescape(re.sub(r"<[^>]*>", "", reference))
    assert re.search(r"seeds: UInt32\[ndarray, .envs 2.\]", text)


def test_the_site_loads_nothing_from_the_network():
    remote = re.compile(r'<(?:link|script|img)\b[^>]*\b(?:href|src)="(?:https?:)?//[^>]*>')
    assert [tag for page in SITE.rglob("*.html") for tag in remote.findall(page.read_text())] == []
