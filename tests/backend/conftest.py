import pytest

from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random model's folder, and the model in `transformers`."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, write_tiny_model(folder, shard_size="100KB", head_dim=32)


@pytest.fixture(scope="session")
def tiny_engine(tiny):
    return lambda **settings: load_engine(Settings(str(tiny[0]), **{"kv_tokens": 256, "device": "cpu"} | settings))
