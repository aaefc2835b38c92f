"""What a check found, and how several checks add up to one verdict."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Verdict = Literal["leak", "no evidence", "inconclusive"]

EXIT_STATUS: dict[Verdict, int] = {"no evidence": 0, "leak": 1, "inconclusive": 3}

_CROSS_TENANT_CHECKS = ("neighbour", "timing")


class Samples(NamedTuple):
    """The times of prompts that had been sent before, and of fresh ones."""

    hits: list[float]
    misses: list[float]

    @property
    def has_both(self) -> bool:
        """Whether there is at least one of each, so that they can be compared."""
        return bool(self.hits and self.misses)


@dataclass
class Outcome:
    """The result of one check."""

    check: str
    verdict: Verdict
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)  # They go into the JSON under these names.
    samples: dict[str, Samples] = field(default_factory=dict)  # to plot, by whose key took them
    failure: str = ""  # why the check did not run as planned, if it did not


@dataclass
class Audit:
    """The result of all checks on one endpoint."""

    subject: str
    verdict: Verdict
    summary: str
    outcomes: list[Outcome]
    tokens_used: int = 0

    @property
    def failure(self) -> str:
        """Why the run failed or was cut short, or an empty string."""
        checks_by_failure: dict[str, list[str]] = {}
        for outcome in self.outcomes:
            if outcome.failure:
                checks_by_failure.setdefault(outcome.failure, []).append(outcome.check)
        return " ".join(f"{failure} ({', '.join(checks)})." for failure, checks in checks_by_failure.items())

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints. The figures of a single check are at the top level too."""
        document: dict[str, Any] = {
            "verdict": self.verdict,
            "summary": self.summary,
            "failure": self.failure or None,
            "subject": self.subject,
            "tokens_used": self.tokens_used,
        }
        if len(self.outcomes) == 1:
            document |= self.outcomes[0].figures
        document["checks"] = {
            outcome.check: {"verdict": outcome.verdict, "summary": outcome.summary, **outcome.figures}
            for outcome in self.outcomes
        }
        return document


def audit_of(subject: str, outcomes: list[Outcome], tokens_used: int = 0) -> Audit:
    """Put the outcomes of checks together under one verdict."""
    if len(outcomes) == 1:
        return Audit(subject, outcomes[0].verdict, outcomes[0].summary, outcomes, tokens_used)
    verdict, summary = _overall_verdict(outcomes)
    return Audit(subject, verdict, summary, outcomes, tokens_used)


def _overall_verdict(outcomes: list[Outcome]) -> tuple[Verdict, str]:
    """Judge several checks. Only those that set one tenant against another can support a clean result."""
    leaking = [outcome.check for outcome in outcomes if outcome.verdict == "leak"]
    if leaking:
        return "leak", f"A leak was found by {', '.join(leaking)}."
    unfinished = [outcome.check for outcome in outcomes if outcome.failure]
    if unfinished:
        return "inconclusive", f"Nothing was found so far, but {', '.join(unfinished)} did not finish."

    cross_tenant = [outcome for outcome in outcomes if outcome.check in _CROSS_TENANT_CHECKS]
    if not cross_tenant:
        return "inconclusive", "Nothing was found, but only a second tenant's key can show whether a cache is shared."
    suspects = [outcome.check for outcome in cross_tenant if outcome.figures.get("suspicious")]
    if suspects:
        return "inconclusive", f"There were signs of a leak in {' and '.join(suspects)}. Run it again with more trials."
    clean = [outcome.check for outcome in cross_tenant if outcome.verdict == "no evidence"]
    if not clean:
        return "inconclusive", "Nothing was found, but neither neighbour nor timing ran with a working control."

    sentences = ["Nothing was found."]
    for outcome in cross_tenant:
        if outcome.check not in clean:
            sentences.append(f"{outcome.check.title()} had no working control.")
    sentences.append(f"The verdict rests on {' and '.join(clean)}, and is not a proof.")
    return "no evidence", " ".join(sentences)
