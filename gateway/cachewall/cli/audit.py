"""`cachewall audit`: asking for consent, running the checks, and showing the result."""

import asyncio
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import uvloop

from cachewall.audit.checks.timing import OTHER_KEY, judge
from cachewall.audit.outcome import EXIT_STATUS, Audit, Outcome, audit_of
from cachewall.audit.plan import Plan, Target
from cachewall.audit.recorded import by_kind, read_trials
from cachewall.audit.run import AuditRun, prepare_audit
from cachewall.cli.output import print_json, print_line, print_note, print_table
from cachewall.config.problems import UsageError

_INTRUSIVE_CHECKS = ("canary", "boundary")
_INTRUSIVE_WARNING = """The checks canary and boundary cancel requests and send over-long prompts. Both can trip
an unpatched engine, and so harm its other users. Audit only an endpoint that you are allowed to test."""


@dataclass(frozen=True)
class Output:
    """How to show an audit. A report that could not be written is refused here, before any token is spent."""

    as_json: bool
    report: Path | None

    def __post_init__(self) -> None:
        if self.report and not _is_writable(self.report):
            raise UsageError(f"{self.report} cannot be written")

    def show(self, audit: Audit) -> int:
        """Print the audit and write its report. Returns the exit status."""
        if self.as_json:
            print_json(audit.as_json())
        else:
            print_summary(audit)
        if self.report:
            write_report([audit], self.report)
        return EXIT_STATUS[audit.verdict]


def run_recorded(path: Path, alpha: float, output: Output) -> int:
    """Judge the times in a CSV file, and return the exit status."""
    samples = by_kind(read_trials(path))
    outcome = judge({OTHER_KEY: {"seconds": samples}}, alpha)
    return output.show(audit_of(path.name, [outcome]))


def run_audit(
    check: str, targets: list[Target], plan: Plan, budget_tokens: int | None, output: Output, *, ask: bool
) -> int:
    """Audit an endpoint, and return the exit status. Ctrl-C ends it early, and still shows what was gathered."""

    async def audit() -> Audit:
        async with prepare_audit(check, targets, plan, budget_tokens) as run:
            _print_cost(run)
            if ask:
                _ask_for_consent(run)
            stop = asyncio.Event()
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
            return await run.audit(stop)

    if len(targets) > len(set(targets)):
        print("warning: the two tenants have the same key, so they are expected to share a cache", file=sys.stderr)
    return output.show(uvloop.run(audit()))


def print_summary(audit: Audit) -> None:
    """Print each check's verdict, and then the whole audit's. A single check is shown with its figures."""
    if audit.failure:
        print_line(f"The run failed. {audit.failure}")
    print_line(audit.subject)
    print_table([(outcome.check, outcome.verdict, outcome.summary) for outcome in audit.outcomes], indent="  ")
    for outcome in audit.outcomes:
        signals = outcome.figures.get("signals", ())
        print_table([(entry["name"], entry["reason"]) for entry in signals], indent="  signal: ")

    last_line = f"Verdict: {audit.verdict}."
    if len(audit.outcomes) > 1:
        last_line += f" {audit.summary}"
    else:
        _print_figures(audit.outcomes[0])
        if audit.verdict == "no evidence":
            last_line += " A clean run is not a proof."
    print_line(last_line)


def write_report(audits: list[Audit], path: Path) -> None:
    """Write the HTML report, with the audits side by side."""
    from cachewall.audit.report import render  # matplotlib is slow to import.

    try:
        path.write_text(render(audits), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
    print(f"The report is in {path}", file=sys.stderr)


def _is_writable(path: Path) -> bool:
    if path.is_dir():
        return False
    if path.exists():
        return os.access(path, os.W_OK)
    return os.access(path.parent, os.W_OK)


def _print_figures(outcome: Outcome) -> None:
    rows = [(name, f"{value:.6g}") for name, value in outcome.figures.items() if type(value) in (int, float)]
    print_table(rows, indent="    ")


def _print_cost(run: AuditRun) -> None:
    total_tokens = sum(check.estimated_tokens for check in run.checks)
    by_check = ", ".join(f"{check.name} {check.estimated_tokens:,}" for check in run.checks)
    line = f"Auditing {run.subject} will use about {total_tokens:,} tokens ({by_check})."
    if run.meter.budget_tokens:
        line += f" It stops at the budget of {run.meter.budget_tokens:,}."
    print_note(line)


def _ask_for_consent(run: AuditRun) -> None:
    """Ask whether to go on, and raise unless the answer is yes."""
    if any(check.name in _INTRUSIVE_CHECKS for check in run.checks):
        print(_INTRUSIVE_WARNING, file=sys.stderr)
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The loop's own handler would wait for the line.
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("no prompt was sent; answer y, or give --yes")
