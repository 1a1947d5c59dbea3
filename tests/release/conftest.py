import pytest

from tests.release.cases import RELEASES
from tests.release.stored import extracted


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The folder of what each release stored. Tests only read it."""
    root = tmp_path_factory.mktemp("releases")
    for release in RELEASES:
        extracted(release, root / release)
    return root
