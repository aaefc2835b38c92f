"""Putting the files' configuration and the managed tenants in force together."""

import asyncio
from functools import partial

from cachewall.config.load import Config
from cachewall.proxy.gateway import Gateway
from cachewall.state.tenant_copy import ManagedTenants
from cachewall.telemetry.logs import fields, log
from cachewall.tenants.managed.merging import TenantMerger
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall_wire.job_thread import JobThread


class SnapshotBuilder:
    """Gives the gateway a new snapshot whenever its files or its managed tenants have changed.

    All that takes a pass over the tenants is done on a thread of its own, which reads no file. So a revocation in the
    store does not wait for a stuck disk. The event loop only swaps the snapshot.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._thread = JobThread("snapshots")
        self._lock = asyncio.Lock()
        self._merger = TenantMerger()
        self._file_config = gateway.snapshot.config
        self._config_in_force = self._file_config
        self._tenants_in_force = gateway.state.tenants.current
        self._logged: set[object] = set()  # the warnings and the problems of the snapshot in force
        self._log_what_is_new(self._file_config, self._file_config)

    async def use_files(self, config: Config) -> None:
        """Put a configuration that was loaded from the files in force."""
        self._file_config = config
        await self.refresh()

    async def refresh(self) -> None:
        """Put all that has changed in force. Changes that come during one pass share the next."""
        async with self._lock:
            config = self._file_config
            tenants = self._gateway.state.tenants.current
            if config is self._config_in_force and tenants is self._tenants_in_force:
                return
            self._gateway.snapshot = await self._thread.run(partial(self._build, config, tenants))
            self._config_in_force = config
            self._tenants_in_force = tenants

    def _build(self, config: Config, tenants: ManagedTenants) -> ConfigSnapshot:
        snapshot = ConfigSnapshot(self._merger.merge(config, tenants))
        snapshot.prepare(self._gateway.snapshot)
        self._log_what_is_new(snapshot.config, config)
        return snapshot

    def _log_what_is_new(self, config: Config, file_config: Config) -> None:
        """Log the new warnings, and the new problems of managed tenants. `Reloader` logs those of the files."""
        for warning in config.warnings:
            if warning not in self._logged:
                log.warning(warning)
        managed_problems = config.problems[len(file_config.problems) :]
        if new_problems := [str(each.problem) for each in managed_problems if each not in self._logged]:
            log.error("a managed tenant does not fit the configuration", extra=fields(problems=new_problems))
        self._logged = {*config.warnings, *managed_problems}
