"""Notices that the configuration's files have changed, and takes what is valid of the changes."""

import time
from collections.abc import Callable
from dataclasses import replace

from cachewall.config.files import FileCopies, Scanner
from cachewall.config.load import Config, Loader
from cachewall.config.problems import OwnTroubleError
from cachewall.config.scanner import FileScanner
from cachewall.config.scanner_process import ScannerProcess
from cachewall.config.settings import Settings
from cachewall_wire.own_troubles import own_trouble

_MIN_PAUSE_S = 0.5
_FILES_PER_SECOND = 10_000
_RETRY_S = 5  # between loads of a broken configuration, since what mends it may be a file that is not watched
_RESTART_KEYS = ("listen", "tls", "state", "ledger", "admin")  # Only a restart changes these, or a part of them.


class Watcher:
    """Keeps the last good version of each part of the configuration, and loads it again when its files change.

    It looks at the files from a child process. Without `in_child`, it does so itself, and has to be polled on the main
    thread. `on_progress` is called now and then during a long poll, for as long as that is not stuck.
    """

    def __init__(
        self, config: Config, *, in_child: bool = True, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self.config = config
        contents = dict(config.sources.contents)
        self._scanner: Scanner
        if in_child:
            self._scanner = ScannerProcess(contents, on_progress)
        else:
            self._scanner = FileScanner(contents, times_out=True, on_progress=on_progress)
        self._files = FileCopies(contents, self._scanner)
        self._loader = Loader(config.path, self._files, config.sources, on_progress)
        self._last_poll_saw_changes = False
        self._load_is_owed = False
        self._loaded_at = 0.0

    @property
    def problems(self) -> list[str]:
        """Why some of the files on disk are not in force."""
        return [str(each.problem) for each in self.config.problems]

    @property
    def pause_seconds(self) -> float:
        """The time between polls. It grows with the files, so that looking at them takes a fixed share of a core."""
        if self._last_poll_saw_changes:  # More may have followed, and a poll that sees any waits by itself.
            return 0
        return max(_MIN_PAUSE_S, len(self.config.policies) / _FILES_PER_SECOND)

    def poll(self, *, force: bool = False) -> None:
        """Update `config` if the files have changed. With `force`, read them all again. This blocks.

        `config` stays the same object for as long as the files load to an equal one. If it raises, as with an
        `OwnTroubleError`, the next poll makes up for this one.
        """
        try:
            self._poll(force)
        except (OSError, MemoryError) as error:
            trouble = own_trouble(error)
            if trouble is None:
                raise
            raise OwnTroubleError(trouble) from None

    def close(self) -> None:
        """Stop the child process. Any thread may call this."""
        self._scanner.close()

    def _poll(self, force: bool) -> None:
        self._last_poll_saw_changes = self._files.refresh(force=force)
        if force or self._last_poll_saw_changes or self._retry_is_due():
            self._load_is_owed = True
        if not self._load_is_owed:
            return

        config = _defer_restart_settings(self._loader.reload(self.config), running=self.config.settings)
        if config != self.config:
            self.config = config
        self._load_is_owed = False
        self._loaded_at = time.monotonic()

    def _retry_is_due(self) -> bool:
        return bool(self.problems) and time.monotonic() - self._loaded_at > _RETRY_S


def _defer_restart_settings(config: Config, running: Settings) -> Config:
    """Put back the settings that only a restart can change, with a warning for each that differs."""
    wanted = config.settings
    admin = None  # A reload can take the admin port's token away, but cannot open the port.
    if wanted.admin and running.admin:
        admin = replace(wanted.admin, listen=running.admin.listen)
    ledger = replace(wanted.ledger, spool=running.ledger.spool)
    tls = wanted.tls if wanted.tls and running.tls else running.tls  # A reload can only replace the certificate.
    effective = replace(wanted, listen=running.listen, tls=tls, state=running.state, ledger=ledger, admin=admin)

    warnings = list(config.warnings)
    for key in _RESTART_KEYS:
        if getattr(effective, key) != getattr(wanted, key):
            warnings.append(f"the change to `{key}` needs a restart")
    return replace(config, settings=effective, warnings=tuple(warnings))
