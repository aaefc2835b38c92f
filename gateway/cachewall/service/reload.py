"""Putting changed files in force."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from cachewall.config.load import Config
from cachewall.config.watch import Watcher
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.rules import Rules
from cachewall.state.state import retention
from cachewall.telemetry.logs import fields, log
from cachewall_wire.server import Server

Adjust = Callable[[Config], Config]


class Reloader:
    def __init__(self, config: Config, gateway: Gateway, server: Server, adjust: Adjust) -> None:
        self.watcher = Watcher(config)
        self._gateway = gateway
        self._server = server
        self._adjust = adjust
        self._asked = asyncio.Event()
        self._warned: set[str] = set()
        self._warn(config)

    def ask(self) -> None:
        self._asked.set()

    async def watch(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._asked.wait(), self.watcher.pause_seconds)
        asked, config, problems = self._asked.is_set(), self.watcher.config, self.watcher.problems
        self._asked.clear()
        await asyncio.to_thread(self.watcher.poll, force=asked)
        if self.watcher.problems:
            if asked or problems != self.watcher.problems:
                message = "the configuration is not valid; the last good one stays in force"
                log.error(message, extra=fields(problems=self.watcher.problems))
        elif asked or problems or config is not self.watcher.config:
            self._apply(self._adjust(self.watcher.config))

    def _apply(self, config: Config) -> None:
        self._gateway.rules = Rules(config)
        self._gateway.state.ledger.keep = retention(config.settings)
        self._server.config.timeout_graceful_shutdown = config.settings.drain_seconds
        self._warn(config)
        log.info("reloaded", extra=fields(tenants=len(config.policies)))

    def _warn(self, config: Config) -> None:
        for warning in config.warnings:
            if warning not in self._warned:
                log.warning(warning)
        self._warned = set(config.warnings)
