"""Reloading the configuration when its files change, or on SIGHUP."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cachewall.config.load import Config
from cachewall.config.problems import OwnTroubleError
from cachewall.config.watch import Watcher
from cachewall.proxy.gateway import Gateway
from cachewall.service.certificate import Certificate
from cachewall.service.snapshots import SnapshotBuilder
from cachewall.state.state import retention
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.watchdog import Job
from cachewall_wire.job_thread import JobThread
from cachewall_wire.own_troubles import log_own_trouble
from cachewall_wire.server import Server

AdjustConfig = Callable[[Config], Config]

_OVERDUE_S = 5.0  # beyond the pause between polls


class Reloader:
    """Puts each valid change to the files in force. A file that is not valid keeps its last good version."""

    def __init__(
        self,
        config: Config,
        gateway: Gateway,
        server: Server,
        certificate: Certificate,
        snapshots: SnapshotBuilder,
        adjust: AdjustConfig,
    ) -> None:
        self.job = Job("reload", _OVERDUE_S, essential=True)
        self.watcher = Watcher(config, on_progress=self.job.note_progress)
        self._gateway = gateway
        self._server = server
        self._certificate = certificate
        self._snapshots = snapshots
        self._adjust = adjust
        self._thread = JobThread("reload")
        self._reload_requested = asyncio.Event()
        self._config_in_force = config
        self._logged_problems: list[str] = []

    def ask(self) -> None:
        """Request a reload now, even if the files look unchanged."""
        self._reload_requested.set()

    async def watch(self) -> None:
        """Wait for the next poll or request, look at the files once, and apply or report what has changed."""
        self.job.limit_s = _OVERDUE_S + self.watcher.pause_seconds
        with suppress(TimeoutError):
            async with asyncio.timeout(self.watcher.pause_seconds):
                await self._reload_requested.wait()
        forced = self._reload_requested.is_set()
        self._reload_requested.clear()

        try:
            config = await self._thread.run(partial(self._poll, forced))
        except OwnTroubleError as error:
            log_own_trouble(error.trouble, "the configuration cannot be read just now, and is tried again")
            return
        if config is not None:
            await self._apply(config)
        self.job.note_progress()

    def _poll(self, forced: bool) -> Config | None:
        """Look at the files, and return the configuration that is to be put in force, if there is one. This blocks."""
        watcher = self.watcher
        watcher.poll(force=forced)
        if watcher.problems and (forced or watcher.problems != self._logged_problems):
            message = "a file of the configuration is not valid; its last good version stays in force"
            log.error(message, extra=fields(problems=watcher.problems))
        self._logged_problems = watcher.problems
        if not forced and watcher.config is self._config_in_force:
            return None
        return self._adjust(watcher.config)

    async def _apply(self, config: Config) -> None:
        await self._snapshots.use_files(config)
        self._gateway.state.ledger.keep = retention(config.settings)
        self._server.config.timeout_graceful_shutdown = config.settings.drain_seconds
        self._certificate.update(config.settings.tls)
        self._config_in_force = self.watcher.config
        log.info("reloaded", extra=fields(tenants=len(self._gateway.snapshot.config.policies)))
