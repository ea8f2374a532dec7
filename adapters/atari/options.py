"""Which ROM an id names, and the options of an Atari env, checked before ale-py sees them.

ale-py answers some bad values by ending the process, so none may reach it.
"""

import dataclasses
import difflib
import numbers
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxenvs.core.errors import UsageError, check_choice, import_extra, suggest, whole_number

RAM_BYTES = 128

# These ship with ale-py, but have no mode for one player. Loading one ends the process.
_MULTIPLAYER = ("combat", "joust", "maze_craze", "warlords")

_USE_GYMNASIUM = "Use backend='gymnasium' for this option."
_MOST_FRAMES = 2**31 - 2  # Frames are counted in an int32.
# Keywords of `gymnasium.make`, with the values that ask for what a batch does anyway.
_NEEDLESS = {"render_mode": (None, "rgb_array"), "sound_obs": (False,)}
_FOR_PIXELS = ("img_height", "img_width", "grayscale", "maxpool")
_REFUSED = {
    "game": "Name the game in make_vec's first argument.",
    "batch_size": "Give it to envs.recv(state, batch_size), after envs.send.",
    "autoreset_mode": "An env resets in the step that ends it, or never with autoreset=False.",
    "thread_affinity_offset": "Pin the process instead, as with taskset.",
    "render_mode": "Call envs.render(state, index), or use backend='gymnasium' for a window.",
    "sound_obs": _USE_GYMNASIUM,
}
_RANGES = {
    "frameskip": (1, 10_000),
    "stack_num": (1, 256),
    "img_height": (1, 1024),
    "img_width": (1, 1024),
    "noop_max": (0, 10_000),
    **dict.fromkeys(("num_threads", "mode", "difficulty"), (0, 2**31 - 1)),
}
# Where each paper differs from the defaults. The manual's Atari page gives the sources.
_PROTOCOLS: dict[str, dict[str, Any]] = {
    "dqn": {
        "repeat_action_probability": 0.0,
        "use_fire_reset": False,
        "max_num_frames_per_episode": 18_000,
        "episodic_life": True,
        "reward_clipping": True,
    },
    "machado": {
        "frameskip": 5,
        "noop_max": 0,
        "use_fire_reset": False,
        "full_action_space": True,
        "max_num_frames_per_episode": 18_000,
    },
    "100k": {"repeat_action_probability": 0.0, "use_fire_reset": False},
}


@dataclasses.dataclass(frozen=True)
class Options:
    """What the keywords of a batch come to. The manual describes each."""

    frameskip: int = 4
    stack_num: int = 4
    img_height: int = 84
    img_width: int = 84
    grayscale: bool = True
    maxpool: bool = True
    noop_max: int = 30
    use_fire_reset: bool = True
    repeat_action_probability: float = 0.25
    full_action_space: bool = False
    continuous: bool = False
    continuous_action_threshold: float = 0.5
    max_num_frames_per_episode: int = 108_000
    episodic_life: bool = False
    reward_clipping: bool = False
    num_threads: int = 0
    mode: int | None = None
    difficulty: int | None = None
    obs_type: str | None = None
    ram_info: bool = False

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """The shape of one env's observation."""
        if self.obs_type == "ram":
            return self.stack_num, RAM_BYTES
        shape = (self.stack_num, self.img_height, self.img_width)
        return shape if self.grayscale else (*shape, 3)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """The defaults with these changes, or an error that names the keyword at fault."""
        given = {
            name: _checked(name, value)
            for name, value in keywords.items()
            if not any(_is(value, needless) for needless in _NEEDLESS.get(name, ()))
        }
        # ale-py's two names for this differ only in whether it then throws the game away.
        if "life_loss_info" in given:
            given["episodic_life"] = given.pop("life_loss_info") | given.get("episodic_life", False)
        options = cls(**_PROTOCOLS.get(given.pop("protocol", None), {}) | given)
        for name in _FOR_PIXELS if options.obs_type else ():
            if getattr(options, name) != getattr(cls, name):
                raise UsageError(f"{name}= is for pixels, so leave it out with obs_type='ram'.")
        return options


_DEFAULTS = dataclasses.asdict(Options()) | {"life_loss_info": False, "protocol": None}


def _is(value: object, constant: object) -> bool:
    return type(value) is type(constant) and value == constant


def _checked(name: str, value: Any) -> Any:
    if name in _REFUSED:
        raise UsageError(f"Atari envs do not take {name}=. {_REFUSED[name]}")
    if name not in _DEFAULTS:
        raise UsageError(
            f"Atari envs have no option {name!r}.{suggest(str(name), _DEFAULTS)} "
            f"They take: {', '.join(_DEFAULTS)}."
        )
    default, is_bool = _DEFAULTS[name], isinstance(value, bool | np.bool_)
    is_number = isinstance(value, numbers.Real) and not is_bool
    if value is None and default is None:
        return None
    if name == "max_num_frames_per_episode":
        return whole_number(name, 0 if value is None else value, 0, _MOST_FRAMES) or _MOST_FRAMES
    if name == "frameskip" and isinstance(value, tuple | list):
        raise UsageError(f"frameskip must be an int, not a range. {_USE_GYMNASIUM}")
    if name in _RANGES:
        return whole_number(name, value, *_RANGES[name])
    if name == "protocol":
        check_choice(name, value, _PROTOCOLS)
    elif name == "obs_type" and not _is(value, "ram"):
        raise UsageError(
            f"obs_type must be 'ram' or left out, not {value!r}. For pixels, use grayscale=, "
            "img_height= and img_width=, or else backend='gymnasium'."
        )
    elif type(default) is bool and not is_bool:
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    elif type(default) is float and not (is_number and 0 <= value <= 1):
        raise UsageError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return value if default is None else type(default)(value)


def rom_name(source: object) -> str:
    """The ROM behind an id such as "ALE/MsPacman-v5", or a name such as "ms_pacman" itself."""
    if not isinstance(source, str):
        raise UsageError(
            f"Atari takes an id such as 'ALE/Pong-v5' or a ROM name such as 'pong', not "
            f"{source!r}. For a factory of Gymnasium envs, leave backend= out."
        )
    roms = import_extra("ale_py.roms", "atari").get_all_rom_ids()
    rom = {_id_of(rom): rom for rom in roms}.get(source, source)
    if rom in _MULTIPLAYER:
        raise UsageError(f"{source} is for two players, and ale-py cannot run it for one.")
    if rom not in roms:
        hint = near = _nearest_rom(source, 0.6)
        if near:
            hint = f" Did you mean {_id_of(near) if source.startswith('ALE/') else near!r}?"
        raise UsageError(
            f"No Atari game is called {source!r}.{hint} Ids look like 'ALE/MsPacman-v5', and "
            "ale_py.roms.get_all_rom_ids() lists the ROM names."
        )
    return rom


def nearest_id(source: str) -> str | None:
    """The id of the game that a name such as "Pong-v5" means, if any does."""
    return _id_of(near) if (near := _nearest_rom(source, 0.85)) else None


def _nearest_rom(source: str, cutoff: float) -> str:
    """Every id starts and ends alike, so only the name between can say which is near."""
    name = re.sub(r"^ale/|(noframeskip|deterministic|-ram)?-v\d+$", "", source.lower())
    roms = set(import_extra("ale_py.roms", "atari").get_all_rom_ids()) - set(_MULTIPLAYER)
    return "".join(difflib.get_close_matches(name, roms, n=1, cutoff=cutoff))


def _id_of(rom: str) -> str:
    return f"ALE/{rom.title().replace('_', '')}-v5"
