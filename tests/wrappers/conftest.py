import pytest

import jaxenvs
from tests.fakes import Counter
from tests.host_fakes import GymCounter


@pytest.fixture(scope="module")
def host_counters():
    with jaxenvs.make_vec(GymCounter, 2, workers=0) as envs:
        yield envs


@pytest.fixture(scope="session")
def native_counters():
    return jaxenvs.make_vec(Counter(), 2)


@pytest.fixture(params=["native", "host"])
def counters(request):
    """Two envs that count to 3."""
    return request.getfixturevalue(f"{request.param}_counters")
