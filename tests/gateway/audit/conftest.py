import pytest

from tests.support.auditing import Hosted


@pytest.fixture
def hosted(cleanup):
    return lambda *sizes: cleanup.enter_context(Hosted(*sizes))
