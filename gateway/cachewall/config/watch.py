"""Noticing that the files have changed, and reading them all at once or not at all."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cachewall.config.load import Config, load_config
from cachewall.config.problems import ConfigError

_POLL_S = 0.5
_FILES_A_SECOND = 2000
_SETTLE_S = 0.2  # a file that is still being written is not read
_RETRY_S = 5  # what mends a broken set may be a file that is not watched yet


class Watcher:
    """It polls: file events do not survive a ConfigMap's symlink swap, nor cross network file systems."""

    def __init__(self, config: Config) -> None:
        self.config = config  # the last good set
        self.problems: list[str] = []  # with the one on disk
        self._seen: int | None = None  # so the first poll reads the files, which may have changed meanwhile
        self._tried_at = 0.0

    @property
    def pause_seconds(self) -> float:
        """Between polls. It grows with the files, so that looking at them takes a fixed share of a core."""
        return max(_POLL_S, len(self.config.policies) / _FILES_A_SECOND)

    def poll(self, *, force: bool = False) -> None:
        """This blocks."""
        before = self._signature()
        if not (force or before != self._seen or (self.problems and time.monotonic() - self._tried_at > _RETRY_S)):
            return
        time.sleep(0 if force else _SETTLE_S)
        config, problems = self.config, []
        try:
            config = self._pinned(load_config(self.config.path))
        except ConfigError as error:
            problems = [str(problem) for problem in error.problems[:20]]
        if self._signature() == before:  # If not, this may be a mix of old and new files.
            self.config = self.config if config == self.config else config
            self.problems, self._seen, self._tried_at = problems, before, time.monotonic()

    def _pinned(self, config: Config) -> Config:
        """With the settings that only a restart can change as they were."""
        old, new = self.config.settings, config.settings
        admin = replace(new.admin, listen=old.admin.listen) if new.admin and old.admin else None
        kept = {
            "listen": old.listen,
            "state": old.state,
            "ledger": replace(new.ledger, spool=old.ledger.spool),
            "admin": admin,
        }
        warnings = [
            f"the change to `{key}` needs a restart" for key, value in kept.items() if value != getattr(new, key)
        ]
        return replace(config, settings=replace(new, **kept), warnings=(*config.warnings, *warnings))  # type: ignore[arg-type]

    def _signature(self) -> int:
        return hash(frozenset(map(_stamp, self._watched())))

    def _watched(self) -> Iterator[Path | str]:
        yield self.config.path
        yield from self.config.secret_files
        with suppress(OSError), os.scandir(self.config.settings.policies) as entries:
            yield from (entry.path for entry in entries if entry.name.lower().endswith((".yaml", ".yml")))


def _stamp(path: Path | str) -> tuple[object, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of files is dear)
    except OSError:
        return (path,)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
