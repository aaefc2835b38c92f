"""How an effort of reasoning and a budget of thinking tokens stand for each other."""

LEAST_BUDGET_TOKENS = 1024

_BUDGET_BY_EFFORT = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}


def budget_for_effort(effort: str) -> int:
    """Return the thinking budget that an effort stands for."""
    return _BUDGET_BY_EFFORT.get(effort, _BUDGET_BY_EFFORT["medium"])


def effort_for_budget(budget_tokens: int) -> str:
    """Return the effort that a thinking budget stands for, among the three that all reasoning models take."""
    for effort in ("high", "medium"):
        if budget_tokens >= _BUDGET_BY_EFFORT[effort]:
            return effort
    return "low"


def common_effort(effort: str) -> str:
    """Return the nearest effort that all reasoning models take. `none` stays."""
    return {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
