"""One env's attributes, looked up through its wrappers as Gymnasium's vector envs do."""

from typing import Any

import gymnasium

from ..host.stepping import MissingAttributeError


def access(env: Any, operation: str, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Do what a `jaxenvs.core.attributes.Access` says."""
    if operation == "wrapped":
        while isinstance(env, gymnasium.Wrapper) and not isinstance(env, args[0]):
            env = env.env
        return isinstance(env, args[0])
    is_modern = isinstance(env, gymnasium.Env)
    if operation == "set":
        return env.set_wrapper_attr(name, args[0]) if is_modern else setattr(env, name, args[0])
    try:
        value = env.get_wrapper_attr(name) if is_modern else getattr(env, name)
    except AttributeError as error:
        raise MissingAttributeError from error
    return value(*args, **kwargs) if operation == "call" and callable(value) else value
