"""Reloading the configuration when its files change, or on SIGHUP."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from cachewall.config.load import Config
from cachewall.config.watch import Watcher
from cachewall.proxy.gateway import Gateway
from cachewall.state.state import retention
from cachewall.telemetry.logs import fields, log
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall_wire.server import Server

AdjustConfig = Callable[[Config], Config]


class Reloader:
    """Puts each valid change to the files in force. While they are not valid, the last good configuration stays."""

    def __init__(self, config: Config, gateway: Gateway, server: Server, adjust: AdjustConfig) -> None:
        self.watcher = Watcher(config)
        self._gateway = gateway
        self._server = server
        self._adjust = adjust
        self._reload_requested = asyncio.Event()
        self._logged_warnings: set[str] = set()
        self._log_new_warnings(config)

    def ask(self) -> None:
        """Request a reload now, even if the files look unchanged."""
        self._reload_requested.set()

    async def watch(self) -> None:
        """Wait for the next poll or request, read the files once, and apply or report what has changed."""
        watcher = self.watcher
        with suppress(TimeoutError):
            await asyncio.wait_for(self._reload_requested.wait(), watcher.pause_seconds)
        forced = self._reload_requested.is_set()
        self._reload_requested.clear()

        old_config = watcher.config
        old_problems = watcher.problems
        await asyncio.to_thread(watcher.poll, force=forced)
        if watcher.problems:
            if forced or watcher.problems != old_problems:
                message = "the configuration is not valid; the last good one stays in force"
                log.error(message, extra=fields(problems=watcher.problems))
        elif forced or old_problems or watcher.config is not old_config:
            self._apply(self._adjust(watcher.config))

    def _apply(self, config: Config) -> None:
        self._gateway.snapshot = ConfigSnapshot(config)
        self._gateway.state.ledger.keep = retention(config.settings)
        self._server.config.timeout_graceful_shutdown = config.settings.drain_seconds
        self._log_new_warnings(config)
        log.info("reloaded", extra=fields(tenants=len(config.policies)))

    def _log_new_warnings(self, config: Config) -> None:
        for warning in config.warnings:
            if warning not in self._logged_warnings:
                log.warning(warning)
        self._logged_warnings = set(config.warnings)
