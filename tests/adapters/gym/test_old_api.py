"""Seeding envs of either API: the key decides the episodes, or a warning says why not."""

import gymnasium
import numpy as np
import pytest

import jaxenvs
from tests.adapters.host.direct import Direct
from tests.host_fakes import Dice


class Seedable(Dice):
    def seed(self, seed):
        self.rng = np.random.default_rng(seed)


class StubSeed(Dice):
    def seed(self, seed=None):
        """Does nothing, as in Gym's base class."""
        return


class AnyKeywords(Dice):
    def reset(self, **kwargs):
        return super().reset()


class Modern(gymnasium.Env):
    observation_space, action_space = Dice.observation_space, Dice.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), 0.0, False, False, {}


class NoSuper(Modern):
    def reset(self, *, seed=None, options=None):
        return self.np_random.random(1, np.float32), {}


class Plain:
    """An old wrapper that passes on no `seed` method."""

    observation_space, action_space = Dice.observation_space, Dice.action_space

    def __init__(self, env):
        self.env = env

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)

    def step(self, action):
        return self.env.step(action)


class Forwarding(Plain):
    def seed(self, seed):
        return self.env.seed(seed)


class Swallowing(Plain):
    def seed(self, seed):
        pass


class DropsSeed(gymnasium.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset()


class TakesNoSeed(gymnasium.Wrapper):
    def reset(self):
        return self.env.reset()


class ResetsTwice(gymnasium.Wrapper):
    def reset(self, **kwargs):
        self.env.reset()
        return self.env.reset(**kwargs)


def starts(factory, workers=0):
    with Direct(factory, 2, workers=workers, probe_steps=0) as direct:
        return [direct.reset(seed).obs.tolist() for seed in (0, 1, 0)]


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Plain(Seedable()),
        lambda: Forwarding(Seedable()),
        lambda: Swallowing(Seedable()),
        lambda: Plain(Modern()),
        lambda: ResetsTwice(Modern()),
    ],
)
def test_the_key_reaches_an_env_through_its_wrappers(factory):
    first, other, again = starts(factory)
    assert first == again != other


@pytest.mark.parametrize(
    ("factory", "workers", "cause"),
    [
        (Dice, 0, "Dice has no seed method"),
        (Dice, 1, "Dice has no seed method"),
        (AnyKeywords, 0, "AnyKeywords has no seed method"),
        (lambda: Forwarding(StubSeed()), 0, "StubSeed has no seed method that works"),
        (lambda: DropsSeed(Modern()), 0, r"\(DropsSeed\) does not pass the seed on to Modern"),
        (lambda: TakesNoSeed(Modern()), 0, r"\(TakesNoSeed\) does not pass the seed on"),
        (NoSuper, 0, r"NoSuper draws from np_random.*super\(\)\.reset\(seed=seed\)"),
    ],
)
def test_an_env_that_the_key_cannot_reach_is_warned_of_once(factory, workers, cause):
    with pytest.warns(jaxenvs.EnvWarning, match=cause) as caught:
        first, _, again = starts(factory, workers)
    assert len(caught) == 1
    assert first != again
