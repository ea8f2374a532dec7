"""What needs every suite installed. `tests/registry/test_suites.py` has the rest."""

import re
import subprocess
import sys

import gymnasium
import pytest

from jaxenvs.registry import suites

pytestmark = pytest.mark.suites


@pytest.mark.parametrize("suite", suites.SUITES)
def test_every_bare_id_is_pointed_to_its_suite(suite):
    for env_id in suites.ids_of(suite):
        bare = env_id.partition("/")[2]
        assert bare in gymnasium.registry or repr(env_id) in suites.hint(bare)


def test_a_noisy_import_prints_nothing_and_leaves_the_streams_in_place():
    program = (
        "import io, sys; from jaxenvs.cli import main\n"
        "mine = sys.stdout = io.StringIO()\n"
        "main(['list', 'jaxmarl'])\n"
        "sys.__stdout__.write(mine.getvalue())"
    )
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "jaxmarl/hanabi" in lines
    assert all(re.fullmatch(r"jaxmarl/\S+", line) for line in lines)
