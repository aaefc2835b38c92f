"""Telling the other commands where `cachewall up` has put the backend, if its written port was taken.

`up` keeps a lock on a small file beside the configuration, so a file that a killed process has left counts for nothing.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from cachewall.config.load import Config
from cachewall.config.policy import ReplicaConfig
from cachewall.config.problems import UsageError
from cachewall.config.settings import Settings


@contextmanager
def announcing_move(config: Config, upstream: str, url: str) -> Iterator[None]:
    """Let the other commands find an upstream at this URL while the block runs."""
    path = _file_beside(config.path)
    try:
        file = path.open("a+b")
    except OSError as error:
        raise UsageError(f"the backend's port is taken, and {path} cannot be written: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"`cachewall up` is running in {config.path.parent} already") from None
        file.truncate(0)
        file.write(msgspec.json.encode({upstream: url}))
        file.flush()
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def with_moved_backend(config: Config) -> Config:
    """Return the configuration as a running `cachewall up` has it."""
    settings = moved_settings(config.path, config.settings)
    return config if settings is config.settings else replace(config, settings=settings)


def moved_settings(config_path: Path, settings: Settings) -> Settings:
    """Return the settings as a running `cachewall up` has them."""
    with suppress(OSError, msgspec.DecodeError), _file_beside(config_path).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            for upstream, url in msgspec.json.decode(file.read(), type=dict[str, str]).items():
                settings = with_url(settings, upstream, url)
    return settings


def with_url(settings: Settings, upstream: str, url: str) -> Settings:
    """Return settings in which an upstream has this one URL."""
    upstreams = dict(settings.upstreams)
    if upstream in upstreams:
        upstreams[upstream] = replace(upstreams[upstream], urls=(ReplicaConfig(url),))
    return replace(settings, upstreams=upstreams)


def _file_beside(config_path: Path) -> Path:
    return config_path.with_name(f".{config_path.name}.backend")
