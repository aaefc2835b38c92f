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
from cachewall.audit.run import prepared
from cachewall.cli.audit import print_summary, write_report
from cachewall.cli.backend import listen_near, local_backend, running, wait_until_ready
from cachewall.cli.init import CONFIG_NAME, initialize, key_file
from cachewall.cli.output import UsageError, usage_errors
from cachewall.cli.session import idle_gateway
from cachewall.config.load import load_config
from cachewall.probes.on_demand import probe_everything
from cachewall.probes.prober import Prober
from cachewall.service.process import Listeners, gateway_service
from cachewall.telemetry.logs import configure_logging
from cachewall_wire.server import url_of

_PLAN = Plan(n=16, workers=8, trials=8, samples=26, alpha=1e-5, prompt_tokens=96, context_tokens=512)
_TENANTS = ("acme", "globex")


async def demo(folder: Path) -> list[Audit]:
    initialize(folder)
    config = load_config(folder / CONFIG_NAME)
    # Neither tenant is held, so that the stopwatch has its control and the salt alone is on trial.
    policies = {name: replace(policy, timing="auto") for name, policy in config.policies.items()}
    backend = replace(local_backend(config), api_key=None)  # Bare, it takes any key.
    config = backend.apply(replace(config, policies=policies))
    async with running(backend, "--unsalted", "shared", "--max-model-len", "512") as process:
        ready, died = asyncio.create_task(wait_until_ready(backend)), asyncio.create_task(process.wait())
        await asyncio.wait([ready, died], return_when=asyncio.FIRST_COMPLETED)
        if died.done():
            raise UsageError(f"the backend exited with status {process.returncode}")
        bare = await _audit("The backend alone, with one cache for all", backend.url, backend.model, _TENANTS)
        print("\nThe gateway is proving its walls ...", flush=True)
        async with idle_gateway(config) as gateway:
            await probe_everything(Prober(gateway), print, intrusive=False)
        listeners = Listeners(listen_near(0), None)
        async with (
            gateway_service(config, listeners, adjust=lambda _: config) as service,
            service.server.serving([listeners.tenants]),
        ):
            keys = [key_file(folder, tenant).read_text().strip() for tenant in _TENANTS]
            return [bare, await _audit("The same backend behind cachewall", url_of(listeners.tenants), "chat", keys)]


async def _audit(subject: str, url: str, model: str, keys: Sequence[str]) -> Audit:
    print(f"\nAuditing: {subject.lower()} ...", flush=True)
    async with prepared("all", [Target("openai", f"{url}/v1", model, key) for key in keys], _PLAN) as run:
        audit = replace(await run.audit(asyncio.Event()), subject=subject)
    print_summary(audit)
    return audit


def main(report: Path) -> int:
    configure_logging("error")
    with usage_errors(), tempfile.TemporaryDirectory() as folder:
        write_report(audits := uvloop.run(demo(Path(folder))), report)
    return int([audit.verdict for audit in audits] != ["leak", "no evidence"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
