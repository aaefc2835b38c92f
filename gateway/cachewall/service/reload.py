"""Reloading the configuration when its files change, or on SIGHUP."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cachewall.config.load import Config
from cachewall.config.problems import OwnTroubleError
from cachewall.config.watch import Watcher
from cachewall.proxy.gateway import Gateway
from cachewall.state.state import retention
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.watchdog import Job
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall_wire.job_thread import JobThread
from cachewall_wire.own_troubles import log_own_trouble
from cachewall_wire.server import Server

AdjustConfig = Callable[[Config], Config]

_OVERDUE_S = 5.0  # beyond the pause between polls


class Reloader:
    """Puts each valid change to the files in force. While they are not valid, the last good configuration stays.

    All that takes a pass over the tenants is done on its own thread. The event loop only swaps the snapshot.
    """

    def __init__(self, config: Config, gateway: Gateway, server: Server, adjust: AdjustConfig) -> None:
        self.job = Job("reload", _OVERDUE_S, essential=True)
        self.watcher = Watcher(config, on_progress=self.job.note_progress)
        self._gateway = gateway
        self._server = server
        self._adjust = adjust
        self._thread = JobThread("reload")
        self._reload_requested = asyncio.Event()
        self._config_in_force = config
        self._logged_problems: list[str] = []
        self._logged_warnings: set[str] = set()
        self._log_new_warnings(config)

    def ask(self) -> None:
        """Request a reload now, even if the files look unchanged."""
        self._reload_requested.set()

    async def watch(self) -> None:
        """Wait for the next poll or request, look at the files once, and apply or report what has changed."""
        self.job.limit_s = _OVERDUE_S + self.watcher.pause_seconds
        with suppress(TimeoutError):
            await asyncio.wait_for(self._reload_requested.wait(), self.watcher.pause_seconds)
        forced = self._reload_requested.is_set()
        self._reload_requested.clear()

        try:
            snapshot = await self._thread.run(partial(self._poll, forced))
        except OwnTroubleError as error:
            log_own_trouble(error.trouble, "the configuration cannot be read just now, and is tried again")
            return
        if snapshot is not None:
            self._apply(snapshot)
            await self._thread.run(partial(self._log_new_warnings, snapshot.config))
            log.info("reloaded", extra=fields(tenants=len(snapshot.config.policies)))
        self.job.note_progress()

    def _poll(self, forced: bool) -> ConfigSnapshot | None:
        """Look at the files, and return the snapshot that is to be put in force, if there is one. This blocks."""
        watcher = self.watcher
        watcher.poll(force=forced)
        old_problems = self._logged_problems
        self._logged_problems = watcher.problems
        if watcher.problems:
            if forced or watcher.problems != old_problems:
                message = "the configuration is not valid; the last good one stays in force"
                log.error(message, extra=fields(problems=watcher.problems))
            return None
        if not forced and not old_problems and watcher.config is self._config_in_force:
            return None
        snapshot = ConfigSnapshot(self._adjust(watcher.config))
        snapshot.prepare(self._gateway.snapshot)
        return snapshot

    def _apply(self, snapshot: ConfigSnapshot) -> None:
        self._gateway.snapshot = snapshot
        self._gateway.state.ledger.keep = retention(snapshot.settings)
        self._server.config.timeout_graceful_shutdown = snapshot.settings.drain_seconds
        self._config_in_force = self.watcher.config

    def _log_new_warnings(self, config: Config) -> None:
        for warning in config.warnings:
            if warning not in self._logged_warnings:
                log.warning(warning)
        self._logged_warnings = set(config.warnings)
