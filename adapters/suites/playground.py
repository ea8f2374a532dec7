"""MuJoCo Playground's ids. Its envs have Brax's interface, so `from_brax` takes them."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxenvs.core.env import Env

from .brax import from_brax
from .keywords import check_keywords, construct, needs_download


def ids() -> list[str]:
    """What may follow "playground/"."""
    from mujoco_playground import dm_control_suite, locomotion, manipulation

    # Not `registry.ALL_ENVS`, which misses the envs that were registered since its import.
    return [*dm_control_suite.ALL_ENVS, *locomotion.ALL_ENVS, *manipulation.ALL_ENVS]


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "playground/" id. Keywords change its config, as dicts or by dotted names."""
    from mujoco_playground import dm_control_suite, registry
    from mujoco_playground._src.mjx_env import MENAGERIE_PATH

    env_id = f"playground/{name}"
    if name not in dm_control_suite.ALL_ENVS and not MENAGERIE_PATH.exists():
        raise needs_download(
            env_id, f"Fetch the robots once, with mujoco_playground.registry.load({name!r})."
        )
    known = dict(_flattened(registry.get_default_config(name).to_dict()))
    changes = {"impl": "jax"} if "impl" in known else {}  # A batch cannot run the default, Warp.
    changes.update(_flattened(keywords))
    check_keywords(env_id, changes, known)
    env = construct(env_id, lambda **own: registry.load(name, config_overrides=own), changes)
    return from_brax(env)


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
