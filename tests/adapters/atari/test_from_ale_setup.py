"""Making and closing Atari batches."""

import dataclasses
import inspect
import subprocess
import sys

import gymnasium
import pytest
from ale_py.vector_env import AtariVectorEnv

import jaxenvs
from jaxenvs.adapters.atari.options import Options, rom_name


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ALE/Pnog-v5", "Did you mean 'ALE/Pong-v5'"),
        ("ALE/Breakot-v5", "Did you mean 'ALE/Breakout-v5'"),
        ("ALE/ms_pacman-v5", "Did you mean 'ALE/MsPacman-v5'"),
        ("ALE/Pong-v4", "Did you mean 'ALE/Pong-v5'"),
        ("ALE/Pong", "Did you mean 'ALE/Pong-v5'"),
        ("SpaceInvaders", "Did you mean 'space_invaders'"),
        ("PongNoFrameskip-v4", "Did you mean 'pong'"),
        ("ALE/Xyzzy-v5", "called 'ALE/Xyzzy-v5'. Ids look like"),
        ("warlords", "two players"),
        (gymnasium.Env, "takes an id"),
    ],
)
def test_a_wrong_game_is_refused(source, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        jaxenvs.make_vec(source, backend="ale")


def test_every_registered_id_names_its_rom():
    specs = [spec for name, spec in gymnasium.registry.items() if name.startswith("ALE/")]
    assert len(specs) > 100
    for spec in specs:
        assert rom_name(spec.id) == rom_name(spec.kwargs["game"]) == spec.kwargs["game"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_skip": 2}, "no option 'frame_skip'. Did you mean 'frameskip'"),
        ({"batch_size": 2}, "batch_size=.*recv"),
        ({"autoreset_mode": "NextStep"}, "autoreset_mode=.*autoreset=False"),
        ({"mode": 2}, "mode=.*gymnasium"),
        ({"workers": 2}, "workers= is for backend='gymnasium'"),
        ({"frameskip": (2, 5)}, "frameskip must be an int"),
        ({"stack_num": 0}, "stack_num must be an int from 1"),
        ({"img_width": -1}, "img_width must be an int from 1"),
        ({"episodic_life": "no"}, "episodic_life must be True or False"),
        ({"repeat_action_probability": 25}, "from 0 to 1"),
        ({"repeat_action_probability": float("nan")}, "from 0 to 1"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        jaxenvs.make_vec("ALE/Pong-v5", **options)


def test_every_option_of_ale_py_is_taken_with_its_default_or_refused_with_a_remedy():
    parameters = inspect.signature(AtariVectorEnv).parameters.values()
    theirs = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    for name in ("batch_size", "autoreset_mode", "thread_affinity_offset"):
        with pytest.raises(jaxenvs.UsageError, match=f"do not take {name}="):
            Options.from_keywords({name: theirs.pop(name)})
    changed = {"repeat_action_probability": 0.25, "reward_clipping": False}
    assert dataclasses.asdict(Options()) == theirs | changed


def test_a_missing_ale_py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py.roms", None)
    with pytest.raises(jaxenvs.MissingExtraError, match=r"jaxenvs\[atari\]"):
        jaxenvs.make_vec("ALE/Pong-v5")


THREADS = """
import jax, numpy as np, psutil, jaxenvs

def threads():
    return psutil.Process().num_threads()

envs = jaxenvs.make_vec("ALE/Pong-v5", 3)
state, _ = envs.reset(jax.random.key(0))
envs.render(state, 0)
before = threads()
kept, state = envs.take(state, [0, 1])
print(before - threads())
state = jax.block_until_ready(kept.send(state, np.zeros(2, int), np.arange(2)))
before = threads()
kept.close()
print(before - threads())

never_closed = jaxenvs.make_vec("ALE/Pong-v5")
never_closed.send(never_closed.reset(jax.random.key(0))[0], np.zeros(1, int), np.arange(1))
"""


def test_take_and_close_end_threads_and_an_open_batch_exits_quietly():
    run = subprocess.run(
        [sys.executable, "-c", THREADS], capture_output=True, text=True, timeout=300, check=False
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.split() == ["1", "3"]  # The last is two envs and one colour twin.


@pytest.mark.parametrize("name", ["pong", "Pong-v5", "ale/Pong-v5", "PongNoFrameskip-v9"])
def test_other_spellings_of_a_game_suggest_its_id(name):
    with pytest.raises(jaxenvs.Error, match="Did you mean 'ALE/Pong-v5'"):
        jaxenvs.make_vec(name)
