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
    """Unless it is told otherwise, one request may take the whole pool, so that a test can fill it."""

    def load(**settings):
        settings = {"kv_tokens": 256, "device": "cpu"} | settings
        return load_engine(Settings(str(tiny[0]), **{"max_model_len": min(512, settings["kv_tokens"])} | settings))

    return load
