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


def test_a_suite_that_is_first_used_under_jit_stays_usable():
    script = """
import jax, jaxenvs
key = jax.random.key(0)
for name in ("pgx/tic_tac_toe", "navix/Navix-Empty-5x5-v0", "xminigrid/MiniGrid-Empty-5x5",
             "jumanji/Snake-v1", "jaxmarl/MPE_simple_spread_v3"):
    start = lambda key: jaxenvs.make_vec(name, 2).reset(key)[1].first
    print(jax.eval_shape(start, key).shape == start(key).shape)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True"] * 5
    )
