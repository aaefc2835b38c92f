"""Putting changed files in force, all at once or not at all."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cachewall.config.load import Config, load_config
from cachewall.config.problems import ConfigError
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.posture import unenforced
from cachewall.proxy.rules import Rules
from cachewall.state.state import retention
from cachewall.telemetry.logs import fields, log
from cachewall_wire.server import Server

Adjust = Callable[[Config], Config]

_POLL_S = 0.5
_SETTLE_S = 0.2  # a file that is still being written is not read
_RETRY_S = 5  # what mends a broken set may be a file that is not watched yet


class Reloader:
    """It polls: file events do not survive a ConfigMap's symlink swap, nor cross network file systems."""

    def __init__(self, gateway: Gateway, server: Server, adjust: Adjust) -> None:
        self.problems: list[str] = []
        self._gateway = gateway
        self._server = server
        self._adjust = adjust
        self._started_with = gateway.rules.settings
        self._asked = asyncio.Event()
        self._seen: int | None = None  # so the first poll reads the files, which may have changed since the start
        self._tried_at = 0.0
        self._warned: set[str] = set()
        self._warn(gateway.rules.config)

    def ask(self) -> None:
        self._asked.set()

    async def watch(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._asked.wait(), _POLL_S)
        asked = self._asked.is_set()
        self._asked.clear()
        before = await self._signature()
        if asked or before != self._seen or (self.problems and time.monotonic() - self._tried_at > _RETRY_S):
            await asyncio.sleep(0 if asked else _SETTLE_S)
            await self._reload(before, asked=asked)

    async def _reload(self, before: int, *, asked: bool) -> None:
        current, config, problems = self._gateway.rules.config, None, []
        try:
            config = self._adjust(await asyncio.to_thread(load_config, current.path))
        except ConfigError as error:
            problems = [str(problem) for problem in error.problems[:20]]
        if await self._signature() != before:
            return  # A mix of old and new files, perhaps. The next poll reads them again.
        if problems and (asked or problems != self.problems):
            log.error(
                "the configuration is not valid; the last good one stays in force", extra=fields(problems=problems)
            )
        if config and (asked or self.problems or config != current):
            self._apply(config)
        self.problems, self._seen, self._tried_at = problems, before, time.monotonic()

    def _apply(self, config: Config) -> None:
        old, new = self._started_with, config.settings
        for key, before, after in (
            ("listen", old.listen, new.listen),
            ("state", old.state, new.state),
            ("ledger.spool", old.ledger.spool, new.ledger.spool),
            ("admin.listen", old.admin and old.admin.listen, new.admin and new.admin.listen),
        ):
            if before != after:
                config = replace(config, warnings=(*config.warnings, f"the change to `{key}` needs a restart"))
        self._gateway.rules = Rules(config)
        self._gateway.state.ledger.keep = retention(new)
        self._server.config.timeout_graceful_shutdown = new.drain_seconds
        self._warn(config)
        log.info("reloaded", extra=fields(tenants=len(config.policies)))

    def _warn(self, config: Config) -> None:
        warnings = [*config.warnings, *unenforced(config)]
        for warning in warnings:
            if warning not in self._warned:
                log.warning(warning)
        self._warned = set(warnings)

    async def _signature(self) -> int:
        config = self._gateway.rules.config
        return await asyncio.to_thread(lambda: hash(frozenset(map(_stamp, _watched(config)))))


def _watched(config: Config) -> Iterator[Path | str]:
    yield config.path
    yield from config.secret_files
    with suppress(OSError), os.scandir(config.settings.policies) as entries:
        yield from (entry.path for entry in entries if entry.name.lower().endswith((".yaml", ".yml")))


def _stamp(path: Path | str) -> tuple[object, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of thousands of files, twice a second, is dear)
    except OSError:
        return (path,)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
