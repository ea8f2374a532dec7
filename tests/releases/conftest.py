import tarfile

import pytest

from tests.releases.stored import FIXTURES


@pytest.fixture(scope="session")
def release_0_2(tmp_path_factory):
    """A folder with a copy of what that release stored."""
    folder = tmp_path_factory.mktemp("release-0.2")
    with tarfile.open(FIXTURES / "release-0.2" / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
