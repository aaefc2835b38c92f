"""The base class of the audit's checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from cachewall.audit.client import AuditClient
from cachewall.audit.outcome import Outcome
from cachewall.audit.plan import Plan

Advance = Callable[[], None]  # moves the progress bar on by one step


class Check(ABC):
    """One test of an endpoint. It gathers results as it goes, so that one cut short can still be judged."""

    name: ClassVar[str]

    def __init__(self, plan: Plan, first: AuditClient, other: AuditClient | None) -> None:
        self.plan = plan
        self.first = first  # the tenant whose prompts might leak
        self.other = other  # a second tenant, if there is a key for one

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """How many times `run` advances, if that is known."""

    @property
    @abstractmethod
    def estimated_tokens(self) -> int:
        """About how many tokens `run` will use."""

    @abstractmethod
    async def run(self, advance: Advance) -> None:
        """Send the check's requests. It may be cancelled at any point."""

    @abstractmethod
    def outcome(self) -> Outcome:
        """Judge what has been gathered so far."""
