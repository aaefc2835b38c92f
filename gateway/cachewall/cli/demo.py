"""`make demo`: the bundled backend with one cache for all, audited bare and then behind the gateway."""

import asyncio
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import uvloop

from cachewall.audit.outcome import Audit
from cachewall.audit.plan import Plan, Target
from cachewall.audit.run import prepare_audit
from cachewall.cli.audit import print_summary, write_report
from cachewall.cli.backend import LocalBackend, listen_on_or_near, local_backend, running_backend, wait_until_ready
from cachewall.cli.init import CONFIG_NAME, initialize, key_file
from cachewall.cli.output import usage_errors
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.config.problems import UsageError
from cachewall.probes.on_demand import probe_everything
from cachewall.probes.prober import Prober
from cachewall.service.process import Listeners, gateway_service
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import url_of

# One round of timing is enough on an idle machine. Other work adds noise, which takes more samples to see through.
_PLAN = Plan(n=16, workers=8, trials=8, samples=26, max_rounds=6, alpha=1e-5, prompt_tokens=96, context_tokens=512)
_TENANTS = ("acme", "globex")
_EXPECTED_VERDICTS = ["leak", "no evidence"]  # of the bare backend, and behind the gateway


def main(report: Path) -> int:
    """Run the demo and write its report. Return 0 if the bare backend leaked and the gateway stopped that."""
    configure_logging("error")
    with usage_errors(), tempfile.TemporaryDirectory() as folder:
        audits = uvloop.run(demo(Path(folder)))
        write_report(audits, report)
    if [audit.verdict for audit in audits] == _EXPECTED_VERDICTS:
        return 0
    return 1


async def demo(folder: Path) -> list[Audit]:
    """Start the backend, and audit it bare and then behind a gateway that is set up in `folder`."""
    initialize(folder)
    config = load_config(folder / CONFIG_NAME)
    config = replace(config, settings=replace(config.settings, models={"chat": config.settings.models["chat"]}))
    # Neither tenant is held, so that the timing check has its control and the salt alone is on trial.
    policies = {name: replace(policy, timing="auto") for name, policy in config.policies.items()}
    backend = replace(local_backend(config), api_key=None)  # Bare, it takes any key.
    config = backend.apply(replace(config, policies=policies))
    tenant_keys = [key_file(folder, tenant).read_text().strip() for tenant in _TENANTS]

    async with running_backend(backend, "--unsalted", "shared", "--max-model-len", "512") as process:
        await _wait_for_backend(backend, process)
        bare = await _audit("The backend alone, with one cache for all", backend.url, backend.model, _TENANTS)
        await _prove_walls(config)
        return [bare, await _audit_behind_gateway(config, tenant_keys)]


async def _wait_for_backend(backend: LocalBackend, process: asyncio.subprocess.Process) -> None:
    """Wait until the backend is ready. Raises `UsageError` if it exits first."""
    ready = asyncio.create_task(wait_until_ready(backend))
    exited = asyncio.create_task(process.wait())
    await asyncio.wait([ready, exited], return_when=asyncio.FIRST_COMPLETED)
    if exited.done():
        raise UsageError(f"the backend exited with status {process.returncode}")


async def _prove_walls(config: Config) -> None:
    """Run every probe now, so that none runs and no reply is held while the gateway is being audited."""
    print("\nThe gateway is proving its walls ...", flush=True)
    async with idle_gateway(config) as gateway:
        await probe_everything(Prober(gateway), print, intrusive=False)


async def _audit_behind_gateway(config: Config, keys: Sequence[str]) -> Audit:
    listeners = Listeners(listen_on_or_near(0), None)
    async with (
        gateway_service(config, listeners, adjust=lambda _: config) as service,
        service.server.serving([listeners.tenants]),
    ):
        return await _audit("The same backend behind cachewall", url_of(listeners.tenants), "chat", keys)


async def _audit(subject: str, url: str, model: str, keys: Sequence[str]) -> Audit:
    """Run all of the audit's checks on an endpoint, and print their summary."""
    print(f"\nAuditing: {subject.lower()} ...", flush=True)
    targets = [Target("openai", f"{url}/v1", model, key) for key in keys]
    async with prepare_audit("all", targets, _PLAN) as run:
        audit = await run.audit(asyncio.Event())
    audit = replace(audit, subject=subject)
    print_summary(audit)
    return audit


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
