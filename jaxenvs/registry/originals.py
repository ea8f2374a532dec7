"""Whether Gymnasium's spec of an id still means the env that a faster backend has for it.

A user can register another env over an id, or edit its spec. Other keywords and another time limit
carry over. Another entry point or a wrapper does not, so Gymnasium has to build that env.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from jaxenvs.core.spec import entry_point_name
from jaxenvs.registry import ids
from jaxenvs.registry.builtin import BUILTIN

_CLASSIC, _TOY = "gymnasium.envs.classic_control", "gymnasium.envs.toy_text"
# For each native id that copies one of Gymnasium's: the entry point and keywords registered there.
_NATIVE: dict[str, tuple[str, dict[str, Any]]] = {
    "Acrobot-v1": (f"{_CLASSIC}.acrobot:AcrobotEnv", {}),
    "CartPole-v1": (f"{_CLASSIC}.cartpole:CartPoleEnv", {}),
    "MountainCar-v0": (f"{_CLASSIC}.mountain_car:MountainCarEnv", {}),
    "MountainCarContinuous-v0": (
        f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv",
        {},
    ),
    "Pendulum-v1": (f"{_CLASSIC}.pendulum:PendulumEnv", {}),
    "Blackjack-v1": (f"{_TOY}.blackjack:BlackjackEnv", {"sab": True, "natural": False}),
    "CliffWalking-v1": (f"{_TOY}.cliffwalking:CliffWalkingEnv", {}),
    "FrozenLake-v1": (f"{_TOY}.frozen_lake:FrozenLakeEnv", {"map_name": "4x4"}),
    "FrozenLake8x8-v1": (f"{_TOY}.frozen_lake:FrozenLakeEnv", {"map_name": "8x8"}),
    "Taxi-v4": (f"{_TOY}.taxi:TaxiEnv", {}),
}
_ATARI_ENTRY_POINT = "ale_py.env:AtariEnv"
_ATARI_KEYWORDS = {
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "frameskip": 4,
    "max_num_frames_per_episode": 108_000,
}
_ALE_TAKES = {*_ATARI_KEYWORDS, "continuous", "continuous_action_threshold"}


def native_keywords(spec: EnvSpec) -> dict[str, Any] | None:
    """The keywords that make the native env of this id equal the spec's. None if none would."""
    if spec.id not in _NATIVE or not ids.is_builtin(spec.id):
        return None
    return _changes(spec, *_NATIVE[spec.id], BUILTIN[spec.id][1])


def atari_keywords(spec: EnvSpec) -> dict[str, Any] | None:
    """The same for the ALE backend."""
    game = str(spec.kwargs.get("game"))
    if spec.id != f"ALE/{game.title().replace('_', '')}-v5":
        return None
    changes = _changes(spec, _ATARI_ENTRY_POINT, {**_ATARI_KEYWORDS, "game": game}, None)
    if changes is None:
        return None
    options = for_ale(changes)
    takes_all = options.keys() <= {*_ALE_TAKES, "max_episode_steps"}
    is_plain = all(isinstance(value, int | float) for value in options.values())
    return options if takes_all and is_plain else None


def for_ale(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords` less those of `gymnasium.make` that the ALE backend does not need."""
    ignored = {"disable_env_checker"}
    if keywords.get("render_mode") in ids.RENDER_MODES:
        ignored.add("render_mode")
    return {name: value for name, value in keywords.items() if name not in ignored}


def _changes(
    spec: EnvSpec, entry_point: str, registered: Mapping[str, Any], limit: int | None
) -> dict[str, Any] | None:
    """How a spec differs from the original's keywords and limit. None if it is another env."""
    if entry_point_name(spec.entry_point) != entry_point or spec.additional_wrappers:
        return None
    keywords = dict(spec.kwargs)
    for name in registered.keys() - keywords.keys():
        keywords[name] = inspect.signature(load_env_creator(entry_point)).parameters[name].default
    changes = {
        name: value
        for name, value in keywords.items()
        if name not in registered or repr(value) != repr(registered[name])  # It may be an array.
    }
    if spec.max_episode_steps != limit:
        own = spec.max_episode_steps
        changes["max_episode_steps"] = ids.NO_LIMIT if own is None else own
    return changes
