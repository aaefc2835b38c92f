"""`cachewall audit`: asking first, running, and showing the result."""

import asyncio
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import uvloop

from cachewall.audit.checks.timing import OTHER, judge
from cachewall.audit.outcome import EXIT_STATUS, Audit, audit_of
from cachewall.audit.plan import Plan, Target
from cachewall.audit.recorded import by_kind, read_trials
from cachewall.audit.run import Run, prepared
from cachewall.cli.output import UsageError, print_json, print_table, printable

_WARNING = """The checks canary and boundary cancel requests and send over-long prompts. Both can trip
an unpatched engine, and so harm its other users. Audit only an endpoint that you are allowed to test."""


@dataclass(frozen=True)
class Output:
    as_json: bool
    report: Path | None

    def __post_init__(self) -> None:
        """Before any token is spent."""
        if (path := self.report) and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise UsageError(f"{path} cannot be written")

    def show(self, audit: Audit) -> int:
        if self.as_json:
            print_json(audit.as_json())
        else:
            print_summary(audit)
        if self.report:
            write_report([audit], self.report)
        return EXIT_STATUS[audit.verdict]


def run_recorded(path: Path, alpha: float, output: Output) -> int:
    return output.show(audit_of(path.name, [judge({OTHER: {"seconds": by_kind(read_trials(path))}}, alpha)]))


def run_audit(
    check: str, targets: list[Target], plan: Plan, budget_tokens: int | None, output: Output, *, ask: bool
) -> int:
    async def audit() -> Audit:
        async with prepared(check, targets, plan, budget_tokens) as run:
            _announce(run, ask=ask)
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, (stop := asyncio.Event()).set)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            return await run.audit(stop)

    if len(targets) > len(set(targets)):
        print("warning: the two tenants have the same key, so they are expected to share a cache", file=sys.stderr)
    return output.show(uvloop.run(audit()))


def print_summary(audit: Audit) -> None:
    print(printable(audit.subject))
    print_table([(one.check, one.verdict, one.summary) for one in audit.outcomes], indent="  ")
    for one in audit.outcomes:
        signals = [(found["name"], found["reason"]) for found in one.figures.get("signals", ())]
        print_table(signals, indent="  signal: ")
        if len(audit.outcomes) == 1:
            figures = [(name, f"{value:.6g}") for name, value in one.figures.items() if type(value) in (int, float)]
            print_table(figures, indent="    ")
    alone = "A clean run is not a proof." * (audit.verdict == "no evidence")
    print(printable(f"Verdict: {audit.verdict}. {audit.summary if len(audit.outcomes) > 1 else alone}".strip()))


def write_report(audits: list[Audit], path: Path) -> None:
    from cachewall.audit.report import render

    try:
        path.write_text(render(audits), "utf-8", "replace")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
    print(f"The report is in {path}", file=sys.stderr)


def _announce(run: Run, *, ask: bool) -> None:
    parts = ", ".join(f"{check.name} {check.tokens:,}" for check in run.checks)
    tokens, most = sum(check.tokens for check in run.checks), run.tally.most_tokens
    cap = f" It stops at the budget of {most:,}." if most else ""
    print(printable(f"Auditing {run.subject} will use about {tokens:,} tokens ({parts}).{cap}"), file=sys.stderr)
    if not ask:
        return
    if any(check.name in ("canary", "boundary") for check in run.checks):
        print(_WARNING, file=sys.stderr)
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The loop's own would wait for the line.
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("no prompt was sent; answer y, or give --yes")
