"""Making and closing Atari batches."""

import ast
import dataclasses
import inspect
import re
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from ale_py import AtariEnv
from ale_py.vector_env import AtariVectorEnv

import jaxenvs
from jaxenvs.adapters.atari.console import ALE_PY
from jaxenvs.adapters.atari.options import Options, rom_name


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ALE/Pnog-v5", "Did you mean 'ALE/Pong-v5'"),
        ("ALE/Breakot-v5", "Did you mean 'ALE/Breakout-v5'"),
        ("ALE/ms_pacman-v5", "Did you mean 'ALE/MsPacman-v5'"),
        ("ALE/Pong-v4", "Did you mean 'ALE/Pong-v5'"),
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
        ({"mode": 2}, r"pong has no mode 2. Choose from \[0, 1\]"),
        ({"mode": -1}, "mode must be an int from 0"),
        ({"protocol": "rainbow"}, "protocol.*'machado'"),
        ({"workers": 2}, "workers= is for backend='gymnasium'.*num_threads="),
        ({"obs_type": "ram", "img_height": 64}, "img_height= is for pixels"),
        ({"obs_type": "ram", "grayscale": False}, "grayscale= is for pixels"),
        ({"frameskip": None}, "frameskip must be an int"),
        ({"maxpool": None}, "maxpool must be True or False"),
        ({"frameskip": (2, 5)}, "frameskip must be an int.*backend='gymnasium'"),
        ({"render_mode": "human"}, "render_mode=.*backend='gymnasium'"),
        ({"obs_type": "rgb"}, "obs_type must be 'ram'.*backend='gymnasium'"),
        ({"difficulty": 4}, r"pong has no difficulty 4. Choose from \[0, 1, 2, 3\]"),
        ({"sound_obs": True}, "sound_obs=.*backend='gymnasium'"),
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
    assert Options.from_keywords({"life_loss_info": theirs.pop("life_loss_info")}) == Options()
    changed = {"repeat_action_probability": 0.25, "reward_clipping": False}
    added = {"mode": None, "difficulty": None, "obs_type": None, "ram_info": False}
    assert dataclasses.asdict(Options()) == theirs | changed | added


@pytest.mark.parametrize("protocol", ["dqn", "machado", "100k"])
def test_a_protocol_sets_the_defaults_in_the_manuals_table(protocol):
    manual = (Path(__file__).parents[3] / "docs/how-to/atari.md").read_text()
    table = re.search(r"^\| Option \| `\"dqn.*?\n\n", manual, re.MULTILINE | re.DOTALL)[0]
    head, _, *rows = (re.findall(r"\| `?(.+?)`? (?=\|)", line) for line in table.splitlines()[:-1])
    column = head.index(f'"{protocol}"')
    listed = {row[0]: ast.literal_eval(row[column].replace(",", "")) for row in rows}
    assert Options.from_keywords({"protocol": protocol}) == Options(**listed)
    changed = Options.from_keywords({"protocol": protocol, "use_fire_reset": True})
    assert changed == Options(**listed | {"use_fire_reset": True})


def test_either_name_for_lives_wins_over_a_protocol():
    for name in ("episodic_life", "life_loss_info"):
        assert not Options.from_keywords({"protocol": "dqn", name: False}).episodic_life
        both = {"episodic_life": False, "life_loss_info": False, name: True}
        assert Options.from_keywords(both) == Options(episodic_life=True)


@pytest.mark.parametrize("value", [None, 0, np.int64(0)], ids=repr)
def test_none_or_zero_frames_is_no_limit(value):
    options = Options.from_keywords({"max_num_frames_per_episode": value})
    assert options == Options(max_num_frames_per_episode=2**31 - 2)


def test_an_ale_py_with_other_saved_states_is_refused(monkeypatch):
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert f'"ale-py=={ALE_PY}"' in project
    monkeypatch.setattr("ale_py.__version__", "0.11.2")
    with pytest.raises(jaxenvs.MissingExtraError, match=rf"need ale-py {ALE_PY}, not 0\.11\.2"):
        jaxenvs.make_vec("ALE/Pong-v5")


@pytest.mark.slow
def test_gymnasiums_keywords_are_taken_at_their_defaults():
    parameters = inspect.signature(AtariEnv).parameters.values()
    theirs = {p.name: p.default for p in parameters if p.name not in ("game", "obs_type")}
    endless = Options(max_num_frames_per_episode=2**31 - 2)
    assert Options.from_keywords(theirs) == endless
    with jaxenvs.make_vec("ALE/Pong-v5", **theirs | {"render_mode": "rgb_array"}) as envs:
        assert envs.render(envs.reset(jax.random.key(0))[0]).shape == (210, 160, 3)


@pytest.mark.parametrize(
    ("num_envs", "options"),
    [(10**7, {}), (4096, {"stack_num": 256, "img_height": 1024, "img_width": 1024})],
)
def test_a_batch_too_large_for_memory_is_refused_with_its_size(num_envs, options):
    with pytest.raises(jaxenvs.UsageError, match=r"needs [\d,.]+ GB"):
        jaxenvs.make_vec("ALE/Pong-v5", num_envs, **options)


def test_a_missing_ale_py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py.roms", None)
    with pytest.raises(jaxenvs.MissingExtraError, match=r"jaxenvs\[atari\]"):
        jaxenvs.make_vec("ALE/Pong-v5")


@pytest.mark.parametrize("name", ["pong", "Pong-v5", "ale/Pong-v5", "PongNoFrameskip-v9"])
def test_other_spellings_of_a_game_suggest_its_id(name):
    with pytest.raises(jaxenvs.Error, match="Did you mean 'ALE/Pong-v5'"):
        jaxenvs.make_vec(name)
