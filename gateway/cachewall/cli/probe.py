"""`cachewall probe`: running every probe now, and printing the results."""

import time
from dataclasses import asdict
from pathlib import Path

import uvloop

from cachewall.cli.output import print_json, print_line, print_note, print_table
from cachewall.cli.session import idle_gateway, operator_name
from cachewall.config.load import Config, load_config
from cachewall.probes.handling import note_probe
from cachewall.probes.on_demand import Results, Row, probe_everything
from cachewall.probes.prober import Prober
from cachewall.probes.webhook import deliver_incidents
from cachewall.telemetry.logs import configure_logging


def run_probe(path: Path, *, as_json: bool, intrusive: bool) -> int:
    """Probe all upstreams, print the results, and return the exit status."""
    config = load_config(path)
    configure_logging("critical")
    results = uvloop.run(_probe(config, intrusive=intrusive))
    if as_json:
        print_json({"ok": results.status == 0, **asdict(results)})
    else:
        _print_results(results)
    return results.status


async def _probe(config: Config, *, intrusive: bool) -> Results:
    started = time.monotonic()

    def print_progress(line: str) -> None:
        print_note(f"[{time.monotonic() - started:4.0f} s] {line}")

    async with idle_gateway(config) as gateway:
        results = await probe_everything(Prober(gateway), print_progress, intrusive=intrusive)
        note_probe(gateway.probe_results, results, operator_name())
        await deliver_incidents(gateway.probe_results, gateway.upstream_client.transport, config.settings.webhook)
        return results


def _print_results(results: Results) -> None:
    for capacity in results.capacity:
        print_line(f"model {capacity['model']} on {capacity['replica']} ({capacity['account']} account)")
        rows = [_door_row(capacity)]
        rows += [_proof_row(proof) for proof in _about_same_target(results.proofs, capacity)]
        for name, outcomes in (("canary", results.canary), ("boundary", results.boundary)):
            rows += [(name, row["result"], row["evidence"]) for row in _about_same_target(outcomes, capacity)]
        print_table(rows, indent="  ")
    for curve in results.calibration:
        print_line(f"hold on {curve['model']}, {curve['work']}: {_format_deadlines(curve['points'])}")
    for finding in results.findings:
        print_line(f"finding on {finding['replica']}: {finding['detail']}. Fix: {finding['fix']}")
    print("There are findings." if results.findings else results.summary)


def _about_same_target(rows: list[Row], capacity: Row) -> list[Row]:
    return [row for row in rows if _target_of(row) == _target_of(capacity)]


def _target_of(row: Row) -> tuple[str, str, str]:
    return row["model"], row["replica"], row["account"]


def _door_row(capacity: Row) -> tuple[str, str, str]:
    limit = "no limit known"
    if door_tokens := capacity["door_tokens"] or capacity["door_prompt_tokens"]:
        limit = f"{door_tokens} tokens"
    note = ""
    if capacity["unread"]:
        note = f"{capacity['unread']} servers could not be read"
    return "door", limit, note


def _proof_row(proof: Row) -> tuple[str, str, str]:
    note = proof["evidence"]
    if proof["verdict"] == "inconclusive":
        note += f". Fix: {proof['fix']}"
    return f"{proof['mechanism']}: {proof['dialect']}, {proof['shape']}", proof["verdict"], note


def _format_deadlines(points: list[Row]) -> str:
    if not points:
        return "not calibrated, so a generous fixed curve"
    return ", ".join(f"{point['deadline_seconds']} s at {point['tokens']} tokens" for point in points)
