import pytest

from tests.support.engine import Engine


@pytest.fixture
def start_engine(cleanup):
    return lambda *args, **options: cleanup.enter_context(Engine(*args, **options))


@pytest.fixture
def engine(start_engine):
    return start_engine()
