import pytest

from tests import executables

# What the suites themselves warn of, as they are imported and made.
_THEIR_WARNINGS = (
    "ignore:Brax System, piplines:UserWarning",
    "ignore:JAXopt is no longer:DeprecationWarning",
    "ignore:Accessing `.*` directly from:DeprecationWarning",
    "ignore:jax.core.pytype_aval_mappings:DeprecationWarning",
    "ignore:MABrax is deprecated:DeprecationWarning",
    "ignore:OvercookedV2 is now released:DeprecationWarning",
    "ignore:max_dist_to_goal:UserWarning",
    "ignore:unclosed file.*sokoban:ResourceWarning",
    "ignore:scatter inputs have incompatible types:FutureWarning",
    "ignore:Explicitly requested dtype:UserWarning",
    "ignore:overflow encountered in cast:RuntimeWarning",
)


def pytest_itemcollected(item):
    if item.get_closest_marker("suites"):
        item.add_marker(pytest.mark.filterwarnings(*_THEIR_WARNINGS))


@pytest.fixture(autouse=True)
def _free_executables():
    """A suite's programs are so large that one file's can use up the memory maps."""
    yield
    executables.free_if_many()
