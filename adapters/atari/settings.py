"""An Atari env's options as plain values, which a worker can load."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of ale-py's `AtariVectorEnv`. The manual's Atari page describes each."""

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
    life_loss_info: bool = False
    reward_clipping: bool = False
    num_threads: int = 0

    @property
    def obs_shape(self) -> tuple[int, ...]:
        """The shape of one env's observation."""
        shape = (self.stack_num, self.img_height, self.img_width)
        return shape if self.grayscale else (*shape, 3)

    @property
    def ends_on_life_loss(self) -> bool:
        """ale-py's two names for it differ only in whether it then throws the game away."""
        return self.episodic_life or self.life_loss_info
