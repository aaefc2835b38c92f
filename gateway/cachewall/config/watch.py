"""Notices that the configuration's files have changed, and reads them all at once or not at all."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cachewall.config.load import POLICY_SUFFIXES, Config, load_config
from cachewall.config.problems import ConfigError
from cachewall.config.settings import Settings

_MIN_PAUSE_S = 0.5
_FILES_PER_SECOND = 2000
_SETTLE_S = 0.2  # the wait before a load, so that a file that is still being written is not read
_RETRY_S = 5  # between loads of a broken configuration, since what mends it may be a file that is not watched yet
_MAX_PROBLEMS = 20
_RESTART_KEYS = ("listen", "state", "ledger", "admin")  # Only a restart changes these, or a part of them.


class Watcher:
    """Keeps the last good configuration, and loads the files again when they change.

    It polls, because file events do not survive a ConfigMap's symlink swap, nor cross network file systems.
    """

    def __init__(self, config: Config) -> None:
        self.config = config  # the last good one
        self.problems: list[str] = []  # with the one on disk
        # With no fingerprint, the first poll loads the files, which may have changed since `config` was read.
        self._loaded_fingerprint: int | None = None
        self._loaded_at = 0.0

    @property
    def pause_seconds(self) -> float:
        """The time between polls. It grows with the files, so that looking at them takes a fixed share of a core."""
        return max(_MIN_PAUSE_S, len(self.config.policies) / _FILES_PER_SECOND)

    def poll(self, *, force: bool = False) -> None:
        """Update `config` and `problems` if the files have changed, or at once with `force`. This blocks.

        `config` stays the same object for as long as the files load to an equal one.
        """
        fingerprint = self._fingerprint()
        if not force:
            if fingerprint == self._loaded_fingerprint and not self._retry_is_due():
                return
            time.sleep(_SETTLE_S)

        config = self.config
        problems = []
        try:
            config = _defer_restart_settings(load_config(self.config.path), running=self.config.settings)
        except ConfigError as error:
            problems = [str(problem) for problem in error.problems[:_MAX_PROBLEMS]]
        if self._fingerprint() != fingerprint:
            return  # What was read may be a mix of old and new files.

        if config != self.config:
            self.config = config
        self.problems = problems
        self._loaded_fingerprint = fingerprint
        self._loaded_at = time.monotonic()

    def _retry_is_due(self) -> bool:
        return bool(self.problems) and time.monotonic() - self._loaded_at > _RETRY_S

    def _fingerprint(self) -> int:
        """Hash the metadata of every watched file."""
        return hash(frozenset(_file_metadata(path) for path in self._watched_paths()))

    def _watched_paths(self) -> Iterator[Path | str]:
        yield self.config.path
        yield from self.config.secret_files
        with suppress(OSError), os.scandir(self.config.settings.policies) as entries:
            for entry in entries:
                if entry.name.lower().endswith(POLICY_SUFFIXES):
                    yield entry.path


def _defer_restart_settings(config: Config, running: Settings) -> Config:
    """Put back the settings that only a restart can change, with a warning for each that differs."""
    wanted = config.settings
    admin = None  # A reload can take the admin port's token away, but cannot open the port.
    if wanted.admin and running.admin:
        admin = replace(wanted.admin, listen=running.admin.listen)
    ledger = replace(wanted.ledger, spool=running.ledger.spool)
    effective = replace(wanted, listen=running.listen, state=running.state, ledger=ledger, admin=admin)

    warnings = list(config.warnings)
    for key in _RESTART_KEYS:
        if getattr(effective, key) != getattr(wanted, key):
            warnings.append(f"the change to `{key}` needs a restart")
    return replace(config, settings=effective, warnings=tuple(warnings))


def _file_metadata(path: Path | str) -> tuple[object, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of files is slow)
    except OSError:
        return (path,)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
