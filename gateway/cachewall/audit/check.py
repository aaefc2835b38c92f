"""What all checks have in common. A check gathers as it goes, so that one cut short can still be judged."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from cachewall.audit.caller import Caller
from cachewall.audit.outcome import Outcome
from cachewall.audit.plan import Plan

Advance = Callable[[], None]


class Check(ABC):
    name: ClassVar[str]

    def __init__(self, plan: Plan, own: Caller, other: Caller | None) -> None:
        self.plan = plan
        self.own = own
        self.other = other

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """How often `run` advances, if that is known."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """About how many it will use."""

    @abstractmethod
    async def run(self, advance: Advance) -> None: ...

    @abstractmethod
    def outcome(self) -> Outcome: ...
