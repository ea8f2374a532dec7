"""Craftax's ids. Its envs have gymnax's interface, so `from_gymnax` takes them."""

from typing import Any

from jaxenvs.core.env import Env

from .gymnax import with_keywords


def ids() -> list[str]:
    """What may follow "craftax/". Craftax keeps no list."""
    games = "Craftax", "Craftax-Classic"
    return [f"{game}-{view}-v1" for game in games for view in ("Symbolic", "Pixels")]


def make(name: str, /, **keywords: Any) -> Env[Any]:
    """The env of a "craftax/" id. Keywords are `static_env_params`, or fields of its parameters."""
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    return with_keywords(
        f"craftax/{name}", lambda **own: type(env)(**own) if own else env, keywords
    )
