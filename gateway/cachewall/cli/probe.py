"""`cachewall probe`."""

import sys
import time
from dataclasses import asdict
from pathlib import Path

import uvloop

from cachewall.cli.output import print_json, print_table, printable
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.probes.on_demand import Results, Row, probe_everything
from cachewall.probes.prober import Prober
from cachewall.probes.webhook import deliver_incidents
from cachewall.telemetry.logs import configure_logging

_SUMMARIES = {
    0: "Nothing was found.",
    1: "There are findings.",
    3: "Some things could not be tested. What is unproven stays held.",
}


def run_probe(path: Path, *, as_json: bool, intrusive: bool) -> int:
    config = load_config(path)
    configure_logging("critical")
    results = uvloop.run(_probe(config, intrusive=intrusive))
    if as_json:
        print_json({"ok": results.status == 0, **asdict(results)})
    else:
        _print(results)
    return results.status


async def _probe(config: Config, *, intrusive: bool) -> Results:
    started = time.monotonic()

    def progress(line: str) -> None:
        print(printable(f"[{time.monotonic() - started:4.0f} s] {line}"), file=sys.stderr, flush=True)

    async with idle_gateway(config) as gateway:
        results = await probe_everything(Prober(gateway), progress, intrusive=intrusive)
        await deliver_incidents(gateway.facts, gateway.client.transport, config.settings.webhook)
        return results


def _print(results: Results) -> None:
    def same(one: Row, other: Row) -> bool:
        return all(one[key] == other[key] for key in ("model", "replica", "account"))

    for target in results.capacity:
        print(printable(f"model {target['model']} on {target['replica']} ({target['account']} account)"))
        door = target["door_tokens"] or target["door_prompt_tokens"]
        rows = [
            (
                "door",
                f"{door} tokens" if door else "no limit known",
                f"{target['unread']} servers could not be read" * bool(target["unread"]),
            )
        ]
        for proof in results.proofs:
            if same(proof, target):
                advice = proof["evidence"] + (f". Fix: {proof['fix']}" if proof["verdict"] == "inconclusive" else "")
                rows.append((f"{proof['mechanism']}: {proof['dialect']}, {proof['shape']}", proof["verdict"], advice))
        for name, outcomes in (("canary", results.canary), ("boundary", results.boundary)):
            rows += [(name, outcome["result"], outcome["evidence"]) for outcome in outcomes if same(outcome, target)]
        print_table(rows, indent="  ")
    for curve in results.calibration:
        deadlines = ", ".join(f"{point['deadline_seconds']} s at {point['tokens']} tokens" for point in curve["points"])
        print(
            printable(
                f"hold on {curve['model']}, {curve['work']}: {deadlines or 'not calibrated, so a generous fixed curve'}"
            )
        )
    for finding in results.findings:
        print(printable(f"finding on {finding['replica']}: {finding['detail']}. Fix: {finding['fix']}"))
    print(_SUMMARIES[results.status])
