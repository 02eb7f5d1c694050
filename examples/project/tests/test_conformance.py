import pytest
from adapter import Adapter

from trainspec.checks import *  # noqa: F403


@pytest.fixture
def implementation():
    return Adapter()
