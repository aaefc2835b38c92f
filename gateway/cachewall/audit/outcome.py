"""What a check found, and how several add up to one verdict."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Verdict = Literal["leak", "no evidence", "inconclusive"]

EXIT_STATUS: dict[Verdict, int] = {"no evidence": 0, "leak": 1, "inconclusive": 3}


class Samples(NamedTuple):
    hits: list[float]
    misses: list[float]


@dataclass
class Outcome:
    check: str
    verdict: Verdict
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Samples] = field(default_factory=dict)  # to plot, by whose key took them
    cut_short: bool = False


@dataclass
class Audit:
    subject: str
    verdict: Verdict
    summary: str
    outcomes: list[Outcome]
    tokens_used: int = 0

    def as_json(self) -> dict[str, Any]:
        checks = {one.check: {"verdict": one.verdict, "summary": one.summary, **one.figures} for one in self.outcomes}
        head = {"verdict": self.verdict, "summary": self.summary, "subject": self.subject}
        alone = self.outcomes[0].figures if len(self.outcomes) == 1 else {}
        return head | {"tokens_used": self.tokens_used, **alone, "checks": checks}


def audit_of(subject: str, outcomes: list[Outcome], tokens_used: int = 0) -> Audit:
    verdict, summary = (outcomes[0].verdict, outcomes[0].summary) if len(outcomes) == 1 else _combined(outcomes)
    return Audit(subject, verdict, summary, outcomes, tokens_used)


def _combined(outcomes: list[Outcome]) -> tuple[Verdict, str]:
    """Only `neighbour` and `timing` set one tenant against another, so only they can support a clean result."""
    if found := [one.check for one in outcomes if one.verdict == "leak"]:
        return "leak", f"A leak was found by {', '.join(found)}."
    if unfinished := [one.check for one in outcomes if one.cut_short]:
        return "inconclusive", f"Nothing was found so far, but {', '.join(unfinished)} did not finish."
    across = {one.check: one for one in outcomes if one.check in ("neighbour", "timing")}
    if not across:
        return "inconclusive", "Nothing was found, but only a second tenant's key can show whether a cache is shared."
    if doubtful := [name for name, one in across.items() if one.figures.get("suspicious")]:
        return "inconclusive", f"There were signs of a leak in {' and '.join(doubtful)}. Run it again with more trials."
    if not (clean := [name for name, one in across.items() if one.verdict == "no evidence"]):
        return "inconclusive", "Nothing was found, but neither neighbour nor timing ran with a working control."
    blind = "".join(f" {name.title()} had no working control." for name in across if name not in clean)
    return "no evidence", f"Nothing was found.{blind} The verdict rests on {' and '.join(clean)}, and is not a proof."
