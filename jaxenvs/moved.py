"""Modules of release 0.1 that have moved. Programs, pickles and datasets still name them."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys

# From each old module to those that now hold its names, all under `jaxenvs`.
MODULES = {
    "bench": ["cli.bench"],
    "core.canvas": ["render.canvas"],
    "core.columns": ["numerics.columns"],
    "core.info_stacking": ["core.info.stacking"],
    "core.take": ["vector.take"],
    "core.threefry": ["numerics.threefry"],
    "core.trig": ["numerics.trig"],
    "core.video": ["render.video"],
    "her.episodes": ["replay.episodes"],
    "her.fusion": ["numerics.fusion"],
    "her.packing": ["replay.rows"],
    "vector.ledger": ["vector.episode_stats"],
    "vector.resets": ["vector.native.resets"],
    "vector.shared_obs": ["vector.native.shared_obs"],
    "wrappers.actions": [
        "wrappers.clip_action",
        "wrappers.rescale_action",
        "wrappers.sticky_action",
    ],
    "wrappers.flatten": ["wrappers.flatten_observation"],
    "wrappers.normalize": ["wrappers.normalize_observation", "wrappers.normalize_reward"],
    "wrappers.passes": ["wrappers.runner"],
    "wrappers.transform": ["wrappers.transform_observation", "wrappers.transform_reward"],
    "adapters.from_brax": ["adapters.suites.brax"],
    "adapters.from_crafter": ["adapters.gym.crafter_env"],
    "adapters.from_gymnax": ["adapters.suites.gymnax"],
    "adapters.from_jumanji": ["adapters.suites.jumanji"],
    "adapters.from_minari": ["adapters.datasets.reader"],
    "adapters.to_gymnasium": ["adapters.exports.gymnasium_env"],
    "adapters.to_gymnasium_vector": ["adapters.exports.gymnasium_vector"],
    "adapters.to_minari": ["adapters.datasets.writer"],
    "adapters.to_sb3": ["adapters.exports.sb3"],
}
_RENAMED = {"Ledger": "EpisodeStats", "Packing": "RowLayout", "Spare": "Prefetched"}


def keep_importable(package: str) -> None:
    """Stand in for the old modules of a package, and of its imported subpackages.

    They go straight into `sys.modules`. A real import of `adapters.to_sb3` would put the module in
    the place of the function of that name.
    """
    for old, places in MODULES.items():
        name = f"jaxenvs.{old}"
        parent, _, child = name.rpartition(".")
        if parent.startswith(package) and parent in sys.modules:
            module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
            vars(module)["__getattr__"] = functools.partial(_find, name, places)
            sys.modules[name] = module
            if child not in getattr(sys.modules[parent], "__all__", ()):
                setattr(sys.modules[parent], child, module)


def _find(old: str, places: list[str], name: str) -> object:
    # Tools probe every loaded module for names such as `__file__`, which must import nothing.
    if name == "__all__" or not name.startswith("__"):
        modules = [vars(importlib.import_module(f"jaxenvs.{place}")) for place in places]
        names = {key: value for module in modules for key, value in module.items()}
        names["__all__"] = [key for key in names if not key.startswith("_")]
        if (new_name := _RENAMED.get(name, name)) in names:
            return names[new_name]
    raise AttributeError(f"module {old!r} has no attribute {name!r}")
