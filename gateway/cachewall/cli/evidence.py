"""`cachewall evidence`: printing or saving what an operator can hand to one tenant."""

import asyncio
from pathlib import Path

from cachewall.calls.size import load_tokenizers
from cachewall.cli.output import print_json, print_line
from cachewall.cli.session import idle_gateway, load_managed_tenants, read_proven_engines
from cachewall.config.load import Config, load_valid_part
from cachewall.config.problems import ConfigError, UsageError
from cachewall.dialects.json_values import Json
from cachewall.reports.evidence import gather_evidence
from cachewall.reports.evidence_text import render_evidence
from cachewall.reports.times import Window


def run_evidence(path: Path, tenant: str, window: Window, html_path: Path | None, *, as_json: bool) -> None:
    """Write the page if a path is given, and print the JSON or a summary."""
    evidence = asyncio.run(_gather(load_valid_part(path), tenant, window))
    if html_path:
        try:
            html_path.write_text(render_evidence(evidence), "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {html_path}: {error.strerror}") from None
    if as_json:
        print_json(evidence)
        return
    print_line(f"{tenant}, from {evidence['since']} to {evidence['until']}")
    for name, model in evidence["models"].items():
        counts = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in model["requests"].items() if count)
        runs = sum(proof["runs"] for proof in model["proofs"])
        print_line(
            f"  {name}: {model['level'] or 'not offered'} now. Requests: {counts or 'none'}. Proofs run: {runs}."
        )
    print(f"Incidents: {len(evidence['incidents'])}. Erasures: {len(evidence['erasures'])}.")
    print_line(f"Wrote {html_path}." if html_path else "Give --html FILE for the page to hand over, or --json.")


async def _gather(config: Config, tenant: str, window: Window) -> Json:
    load_tokenizers(config)
    async with idle_gateway(config, with_state=False) as gateway:
        await gateway.state.read_once()
        await load_managed_tenants(gateway)
        if config.problems and tenant not in gateway.snapshot.config.policies:  # Its file may be the broken one.
            raise ConfigError(*(each.problem for each in config.problems))
        await read_proven_engines(gateway)
        return await gather_evidence(gateway, tenant, window)
