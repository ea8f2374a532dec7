"""What the sweep finds for each id that does not pass `check_env`. The manual has the counts."""

import re

# These take long to compile, so a batch of each is traced and not run. That checks the
# shapes and dtypes of all that `reset` and `step` give.
TRACED_ONLY = re.compile(
    r"brax/(?!fast|inverted_pendulum).+"
    r"|playground/(?!CartpoleBalance$|PendulumSwingup).+"
    r"|craftax/(?!Craftax-Classic-Symbolic).+"
    r"|jaxmarl/[a-z2]+_\d[x|]\d"  # Brax's robots, shared out among agents.
)

# A pattern of ids, and one of their error.
FAILURES = {
    # The suite's observations leave the space that it declares.
    "gymnax/(MemoryChain-bsuite|MetaMaze-misc|GaussianBandit-misc)": "obs is .* outside its space",
    "jumanji/TSP-v1": r"obs\['position'\] is -1, outside its space",
    "navix/Navix-KeyCorridor.+": "obs is .* outside its space",
    # Brax's fluid model calls `jnp.clip` in a way that JAX has dropped.
    "brax/swimmer": "unexpected keyword argument 'a_min'",
    # They cannot be made from an id alone.
    "gymnax/MNISTBandit-bsuite|jumanji/Sokoban-v0": "its suite downloads",
    r"playground/((Aloha|Go1|Panda|Spot|Leap|Aero)\w+|\w+(Joystick|Gait)\w*)": "downloads",
    "jaxmarl/LearnedPolicyEnemySMAX": "'policy' and 'params'",
    r"jaxmarl/JaxRobotarium_\w+": "requires the jaxrobotarium package",
}


def expected(env_id):
    """A pattern of the id's verdict."""
    for ids, error in FAILURES.items():
        if re.fullmatch(ids, env_id):
            return error
    return "^traced$" if TRACED_ONLY.fullmatch(env_id) else "^passes$"
